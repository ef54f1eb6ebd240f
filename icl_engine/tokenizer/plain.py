"""Prompts in plain text. Each consists of data and of cues, which play the part of a chat's template."""

import re
from collections.abc import Iterable
from typing import NamedTuple, Self

from icl_engine.errors import PromptError


class Span(NamedTuple):
    start: int
    end: int


class Cue(str):
    """A piece of a prompt that is no data, such as a field's name."""


class PlainPrompt(str):
    """A string that was joined from data and cues. No control token is read in it."""

    data: tuple[Span, ...]
    gap: str | None  # what goes between it and an answer, where a template says

    @classmethod
    def joined(cls, pieces: Iterable[str], gap: str | None = None) -> Self:
        text, data = "", []
        for piece in pieces:
            if not isinstance(piece, Cue):
                data.append(Span(len(text), len(text) + len(piece)))
            text += piece
        prompt = cls(text)
        prompt.data, prompt.gap = tuple(data), gap
        return prompt


def gap_after(prompt: str) -> str:
    """Return the text that goes between a prompt and its answer."""
    if isinstance(prompt, PlainPrompt) and prompt.gap is not None:
        return prompt.gap
    return "" if prompt[-1:].isspace() else " "


def data_in(text: str) -> tuple[Span, ...]:
    """Return the spans of data. An ordinary string's cue is its last word with the space before it, wherever found."""
    if isinstance(text, PlainPrompt):
        return text.data
    if not (trimmed := text.rstrip()):
        raise PromptError("it has no last word, which is what a prompt in plain text is scored on")
    before = trimmed.removesuffix(trimmed.split()[-1]).rstrip()
    cues = list(re.finditer(re.escape(trimmed[len(before) :]) + r"(?!\S)", before))
    starts, ends = [0, *(cue.end() for cue in cues)], [*(cue.start() for cue in cues), len(before)]
    return tuple(map(Span, starts, ends))
