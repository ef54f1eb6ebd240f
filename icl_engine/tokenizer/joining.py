"""The tokens of a context and a continuation together, without tokenising the context again for each."""

import re
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

from icl_engine.model.step import Indices, common_length, indices

TAIL_CHARACTERS = 48  # the least of a context that is tokenised again
ANCHOR_TOKENS = 3
_LAST_GAP = re.compile(r".*\S(?= \S)", re.DOTALL)  # no pre-tokenizer's match reaches across such a space


class Joined(NamedTuple):
    """Together the two are `context[:kept]`, then `rest`."""

    context: Indices  # the tokens that it has alone
    kept: int  # fewer than all, where its last merge with the continuation
    rest: Indices


class Joiner:
    """Remembers every context, so one serves a single call."""

    def __init__(self, encode: Callable[[str], list[int]]) -> None:
        self._encode = encode
        self.tokens = cache(lambda text: indices(encode(text)))
        self._tail = cache(self._tail_of)

    def _tail_of(self, context: str) -> tuple[str, int]:
        """The context's last words, and how many of their last tokens are the context's own."""
        before = _LAST_GAP.match(context, 0, max(0, len(context) - TAIL_CHARACTERS))
        tail = context[before.end() :] if before else context
        return tail, common_length(self.tokens(tail)[::-1], self.tokens(context)[::-1])

    def join(self, context: str, continuation: str) -> Joined:
        """Neighbours alone decide whether tokens merge. So past some that stay, the tail stands for the whole."""
        tokens, (tail, agreeing) = self.tokens(context), self._tail(context)
        changed, rest = self._after(tail, continuation)
        if tail != context and changed + ANCHOR_TOKENS > agreeing:
            changed, rest = self._after(context, continuation)
        return Joined(tokens, len(tokens) - changed, rest)

    def _after(self, text: str, continuation: str) -> tuple[int, Indices]:
        """How many of the text's last tokens change, and the tokens from there on."""
        alone, together = self.tokens(text), indices(self._encode(text + continuation))
        kept = common_length(alone, together)
        return len(alone) - kept, together[kept:].copy()
