"""The thinking that a reasoning model writes before its answer. No answer is ever read from it."""

import re

_OPENINGS = ("<think>", "<thinking>", "[think]")
_CLOSINGS = ("</think>", "</thinking>", "[/think]")
TAGS = _OPENINGS + _CLOSINGS
_OPENING = re.compile("|".join(map(re.escape, _OPENINGS)), re.IGNORECASE)
_CLOSING = re.compile("|".join(map(re.escape, _CLOSINGS)), re.IGNORECASE)
_BLOCK = re.compile(rf"(?:{_OPENING.pattern}).*?(?:{_CLOSING.pattern}|\Z)", re.IGNORECASE | re.DOTALL)


def without_thinking(response: str) -> str:
    """A closing tag alone ends thinking that the prompt opened."""
    return _CLOSING.split(_BLOCK.sub("", response))[-1]


def is_unfinished(response: str) -> bool:
    return _OPENING.search(_CLOSING.split(response)[-1]) is not None


def may_open_thinking(beginning: str) -> bool:
    return any(tag.startswith(beginning.strip().casefold()) for tag in _OPENINGS)


def opened_by(prompt_end: str) -> str:
    """The tag with which a chat template starts the model thinking, or nothing."""
    return next((tag for tag in _OPENINGS if prompt_end.rstrip().casefold().endswith(tag)), "")
