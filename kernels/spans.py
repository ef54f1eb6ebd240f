"""The walk over the keys that a block of rows reads, which attention and its backward pass share.

A long span is read a whole tile at a time. What is left of it and the short spans are packed into tiles together.
"""

import triton
import triton.language as tl


@triton.jit
def _pick(chosen: tl.tensor, values: tl.tensor) -> tl.tensor:
    """Return the chosen span's value, or 0. `tl.gather` would crash some compilers on small tensors."""
    return tl.sum(tl.where(chosen, values, 0), -1)


@triton.jit
def in_window(distance: tl.tensor, window: tl.tensor) -> tl.tensor:
    return (distance >= 0) & (distance < window)


@triton.jit
def load_heads(at: tl.tensor, live: tl.tensor, DIM: tl.constexpr, BLOCK_DIM: tl.constexpr) -> tl.tensor:
    """Load a tile [heads, BLOCK_DIM], given the address of each head."""
    dim = tl.arange(0, BLOCK_DIM)[None, :]
    return tl.load(at[:, None] + dim, mask=live[:, None] & (dim < DIM), other=0.0)


@triton.jit
def store_heads(at: tl.tensor, heads: tl.tensor, live: tl.tensor, DIM: tl.constexpr) -> None:
    dim = tl.arange(0, heads.shape[1])[None, :]
    tl.store(at[:, None] + dim, heads, mask=live[:, None] & (dim < DIM))


@triton.jit
def walk(
    visit: tl.constexpr,
    state: tl.tuple,
    given: tl.tuple,
    row: tl.tensor,
    position: tl.tensor,
    spans: tl.tensor,
    offsets: tl.tensor,
    head_keys: tl.tensor,
    head_values: tl.tensor,
    window: tl.tensor,
    SCALE: tl.constexpr,
    CAP: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> tl.tuple:
    """Do `state = visit(state, given, keys, values, visible, SCALE, CAP)` for each tile of this program's block.

    `row` and `position` are each lane's. An idle lane has the row -1.
    """
    # Finding each key's span takes registers, which a block of many lanes lacks.
    SPANS: tl.constexpr = 32 if row.shape[0] <= 16 else 16  # so many are packed at a time
    PACKED_KEYS: tl.constexpr = BLOCK_KEYS if row.shape[0] <= 16 else max(BLOCK_KEYS // 2, 16)
    spans_end = tl.load(offsets + tl.program_id(0) + 1)
    for first_span in range(tl.load(offsets + tl.program_id(0)), spans_end, SPANS):
        index = first_span + tl.arange(0, SPANS)
        span, listed = spans + index * 5, index < spans_end
        slot = tl.load(span, mask=listed, other=0)
        length = tl.load(span + 1, mask=listed, other=0)
        first_position = tl.load(span + 2, mask=listed, other=0)
        row_begin = tl.load(span + 3, mask=listed, other=0)
        row_end = tl.load(span + 4, mask=listed, other=0)

        # [lanes, spans]: whether a lane reads a span, and the last of its keys that it may see.
        reads = (row_begin[None, :] <= row[:, None]) & (row[:, None] < row_end[None, :])
        newest = position[:, None] - first_position[None, :]
        # Keys beyond every reader may not be written yet, and even a weight of 0 would spread their NaN.
        stop = tl.minimum(tl.max(tl.where(reads, newest + 1, 0), 0), length)
        start = tl.maximum(tl.min(tl.where(reads, newest - window + 1, length[None, :]), 0), 0)
        slot, first_position, length = slot + start, first_position + start, tl.maximum(stop - start, 0)

        is_long = length >= BLOCK_KEYS
        long_rank = tl.where(is_long, tl.cumsum(is_long.to(tl.int32), 0), 0)
        for rank in range(tl.max(long_rank, 0)):
            chosen = long_rank == rank + 1
            own_slot = _pick(chosen, slot).to(tl.int64)
            is_reader = (_pick(chosen, row_begin) <= row) & (row < _pick(chosen, row_end))
            last_key = tl.where(is_reader, position - _pick(chosen, first_position), -1)
            for first in range(0, _pick(chosen, length) - BLOCK_KEYS + 1, BLOCK_KEYS):
                key, every = tl.arange(0, BLOCK_KEYS), tl.full((BLOCK_KEYS,), True, tl.int1)
                at = (own_slot + first) * DIM
                keys = load_heads(head_keys + at + key * DIM, every, DIM, BLOCK_DIM)
                values = load_heads(head_values + at + key * DIM, every, DIM, BLOCK_DIM)
                visible = in_window((last_key - first)[:, None] - key[None, :], window)
                state = visit(state, given, keys, values, visible, SCALE, CAP)

        # The keys that are left lie end to end. A span's have the places [ends - left, ends).
        left = length % BLOCK_KEYS
        ends, packed = tl.cumsum(left, 0), tl.sum(left, 0)
        shift = length - ends
        for first in range(0, packed, PACKED_KEYS):
            place = first + tl.arange(0, PACKED_KEYS)
            owner = ((ends - left)[None, :] <= place[:, None]) & (place[:, None] < ends[None, :])
            at = (_pick(owner, slot + shift) + place).to(tl.int64) * DIM
            keys = load_heads(head_keys + at, place < packed, DIM, BLOCK_DIM)
            values = load_heads(head_values + at, place < packed, DIM, BLOCK_DIM)
            key_position = _pick(owner, first_position + shift) + place
            visible = in_window(position[:, None] - key_position[None, :], window)
            visible &= _pick(owner, row_begin)[None, :] <= row[:, None]
            visible &= row[:, None] < _pick(owner, row_end)[None, :]
            state = visit(state, given, keys, values, visible, SCALE, CAP)
    return state
