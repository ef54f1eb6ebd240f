"""What a table's answers show of its task: whether they are labels, and which."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from decimal import Decimal

from icl_engine.errors import TaskError
from icl_engine.scoring.parsing.matching import normalise
from icl_engine.scoring.parsing.words import fold
from icl_engine.tasks.task import Example

_FEW_LABELS, _MANY_LABELS = 10, 100
_NUMBER = re.compile(r"[+-]?[0-9]+(\.[0-9]+)?")
_ZERO_FRACTION = re.compile(r"\.0+$")


def has_closed_answers(examples: Sequence[Example]) -> bool:
    """Whether the answers repeat as labels do. The more different ones there are, the more they have to repeat."""
    rows = Counter(normalise(answer) for example in examples for answer in example.answers)
    if len(rows) <= _FEW_LABELS:
        return len(rows) < len(examples)
    if len(rows) <= _MANY_LABELS:
        return 2 * len(rows) <= len(examples)
    return 3 * len(rows) <= len(examples) and 5 * sum(count == 1 for count in rows.values()) <= len(rows)


def refuse_lists_of_labels(examples: Sequence[Example]) -> None:
    """A list of answers that repeat may be labels that all apply, of which one alone would be scored as right."""
    if not (listing := next((example for example in examples if len(example.answers) > 1), None)):
        return
    answers = [normalise(answer) for example in examples for answer in example.answers]
    if has_closed_answers(examples) or 2 * len(set(answers)) <= len(answers):
        raise TaskError(
            f"{listing.place}: the answer is a list, which is ambiguous. If any one of its items is a right answer, "
            "give --kind labels or --kind open (`kind` in a task file). "
            "If they all apply at once, give --kind multi-label"
        )


def number_in(text: str) -> Decimal | None:
    return Decimal(text) if _NUMBER.fullmatch(text) else None


def same_number(text: str, spellings: Iterable[str]) -> str | None:
    """The spelling of the number that `text` is, if there is exactly one."""
    number = number_in(text)
    found = [spelling for spelling in spellings if number is not None and number_in(spelling) == number]
    return found[0] if len(found) == 1 else None


def respellings(files: Sequence[Sequence[Example]]) -> dict[str, str]:
    """One spelling for each number that programs have saved in several ways, by the other spellings.

    1.0 is always 1 where both occur. Other spellings, such as 1.10 and 1.1, are two labels if one file holds both.
    """
    answers = [dict.fromkeys(answer for example in each for answer in example.answers) for each in files]
    spellings: dict[Decimal, dict[str, None]] = defaultdict(dict)
    for answer in (answer for own in answers for answer in own):
        if (number := number_in(answer)) is not None:
            spellings[number][answer] = None
    renamed: dict[str, str] = {}
    for found in (each for each in spellings.values() if len(each) > 1):
        shortened = {x: short if (short := _ZERO_FRACTION.sub("", x)) in found else x for x in found}
        is_one_label = all(len({shortened[x] for x in found if x in own}) <= 1 for own in answers)
        renamed |= dict.fromkeys(found, next(iter(shortened.values()))) if is_one_label else shortened
    return renamed


def labels_in(examples: Sequence[Example]) -> tuple[str, ...]:
    first: dict[str, tuple[str, str]] = {}
    for example in examples:
        for answer in example.answers:
            look = fold(normalise(unicodedata.normalize("NFKC", answer)))
            other_place, other = first.setdefault(look, (example.place, answer))
            if other != answer:
                raise TaskError(
                    f"{example.place}: the label {answer!r} differs from {other!r} ({other_place}) only in case, "
                    "spacing, final punctuation or Unicode form; spell them alike, or rename one"
                )
    return tuple(sorted(answer for _, answer in first.values()))
