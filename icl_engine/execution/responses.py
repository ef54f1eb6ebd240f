"""Turning the tokens that the engine generated into the text that an experiment reads."""

from collections.abc import Sequence

from icl_engine.model.step import Indices
from icl_engine.runtime.engine import Engine
from icl_engine.scoring.parsing.thinking import TAGS, opened_by

_TAG_TOKENS = 8  # more than a tag and the line break after it take


def response_text(
    engine: Engine, prompt: Indices, generated: Sequence[int], stops: Sequence[str] = ()
) -> str:
    """Decode a response. Thinking keeps its tags, even if they are special tokens or the prompt holds the first."""
    tokenizer = engine.tokenizer
    opening = opened_by(tokenizer.decode(prompt[-_TAG_TOKENS:].tolist(), TAGS))
    return opening + tokenizer.decode(generated, [*TAGS, *stops], tokenizer.is_within_text(prompt))
