"""Which slots of the cache hold the keys and values of the running sequences, and which are given out next."""

from typing import Protocol

import numpy as np

from icl_engine.model.step import (
    LENGTH,
    POSITION,
    ROW_BEGIN,
    SLOT,
    Indices,
    in_slots,
    indices,
    joined,
    keep_rows,
    ranges,
)
from icl_engine.runtime.scheduling.prefixes import NO_SLOTS, PrefixCache

# A cache doubles up to this share of the budget, and then takes all of it. Its copy costs little memory that way.
GROWING_SHARE = 1 / 4
# A cache grows no further than this for the sake of kept prefixes, since its slots are often scanned.
MOST_KEPT = 2**18 - 1
# Attention reads long runs of slots faster. So old prefixes give way before shorter runs than this are used,
# and a share of the cache is freed at once, in which neighbouring gaps join.
SHORT_RUN, SPARE_SHARE = 32, 1 / 16


class Cache(Protocol):
    prefixes: PrefixCache

    @property
    def budget(self) -> int:
        """The most slots that a call may use, unless one of its prompts needs nearly all of them."""

    @property
    def capacity(self) -> int: ...

    def reserve(self, slots: int) -> None:
        """Make room for this many slots. The keys and values that are held stay in their slots."""

    def release(self) -> None:
        """Give all the slots back, and forget the prefixes in them."""


class Slots:
    """The slots of one call. A slot is free unless a running sequence reads it or a kept prefix lies in it.

    The "rows" of `spans` are the running sequences. Each reads its prompt's spans, and pages of its own.
    """

    def __init__(self, cache: Cache) -> None:
        self.cache, self.budget = cache, cache.budget
        self.limit = max(self.budget, cache.capacity)  # the most slots that the call uses
        self.spans = indices(np.zeros((0, 5)))

    def raise_limit(self, least: int) -> None:
        """Let the call use `least` slots, whatever the budget. Nothing may be running."""
        self.limit = max(self.limit, least)
        if GROWING_SHARE * self.budget < self.cache.capacity < self.limit:
            self.cache.release()  # two caches of this size need not fit the memory together

    @property
    def is_held(self) -> np.ndarray:
        """Whether a running sequence reads each slot."""
        is_held = np.zeros(self.cache.capacity, bool)
        is_held[ranges(self.spans[:, SLOT], self.spans[:, LENGTH])] = True
        return is_held

    def take(self, count: int, beside: Indices = NO_SLOTS, later: int = 0) -> Indices:
        """Return `count` free slots, which must fit the limit beside the running sequences and the slots `beside`.

        The cache grows if it lacks room for these and `later` more. Once it cannot, kept prefixes give way.
        """
        cache, is_held = self.cache, self.is_held
        is_held[beside] = True
        needed = int(np.count_nonzero(is_held)) + count + later
        kept = int(np.count_nonzero(cache.prefixes.is_kept(cache.capacity) & ~is_held))
        if cache.capacity < min(wanted := max(needed, min(needed + kept, MOST_KEPT)), self.limit):
            # The size is a power of two, so that calls of about one size keep one cache, and the graphs that read it.
            size = 1 << wanted.bit_length()
            cache.reserve(size if size <= GROWING_SHARE * self.budget else self.limit)
            is_held = np.pad(is_held, (0, cache.capacity - len(is_held)))
        is_free = ~is_held & ~cache.prefixes.is_kept(cache.capacity)
        starts, lengths = _runs(is_free)
        if (in_long_runs := int(lengths[lengths >= min(count, SHORT_RUN)].sum())) < count:
            missing = max(0, count - int(lengths.sum()))
            spare = count - in_long_runs - missing + int(SPARE_SHARE * cache.capacity)
            is_full = cache.capacity >= self.limit
            is_free[cache.prefixes.free(missing, spare if is_full else 0, is_held)] = True
            starts, lengths = _runs(is_free)
        # The first run that holds them all is taken, or else the longest runs.
        order = np.argsort(-(lengths := np.minimum(lengths, count)), kind="stable")
        taken = order[: np.searchsorted(np.cumsum(lengths[order]), count) + 1]
        return ranges(starts[taken], lengths[taken])[:count]

    def add(self, spans: Indices, first_row: int) -> None:
        """Add the spans of sequences that start to run. A prefix that they share with running ones stays one span."""
        self.spans = joined(np.concatenate([self.spans, spans + indices([0, 0, 0, first_row, first_row])]))

    def add_pages(self, rows: Indices, positions: Indices, sizes: Indices) -> None:
        pages = indices(np.stack([np.cumsum(sizes) - sizes, sizes, positions, rows, rows + 1], 1))
        self.spans = np.concatenate([self.spans, in_slots(pages, self.take(int(sizes.sum())))])

    def keep(self, rows: Indices) -> None:
        self.spans = keep_rows(self.spans, rows)

    def of(self, positions: Indices) -> Indices:
        """Return the slot of each sequence's newest token, or -1 where it has no page for it."""
        offsets = positions[self.spans[:, ROW_BEGIN]] - self.spans[:, POSITION]
        is_open, slots = (offsets >= 0) & (offsets < self.spans[:, LENGTH]), np.full_like(positions, -1)
        slots[self.spans[is_open, ROW_BEGIN]] = (self.spans[:, SLOT] + offsets)[is_open]
        return slots


def _runs(is_free: np.ndarray) -> tuple[Indices, Indices]:
    """Return the first slot and the length of each run of free slots."""
    edges = indices(np.flatnonzero(np.diff(is_free, prepend=False, append=False)))
    return edges[::2], edges[1::2] - edges[::2]
