"""Which slots of the cache hold the keys and values of the running sequences."""

from collections.abc import Callable

import numpy as np

from icl_engine.model.step import LENGTH, POSITION, ROW_BEGIN, SLOT, Indices, indices, keep_rows, ranges

NO_SLOTS = indices([])
# A move copies the keys and values of some slots to consecutive ones, from the given one on. The two may overlap.
Move = Callable[[Indices, int], None]


class Slots:
    """New slots are taken from the top. A slot is free once no span has it, and packing closes such gaps.

    The "rows" of `spans` are the running sequences. Each reads its prompt's spans, and pages of its own.
    """

    def __init__(self, move: Move) -> None:
        self.move, self.capacity, self.top = move, 0, 0
        self.spans = indices(np.zeros((0, 5)))
        # The slots of the last prompt that was computed. Free or not, they hold until the next packing.
        self.last_prompt = NO_SLOTS

    @property
    def held(self) -> int:
        return int(self.spans[:, LENGTH].sum())

    def take(self, count: int, cached: int = 0) -> int:
        """Take `count` slots, which must fit, and return the first. They open with `cached` of `last_prompt`."""
        copied, first = self.last_prompt[:cached], self.top
        if self.top + count > self.capacity or self.top > 2 * self.held:
            order = np.argsort(self.spans[:, SLOT])
            lengths = self.spans[order, LENGTH]
            self.move(np.concatenate([ranges(self.spans[order, SLOT], lengths), copied]), 0)
            self.spans[order, SLOT] = np.cumsum(lengths) - lengths
            first, self.last_prompt = self.held, NO_SLOTS
        else:
            self.move(copied, first)
        self.top = first + count
        return first

    def add(self, spans: Indices, first_slot: int, first_row: int) -> None:
        shift = indices([first_slot, 0, 0, first_row, first_row])
        self.spans = indices(np.concatenate([self.spans, spans + shift]))

    def add_pages(self, rows: Indices, positions: Indices, sizes: Indices) -> None:
        pages = np.stack([np.cumsum(sizes) - sizes, sizes, positions, rows, rows + 1], 1)
        self.add(pages, self.take(int(sizes.sum())), 0)

    def keep(self, rows: Indices) -> None:
        self.spans = keep_rows(self.spans, rows)

    def of(self, positions: Indices) -> Indices:
        """Return the slot of each sequence's newest token, or -1 where it has no page for it."""
        offsets = positions[self.spans[:, ROW_BEGIN]] - self.spans[:, POSITION]
        is_open, slots = offsets < self.spans[:, LENGTH], np.full_like(positions, -1)
        slots[self.spans[is_open, ROW_BEGIN]] = (self.spans[:, SLOT] + offsets)[is_open]
        return slots
