"""Attention over spans of the cache, for packed prefill and decode alike.

A program takes one key/value head and a block of rows. Its lanes are those rows' queries in that head's
group, so a span is read once for all of them.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

FEW_ROWS = 256  # up to here, as in decoding, rows share little and narrow blocks give more programs
KEY_TILE_BYTES = 16384
BITS = math.log2(math.e)  # scores are taken to base 2


class Plan(NamedTuple):
    positions: Tensor  # int32 [rows]
    spans: Tensor  # int32 [spans, 5], block after block: slot, length, position, first row, last row + 1
    offsets: Tensor  # int32 [blocks + 1], into `spans`


def block_rows(rows: int, group: int, dtype: torch.dtype) -> int:
    """How many rows a program takes, where `group` query heads share a key/value head."""
    lanes = 16 if rows <= FEW_ROWS or dtype == torch.float32 else 64
    return max(lanes // group, 1)


@triton.jit(do_not_specialize=["rows", "capacity", "window"])
def attention_kernel(
    qkv: tl.tensor,
    cache: tl.tensor,
    positions: tl.tensor,
    spans: tl.tensor,
    offsets: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    capacity: tl.tensor,
    window: tl.tensor,
    SCALE: tl.constexpr,
    CAP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    LANES: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> None:
    block, kv_head = tl.program_id(0), tl.program_id(1).to(tl.int64)
    lane, dim = tl.arange(0, LANES), tl.arange(0, BLOCK_DIM)[None, :]
    row, head = block * BLOCK_ROWS + lane // GROUP, kv_head * GROUP + lane % GROUP
    live = (lane < BLOCK_ROWS * GROUP) & (row < rows)
    inside = live[:, None] & (dim < DIM)
    position = tl.load(positions + row, mask=live, other=0)
    query_at = (row.to(tl.int64) * ((GROUP + 2) * KV_HEADS) + head) * DIM
    queries = tl.load(qkv + query_at[:, None] + dim, mask=inside, other=0.0)
    head_keys = cache + kv_head * capacity * DIM
    head_values = cache + (KV_HEADS + kv_head) * capacity * DIM

    peak = tl.full((LANES,), -1e30, tl.float32)  # finite, so that a lane that sees no key yet makes no NaN
    total = tl.zeros((LANES,), tl.float32)
    weighted = tl.zeros((LANES, BLOCK_DIM), tl.float32)
    for index in range(tl.load(offsets + block), tl.load(offsets + block + 1)):
        span = spans + index * 5
        first_slot, length = tl.load(span).to(tl.int64), tl.load(span + 1)
        reads = live & (tl.load(span + 3) <= row) & (row < tl.load(span + 4))
        # The last key of the span that a lane sees.
        newest = tl.where(reads, position - tl.load(span + 2), -1)
        # Keys beyond every reader may not be written yet, and even a weight of 0 would spread their NaN.
        stop = tl.minimum(tl.max(newest, 0) + 1, length)
        start = tl.maximum(tl.min(tl.where(reads, newest - window + 1, stop), 0), 0)
        for first in range(start, stop, BLOCK_KEYS):
            key = first + tl.arange(0, BLOCK_KEYS)
            key_at = (first_slot + key)[:, None] * DIM + dim
            written = (key[:, None] < stop) & (dim < DIM)
            keys = tl.load(head_keys + key_at, mask=written, other=0.0)
            values = tl.load(head_values + key_at, mask=written, other=0.0)

            distance = newest[:, None] - key[None, :]
            visible = (key[None, :] < stop) & (distance >= 0) & (distance < window)
            scores = tl.dot(queries, tl.trans(keys), input_precision="ieee") * SCALE
            if CAP is not None:
                scores = CAP * (2 * tl.sigmoid(scores * (2 / CAP)) - 1)  # CAP * tanh(scores / CAP)
            scores = tl.where(visible, scores, float("-inf"))
            new_peak = tl.maximum(peak, tl.max(scores, 1))
            weights, fade = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
            peak = new_peak
            total = total * fade + tl.sum(weights, 1)
            weighted = tl.dot(
                weights.to(values.dtype), values, weighted * fade[:, None], input_precision="ieee"
            )

    out_at = (row.to(tl.int64) * (GROUP * KV_HEADS) + head) * DIM
    tl.store(out + out_at[:, None] + dim, weighted / tl.where(total == 0, 1.0, total)[:, None], mask=inside)


def attention(qkv: Tensor, cache: Tensor, plan: Plan, window: int, scale: float, cap: float | None) -> Tensor:
    """`plan` is in blocks of `block_rows`. A row that is in no span gets zeros."""
    rows, (_, kv_heads, capacity, dim) = len(qkv), cache.shape
    group = qkv.shape[1] // (kv_heads * dim) - 2
    height, block_dim = block_rows(rows, group, qkv.dtype), max(triton.next_power_of_2(dim), 16)
    out = torch.empty(rows, kv_heads * group * dim, dtype=qkv.dtype, device=qkv.device)
    attention_kernel[(triton.cdiv(rows, height), kv_heads)](
        qkv,
        cache,
        *plan,
        out,
        rows,
        capacity,
        window,
        SCALE=scale * BITS,
        CAP=None if cap is None else cap * BITS,
        KV_HEADS=kv_heads,
        GROUP=group,
        DIM=dim,
        BLOCK_ROWS=height,
        LANES=max(triton.next_power_of_2(height * group), 16),
        BLOCK_KEYS=min(KEY_TILE_BYTES // (block_dim * qkv.itemsize), 64),
        BLOCK_DIM=block_dim,
        num_stages=2,
    )
    return out
