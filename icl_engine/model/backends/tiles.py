"""A step's attention cut into dense tiles, which is the form that PyTorch's fused attention takes.

A tile is consecutive rows, with the keys that any of them sees and a mask of which sees which. Tall tiles read a
shared prefix fewer times, and short tiles compute fewer masked scores, so each step takes the height that costs least.
"""

from typing import NamedTuple

import numpy as np

from icl_engine.model.config import Config
from icl_engine.model.step import (
    LENGTH,
    POSITION,
    ROW_BEGIN,
    ROW_END,
    SLOT,
    Indices,
    by_block,
    indices,
    ranges,
)

# The memory for the keys, values, mask and any scores of one call. One row's keys may exceed it.
TILE_BYTES = 128 * 2**20
KEY_STEP = 16  # PyTorch would copy a mask whose width is no multiple of this
_HEIGHTS = (1024, 256, 64, 16, 4, 1)
# These costs are estimated from a T4's published rates. Their unit is the time of one query on one key.
_LEAST_QUERIES = 32  # a fused kernel computes this many at a time
_GATHER_COST = 150  # the cost of copying one key and its value
_CALL_COST = 10**8  # the cost of a call's launches, if the keys had one dimension in all


class Tiles(NamedTuple):
    """The tiles of one call. Each column is [tiles, keys], where a padding key has no readers."""

    first: int  # which of the step's tiles they begin with
    slots: Indices
    positions: Indices
    row_begin: Indices
    row_end: Indices


class Tiling(NamedTuple):
    height: int  # the rows of a tile
    calls: list[Tiles]


class _Cut(NamedTuple):
    """One way to cut a step, before its keys are listed."""

    height: int
    spans: Indices  # each tile's spans in turn, shortened to the keys that it sees
    offsets: Indices  # where each tile's spans begin
    counts: np.ndarray  # how many keys each tile has
    calls: list[tuple[range, int]]  # the tiles of each call, and the keys that they are padded to
    cost: float
    fits: bool


def tile(
    spans: Indices, positions: Indices, window: int, config: Config, itemsize: int, fused: bool
) -> Tiling:
    """Cut the attention of a step's rows into tiles. Attention that is not `fused` needs memory for its scores too."""
    rows, best = len(positions), None
    for height in dict.fromkeys(-(-rows // -(-rows // most)) for most in _HEIGHTS):  # tiles of equal height
        cut = _cut(spans, positions, window, height, config, itemsize, fused)
        if best and best.fits and cut.cost >= best.cost:
            break
        best = cut
    assert best
    return Tiling(best.height, [_listed(best, tiles, width) for tiles, width in best.calls])


def _cut(
    spans: Indices, positions: Indices, window: int, height: int, config: Config, itemsize: int, fused: bool
) -> _Cut:
    seen, offsets = _seen_spans(spans, positions, window, height)
    counts = np.diff(np.concatenate([[0], np.cumsum(seen[:, LENGTH])])[offsets])
    widths = (np.maximum(-(-counts // KEY_STEP), 1) * KEY_STEP).tolist()

    queries, key_width = height * config.heads // config.kv_heads, config.kv_heads * config.head_dim
    gathered = 2 * key_width * (itemsize if fused else itemsize + 4)
    scores = 0 if fused else 2 * 4 * height * config.heads
    most_keys = TILE_BYTES // (gathered + scores + queries * itemsize + 3 * height)
    calls = _in_calls(widths, most_keys)

    keys = sum(len(tiles) * width for tiles, width in calls)
    cost = keys * (max(queries, _LEAST_QUERIES) + _GATHER_COST) + len(calls) * _CALL_COST / key_width
    # No cut spares a tile the keys of its longest row.
    unavoidable = min(int(positions.max()) + 1, window) * gathered
    fits = max(widths) <= most_keys * (1 + unavoidable / TILE_BYTES)
    return _Cut(height, seen, offsets, counts, calls, cost, fits)


def _seen_spans(spans: Indices, positions: Indices, window: int, height: int) -> tuple[Indices, Indices]:
    """Return each tile's spans, without the keys that none of its rows sees, which may not be written yet."""
    listed, offsets = by_block(spans, len(positions), height)
    first_rows = np.repeat(np.arange(len(offsets) - 1), np.diff(offsets))[:, None] * height
    readers = np.clip(listed[:, [ROW_BEGIN, ROW_END]], first_rows, first_rows + height).ravel()
    newest, oldest = (
        extreme.reduceat(np.append(positions, 0), readers)[::2] - listed[:, POSITION]
        for extreme in (np.maximum, np.minimum)
    )
    start = np.maximum(oldest - window + 1, 0)
    listed[:, LENGTH] = np.maximum(np.minimum(newest + 1, listed[:, LENGTH]) - start, 0)
    listed[:, [SLOT, POSITION]] += start[:, None]
    return listed, offsets


def _in_calls(widths: list[int], most_keys: int) -> list[tuple[range, int]]:
    """Group neighbouring tiles into calls whose padded keys are at most `most_keys`."""
    calls, first, widest = [], 0, 0
    for index, width in enumerate(widths):
        if index > first and (index + 1 - first) * max(widest, width) > most_keys:
            calls.append((range(first, index), widest))
            first, widest = index, 0
        widest = max(widest, width)
    return [*calls, (range(first, len(widths)), widest)]


def _listed(cut: _Cut, tiles: range, width: int) -> Tiles:
    """List each key of these tiles, padded to `width` keys a tile."""
    spans = cut.spans[cut.offsets[tiles.start] : cut.offsets[tiles.stop]]
    lengths, counts = spans[:, LENGTH], cut.counts[tiles.start : tiles.stop]
    slots = ranges(spans[:, SLOT], lengths)
    columns = np.zeros((4, len(tiles), width), np.int32)
    columns[0] = slots[0]  # padding repeats a key that is written, since even a masked NaN would spread
    columns[:, np.arange(width) < counts[:, None]] = (
        slots,
        ranges(spans[:, POSITION], lengths),
        np.repeat(spans[:, ROW_BEGIN], lengths),
        np.repeat(spans[:, ROW_END], lengths),
    )
    return Tiles(tiles.start, *map(indices, columns))
