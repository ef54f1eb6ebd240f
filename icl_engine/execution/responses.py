"""The text that an experiment reads of what the engine made."""

from collections.abc import Sequence

from icl_engine.model.step import Indices
from icl_engine.runtime.engine import Engine
from icl_engine.scoring.parsing.thinking import TAGS, opened_by

_TAG_TOKENS = 8  # more than a tag and the line break after it take


def response_text(engine: Engine, prompt: Indices, made: Sequence[int], stops: Sequence[str] = ()) -> str:
    """Thinking keeps its tags, also where they are special tokens, or where the prompt holds the first."""
    tokenizer = engine.tokenizer
    opening = opened_by(tokenizer.decode(prompt[-_TAG_TOKENS:].tolist(), TAGS))
    return opening + tokenizer.decode(made, [*TAGS, *stops], tokenizer.is_within_text(prompt))
