"""A wave in the cache: which of its rows are kept from earlier, which are reused, and which must be computed."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from icl_engine.model.step import Indices, in_slots, indices
from icl_engine.runtime.scheduling.prefixes import NO_SLOTS, Scope
from icl_engine.runtime.scheduling.slots import Slots
from icl_engine.runtime.scheduling.tree import MaskedPrompt, Reused
from icl_engine.runtime.scheduling.waves import Wave


class Borrowed(NamedTuple):
    """Rows of a wave whose keys and values come from an encoding, which is the end of the prompt `source`."""

    piece: Reused
    source: MaskedPrompt
    scope: Scope  # of the encoding
    rows: Indices  # one for each of the piece's last tokens; its other tokens have their keys already

    @property
    def encoded(self) -> Indices:
        return self.source.tokens[self.piece.start :]


class Prefill:
    """Gives each row of a wave a slot, but none of those `in_use`. The cache grows for `later` more, if it can."""

    def __init__(self, wave: Wave, slots: Slots, later: int = 0, in_use: Indices = NO_SLOTS) -> None:
        self.wave, self.slots, tree, prefixes = wave, slots, wave.tree, slots.cache.prefixes
        placed = np.full(tree.rows, -1, np.int32)
        for scope, symbols, rows in wave.prefixes:
            kept = prefixes.find(scope, symbols)
            placed[rows[: len(kept)]] = kept
        placed[
            tree.step.outputs
        ] = -1  # only keys and values are kept, and these rows' hidden states are read
        is_new = placed < 0
        self.borrowed = list(self._borrowed(is_new))
        for each in self.borrowed:
            prefixes.find(each.scope, each.encoded)  # this marks it as read, before anything has to give way
        if self.borrowed:
            prefixes.favour_encodings()
        placed[is_new] = slots.take(int(is_new.sum()), np.concatenate([placed[~is_new], in_use]), later)
        for each in self.borrowed:
            is_new[each.rows] = False
        self.rows = indices(np.flatnonzero(is_new))  # those that are computed
        self.step = replace(tree.step, slots=placed, spans=in_slots(tree.step.spans, placed))

    def _borrowed(self, is_new: np.ndarray) -> Iterator[Borrowed]:
        wave = self.wave
        if not wave.prompts[0].reused:  # a wave's prompts are all of one kind
            return
        for request, shared, rows in zip(wave.requests, wave.tree.shared, wave.tree.paths(), strict=True):
            prompt = request.to_prefill
            for piece in prompt.reused:
                own = rows[max(shared, piece.position) : piece.position + piece.length]
                if len(own := own[is_new[own]]):
                    source = MaskedPrompt(prompt.gain_row, piece.source_tokens, edits=prompt.all_token_edits)
                    scope = wave.call.scope(source)._replace(context=source.tokens[: piece.start].tobytes())
                    yield Borrowed(piece, source, scope, own)

    def keep(self) -> None:
        """Add the wave's prompts to the prefix cache. All their rows must have been computed."""
        for scope, symbols, rows in self.wave.prefixes:
            self.slots.cache.prefixes.keep(scope, symbols, self.step.slots[rows])
