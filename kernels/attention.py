"""Attention over spans of the cache, for packed prefill and decode alike.

A program takes one key/value head and a block of rows. Its lanes are those rows' queries in that head's
group, so a span is read once for all of them.
"""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from icl_engine.kernels.options import OPTIONS
from icl_engine.kernels.spans import load_heads, store_heads, walk

FEW_ROWS = 256  # up to here, as in decoding, rows share little and narrow blocks give more programs
KEY_TILE_BYTES = 16384
BITS = math.log2(math.e)  # scores are taken to base 2


class Plan(NamedTuple):
    positions: Tensor  # int32 [rows]
    spans: Tensor  # int32 [spans, 5], block after block: slot, length, position, first row, last row + 1
    offsets: Tensor  # int32 [blocks + 1], into `spans`


def block_rows(rows: int, group: int, dtype: torch.dtype) -> int:
    """Return how many rows a program takes, where `group` query heads share a key/value head."""
    lanes = 16 if rows <= FEW_ROWS or dtype == torch.float32 else 64
    return max(lanes // group, 1)


@triton.jit
def block_lanes(
    rows: tl.tensor, GROUP: tl.constexpr, BLOCK_ROWS: tl.constexpr, LANES: tl.constexpr
) -> tl.tuple:
    """Return the row and the query head of each of this program's lanes. An idle lane has the row -1."""
    lane = tl.arange(0, LANES)
    row = tl.program_id(0) * BLOCK_ROWS + lane // GROUP
    head = tl.program_id(1) * GROUP + lane % GROUP
    return tl.where((lane < BLOCK_ROWS * GROUP) & (row < rows), row, -1), head


@triton.jit
def head_cache(cache: tl.tensor, capacity: tl.tensor, KV_HEADS: tl.constexpr, DIM: tl.constexpr) -> tl.tuple:
    """Return where the keys and the values of this program's head begin."""
    kv_head = tl.program_id(1).to(tl.int64)
    return cache + kv_head * capacity * DIM, cache + (KV_HEADS + kv_head) * capacity * DIM


@triton.jit
def scores_of(left: tl.tensor, right: tl.tensor, SCALE: tl.constexpr, CAP: tl.constexpr) -> tl.tensor:
    """Return the scaled and capped scores of queries and keys, which may be given in either order."""
    scores = tl.dot(left, tl.trans(right), input_precision="ieee") * SCALE
    if CAP is not None:
        scores = CAP * (2 * tl.sigmoid(scores * (2 / CAP)) - 1)  # CAP * tanh(scores / CAP)
    return scores


@triton.jit
def _take_in(
    state: tl.tuple,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    visible: tl.tensor,
    SCALE: tl.constexpr,
    CAP: tl.constexpr,
) -> tl.tuple:
    peak, total, weighted = state
    scores = tl.where(visible, scores_of(queries, keys, SCALE, CAP), float("-inf"))
    new_peak = tl.maximum(peak, tl.max(scores, 1))
    weights, fade = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
    weighted = tl.dot(weights.to(values.dtype), values, weighted * fade[:, None], input_precision="ieee")
    return new_peak, total * fade + tl.sum(weights, 1), weighted


@triton.jit(do_not_specialize=["rows", "capacity", "window"])
def attention_kernel(
    qkv: tl.tensor,
    cache: tl.tensor,
    positions: tl.tensor,
    spans: tl.tensor,
    offsets: tl.tensor,
    out: tl.tensor,
    log_sum_exp: tl.tensor,
    rows: tl.tensor,
    capacity: tl.tensor,
    window: tl.tensor,
    SCALE: tl.constexpr,
    CAP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    LANES: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
) -> None:
    row, head = block_lanes(rows, GROUP, BLOCK_ROWS, LANES)
    live = row >= 0
    position = tl.load(positions + row, mask=live, other=0)
    queries = load_heads(
        qkv + (row.to(tl.int64) * ((GROUP + 2) * KV_HEADS) + head) * DIM, live, DIM, BLOCK_DIM
    )
    head_keys, head_values = head_cache(cache, capacity, KV_HEADS, DIM)

    peak = tl.full((LANES,), -1e30, tl.float32)  # finite, so that a lane that sees no key yet makes no NaN
    state = peak, tl.zeros((LANES,), tl.float32), tl.zeros((LANES, BLOCK_DIM), tl.float32)
    peak, total, weighted = walk(
        _take_in, state, queries, row, position, spans, offsets, head_keys, head_values, window,
        SCALE, CAP, DIM, BLOCK_KEYS, BLOCK_DIM,
    )  # fmt: skip

    total, at = tl.where(total == 0, 1.0, total), row.to(tl.int64) * (GROUP * KV_HEADS) + head
    store_heads(out + at * DIM, weighted / total[:, None], live, DIM)
    tl.store(log_sum_exp + at, peak + tl.log2(total), mask=live)


def padded(size: int) -> int:
    """Round a size up to one that the side of a tile can have."""
    return max(triton.next_power_of_2(size), 16)


def tile_heads(dim: int, dtype: torch.dtype, wide: bool) -> int:
    """Return how many heads of `dim` numbers a tile holds."""
    return min(KEY_TILE_BYTES // (padded(dim) * dtype.itemsize), 64 if wide else 32)


def layer_constants(qkv: Tensor, cache: Tensor, scale: float, cap: float | None) -> dict[str, Any]:
    _, kv_heads, _, dim = cache.shape
    return {
        "SCALE": scale * BITS,
        "CAP": None if cap is None else cap * BITS,
        "KV_HEADS": kv_heads,
        "GROUP": qkv.shape[1] // (kv_heads * dim) - 2,
        "DIM": dim,
        "BLOCK_DIM": padded(dim),
        "num_stages": 2,
        # With no limit named, ptxas spills a few registers in order to reach 128 or 168.
        "maxnreg": 255,
        **OPTIONS,
    }


def attention(
    qkv: Tensor, cache: Tensor, plan: Plan, window: int, scale: float, cap: float | None, wide: bool
) -> tuple[Tensor, Tensor]:
    """Return attention's output, and the log-sum-exp to base 2. A row that is in no span gets zeros.

    `plan` is in blocks of `block_rows`. `wide` is whether the card has registers for wide tiles.
    """
    rows, (_, kv_heads, capacity, dim) = len(qkv), cache.shape
    layer = layer_constants(qkv, cache, scale, cap)
    group = layer["GROUP"]
    height = block_rows(rows, group, qkv.dtype)
    lanes = padded(height * group)
    out = torch.empty(rows, kv_heads * group * dim, dtype=qkv.dtype, device=qkv.device)
    log_sum_exp = torch.empty(rows, kv_heads * group, dtype=torch.float32, device=qkv.device)
    attention_kernel[(triton.cdiv(rows, height), kv_heads)](
        qkv,
        cache,
        *plan,
        out,
        log_sum_exp,
        rows,
        capacity,
        window,
        **layer,
        BLOCK_ROWS=height,
        LANES=lanes,
        BLOCK_KEYS=tile_heads(dim, qkv.dtype, wide or lanes == 16),
        num_warps=4 if lanes * padded(dim) <= 64 * 128 else 8,
    )
    return out, log_sum_exp
