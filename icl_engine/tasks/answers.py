"""Inferring from a table's answers whether they are labels, and which labels there are."""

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
    """Return whether the answers repeat as labels do. The more distinct ones there are, the more each must repeat."""
    rows = Counter(normalise(answer) for example in examples for answer in example.answers)
    if len(rows) <= _FEW_LABELS:
        return len(rows) < len(examples)
    if len(rows) <= _MANY_LABELS:
        return 2 * len(rows) <= len(examples)
    return 3 * len(rows) <= len(examples) and 5 * sum(count == 1 for count in rows.values()) <= len(rows)


def refuse_lists_of_labels(examples: Sequence[Example]) -> None:
    """Refuse lists of label-like answers. They may all apply at once, and any one alone would be scored as right."""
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
    """Return the one of `spellings` that is the same number as `text`, or None unless there is exactly one."""
    number = number_in(text)
    found = [spelling for spelling in spellings if number is not None and number_in(spelling) == number]
    return found[0] if len(found) == 1 else None


def respellings(files: Sequence[Sequence[Example]]) -> dict[str, str]:
    """Map the spellings of a number that programs have saved in several ways to one of them.

    1.0 is always 1 where both occur. Other spellings, such as 1.10 and 1.1, are two labels if one file holds both.
    """
    answers = [dict.fromkeys(answer for example in each for answer in example.answers) for each in files]
    spellings: dict[Decimal, dict[str, None]] = defaultdict(dict)
    for answer in (answer for in_file in answers for answer in in_file):
        if (number := number_in(answer)) is not None:
            spellings[number][answer] = None
    renamed: dict[str, str] = {}
    for found in (each for each in spellings.values() if len(each) > 1):
        shortened = {x: short if (short := _ZERO_FRACTION.sub("", x)) in found else x for x in found}
        is_one_label = all(len({shortened[x] for x in found if x in in_file}) <= 1 for in_file in answers)
        renamed |= dict.fromkeys(found, next(iter(shortened.values()))) if is_one_label else shortened
    return renamed


def labels_in(examples: Sequence[Example]) -> tuple[str, ...]:
    first: dict[str, tuple[str, str]] = {}
    for example in examples:
        for answer in example.answers:
            folded = fold(normalise(unicodedata.normalize("NFKC", answer)))
            other_place, other = first.setdefault(folded, (example.place, answer))
            if other != answer:
                raise TaskError(
                    f"{example.place}: the label {answer!r} differs from {other!r} ({other_place}) only in case, "
                    "spacing, final punctuation or Unicode form; spell them alike, or rename one"
                )
    return tuple(sorted(answer for _, answer in first.values()))
