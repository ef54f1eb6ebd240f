"""Tokenising a context with each of many continuations, without tokenising the whole context again for each."""

import re
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

from icl_engine.model.step import Indices, common_length, indices

TAIL_CHARACTERS = 48  # at least this much of a context is tokenised again
ANCHOR_TOKENS = 3
_LAST_GAP = re.compile(r".*\S(?= \S)", re.DOTALL)  # no pre-tokenizer's match reaches across such a space


class Joined(NamedTuple):
    """The tokens of a context and a continuation together, which are `context[:kept]` followed by `rest`."""

    context: Indices  # the context's tokens when nothing follows it
    kept: int  # this is less than all where the last tokens merge with the continuation
    rest: Indices


class Joiner:
    """Joins contexts and continuations. It remembers every context, so make a new one for each call."""

    def __init__(self, encode: Callable[[str], list[int]]) -> None:
        self._encode = encode
        self.tokens = cache(lambda text: indices(encode(text)))
        self._tail = cache(self._tail_of)

    def _tail_of(self, context: str) -> tuple[str, int]:
        """Return the context's last words, and how many final tokens they share with the whole context."""
        before = _LAST_GAP.match(context, 0, max(0, len(context) - TAIL_CHARACTERS))
        tail = context[before.end() :] if before else context
        return tail, common_length(self.tokens(tail)[::-1], self.tokens(context)[::-1])

    def join(self, context: str, continuation: str) -> Joined:
        """Tokenise only the tail again: past a few tokens that stay the same, no merge reaches further back."""
        tokens, (tail, agreeing) = self.tokens(context), self._tail(context)
        changed, rest = self._after(tail, continuation)
        if tail != context and changed + ANCHOR_TOKENS > agreeing:
            changed, rest = self._after(context, continuation)
        return Joined(tokens, len(tokens) - changed, rest)

    def _after(self, text: str, continuation: str) -> tuple[int, Indices]:
        """Return how many of the text's last tokens the continuation changes, and the tokens from there on."""
        alone, together = self.tokens(text), indices(self._encode(text + continuation))
        kept = common_length(alone, together)
        return len(alone) - kept, together[kept:].copy()
