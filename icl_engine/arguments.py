"""Checks of single arguments. They import nothing heavy, so the engine and `--help` can use them."""

from collections.abc import Collection, Iterable
from difflib import get_close_matches
from numbers import Integral

from icl_engine.errors import ArgumentError


def check_count(name: str, value: object, least: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise ArgumentError(f"{name} must be a whole number, {least} or more, not {value!r}")


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ArgumentError(f"{name} must be one of {', '.join(choices)}, not {value!r}")


def suggestion(word: str, known: Iterable[str]) -> str:
    """Return the end of a message about an unknown word: the closest known one, or else all of them."""
    known = list(known)
    close = get_close_matches(word.casefold(), known, n=1)
    return f"did you mean {close[0]!r}?" if close else f"choose from: {', '.join(known)}"
