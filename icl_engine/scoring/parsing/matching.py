"""Exact match, and whether a response in progress can still become one."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence

from icl_engine.scoring.parsing.thinking import is_unfinished, may_open_thinking, without_thinking
from icl_engine.scoring.parsing.words import LOOKALIKES

_SIGNS = re.compile(r"(?:[#%\u2030\u2032\u2033-]|\*(?!\*))*")  # part of the word, as in C#, 5%, A- and A*


def normalise(text: str) -> str:
    """Strip white space, fold case and drop trailing punctuation, unless that is all there is."""
    text = _plain(text)
    word = _without_ending(text)
    signs = _SIGNS.match(text, len(word))
    return word + signs.group() if word and signs else text


def _plain(text: str) -> str:
    return unicodedata.normalize("NFD", text.strip().casefold()).translate(LOOKALIKES)


def _without_ending(text: str) -> str:
    end = len(text)
    while end and (text[end - 1].isspace() or unicodedata.category(text[end - 1])[0] == "P"):
        end -= 1
    return text[:end]


def exact_match(response: str, answers: Iterable[str]) -> bool:
    return normalise(response) in map(normalise, answers)


def can_still_match(beginning: str, answers: Iterable[str]) -> bool:
    """Return False only if no continuation of `beginning` is an exact match, once its thinking is left out."""
    if is_unfinished(beginning) or may_open_thinking(beginning):
        return True
    text = _plain(without_thinking(beginning).rstrip("\ufffd"))  # a character may be split over tokens
    return any(normalise(answer).startswith(_without_ending(text) or text) for answer in answers)


def commonest_answer(answers: Sequence[Sequence[str]]) -> str:
    """Return the answer that most examples list first, given each example's accepted answers."""
    ((commonest, _),) = Counter(accepted[0] for accepted in answers).most_common(1)
    return commonest


def majority_rate(answers: Sequence[Sequence[str]]) -> float:
    """Return the accuracy of always giving the commonest answer."""
    commonest = commonest_answer(answers)
    return sum(exact_match(commonest, accepted) for accepted in answers) / len(answers)
