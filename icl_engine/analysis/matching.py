"""Exact match, and whether a response in progress can still become one."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence


def normalise(text: str) -> str:
    """Strip white space, fold case and drop trailing punctuation, unless that is all there is."""
    text = text.strip().casefold()
    end = len(text)
    while end and (text[end - 1].isspace() or unicodedata.category(text[end - 1])[0] == "P"):
        end -= 1
    return text[:end] or text


def exact_match(response: str, answers: Iterable[str]) -> bool:
    return normalise(response) in map(normalise, answers)


def can_still_match(beginning: str, answers: Iterable[str]) -> bool:
    """False only if no continuation of `beginning` is an exact match."""
    settled = normalise(beginning.rstrip("\ufffd"))  # a character may be split over tokens
    return any(normalise(answer).startswith(settled) for answer in answers)


def contains_answer(response: str, answers: Iterable[str]) -> bool:
    """Whether an answer occurs in the response as whole words."""
    text = response.casefold()
    return any(re.search(rf"(?<!\w){re.escape(normalise(a))}(?!\w)", text) for a in answers)


def majority_rate(answers: Sequence[Sequence[str]]) -> float:
    """The accuracy of always giving the commonest answer. Each example has a list of accepted ones."""
    ((commonest, _),) = Counter(accepted[0] for accepted in answers).most_common(1)
    return sum(exact_match(commonest, accepted) for accepted in answers) / len(answers)
