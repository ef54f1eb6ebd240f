"""The gradient of attention and of RoPE, for a tree whose row i has slot i.

One kernel takes blocks of queries, and a second takes blocks of keys and values. So each gradient has one
writer, and its sum a fixed order. Both make the weights anew from the forward pass's log-sum-exp.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from icl_engine.kernels.attention import (
    BITS,
    Plan,
    block_lanes,
    head_cache,
    layer_constants,
    padded,
    scores_of,
    tile_heads,
)
from icl_engine.kernels.rope_store import rotate
from icl_engine.kernels.spans import in_window, load_heads, store_heads, walk

NATS = tl.constexpr(1 / BITS)


class BackwardPlan(NamedTuple):
    queries: Plan  # in blocks of `query_rows`
    readers: Tensor  # int32 [rows, 2]: the first row that may read each row's key, and the last + 1


@triton.jit
def _weights_and_slopes(
    scores: tl.tensor, visible: tl.tensor, log_sum_exp: tl.tensor, surplus: tl.tensor, CAP: tl.constexpr
) -> tl.tuple:
    """Return the weights, and the uncapped scores' gradient. `surplus` is each weight's gradient less their mean."""
    weights = tl.exp2(tl.where(visible, scores - log_sum_exp, float("-inf")))
    slopes = weights * surplus
    if CAP is not None:
        slopes *= 1 - (scores / CAP) * (scores / CAP)
    return weights, slopes


@triton.jit
def _store_unturned(
    at: tl.tensor,
    heads: tl.tensor,
    row: tl.tensor,
    live: tl.tensor,
    rotation: tl.tensor,
    DIM: tl.constexpr,
    PAIRS: tl.constexpr,
    BLOCK_PAIRS: tl.constexpr,
) -> None:
    store_heads(at, heads, live, DIM)
    if PAIRS > 0:
        tl.debug_barrier()  # another thread has stored the other half of a pair
        angles = rotation + tl.where(live, row, 0).to(tl.int64)[:, None] * (2 * PAIRS)
        rotate(at[:, None], at[:, None], live[:, None], angles, PAIRS, BLOCK_PAIRS, BACK=True)


@triton.jit
def _add_to_queries(
    summed: tl.tensor,
    given: tl.tuple,
    keys: tl.tensor,
    values: tl.tensor,
    visible: tl.tensor,
    SCALE: tl.constexpr,
    CAP: tl.constexpr,
) -> tl.tensor:
    queries, incoming, log_sum_exp, mean = given
    surplus = tl.dot(incoming, tl.trans(values), input_precision="ieee") - mean[:, None]
    scores = scores_of(queries, keys, SCALE, CAP)
    _, slopes = _weights_and_slopes(scores, visible, log_sum_exp[:, None], surplus, CAP)
    return tl.dot(slopes.to(keys.dtype), keys, summed, input_precision="ieee")


@triton.jit(do_not_specialize=["rows", "capacity", "window"])
def query_gradient_kernel(
    out: tl.tensor,
    spans: tl.tensor,
    offsets: tl.tensor,
    grad: tl.tensor,
    qkv: tl.tensor,
    cache: tl.tensor,
    log_sum_exp: tl.tensor,
    means: tl.tensor,
    rotation: tl.tensor,
    positions: tl.tensor,
    grad_qkv: tl.tensor,
    rows: tl.tensor,
    capacity: tl.tensor,
    window: tl.tensor,
    SCALE: tl.constexpr,
    CAP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    PAIRS: tl.constexpr,
    BLOCK_PAIRS: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """Write the queries' gradient, and `means`: each query's weighted mean of the gradients of its weights."""
    row, head = block_lanes(rows, GROUP, BLOCK_ROWS, LANES)
    live, at = row >= 0, row.to(tl.int64) * (GROUP * KV_HEADS) + head
    query_at = (row.to(tl.int64) * ((GROUP + 2) * KV_HEADS) + head) * DIM
    incoming = load_heads(grad + at * DIM, live, DIM, BLOCK_DIM)
    mean = tl.sum(incoming.to(tl.float32) * load_heads(out + at * DIM, live, DIM, BLOCK_DIM), 1)
    tl.store(means + at, mean, mask=live)

    queries = load_heads(qkv + query_at, live, DIM, BLOCK_DIM)
    given = queries, incoming, tl.load(log_sum_exp + at, mask=live, other=0.0), mean
    position, summed = tl.load(positions + row, mask=live, other=0), tl.zeros((LANES, BLOCK_DIM), tl.float32)
    head_keys, head_values = head_cache(cache, capacity, KV_HEADS, DIM)
    summed = walk(
        _add_to_queries, summed, given, row, position, spans, offsets, head_keys, head_values, window,
        SCALE, CAP, DIM, BLOCK_KEYS, BLOCK_DIM,
    )  # fmt: skip
    _store_unturned(
        grad_qkv + query_at, summed * (SCALE * NATS), row, live, rotation, DIM, PAIRS, BLOCK_PAIRS
    )


@triton.jit(do_not_specialize=["rows", "capacity", "window"])
def key_gradient_kernel(
    readers: tl.tensor,
    grad: tl.tensor,
    qkv: tl.tensor,
    cache: tl.tensor,
    log_sum_exp: tl.tensor,
    means: tl.tensor,
    rotation: tl.tensor,
    positions: tl.tensor,
    grad_qkv: tl.tensor,
    rows: tl.tensor,
    capacity: tl.tensor,
    window: tl.tensor,
    SCALE: tl.constexpr,
    CAP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    PAIRS: tl.constexpr,
    BLOCK_PAIRS: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """Write the gradient of the keys and the values. This kernel's tiles are [keys, lanes]."""
    first_key, kv_head = tl.program_id(0) * BLOCK_KEYS, tl.program_id(1)
    key = first_key + tl.arange(0, BLOCK_KEYS)
    held = key < rows
    key_position = tl.load(positions + key, mask=held, other=0)
    row_begin = tl.load(readers + 2 * key, mask=held, other=0)
    row_end = tl.load(readers + 2 * key + 1, mask=held, other=0)
    head_keys, head_values = head_cache(cache, capacity, KV_HEADS, DIM)
    keys = load_heads(head_keys + key.to(tl.int64) * DIM, held, DIM, BLOCK_DIM)
    values = load_heads(head_values + key.to(tl.int64) * DIM, held, DIM, BLOCK_DIM)

    grad_keys = tl.zeros((BLOCK_KEYS, BLOCK_DIM), tl.float32)
    grad_values = tl.zeros((BLOCK_KEYS, BLOCK_DIM), tl.float32)
    # In a tree, no row reads a later row's key.
    lanes_end = tl.max(row_end, 0) * GROUP
    for first in range(first_key * GROUP, lanes_end, LANES):
        lane = first + tl.arange(0, LANES)
        row, head, live = lane // GROUP, kv_head * GROUP + lane % GROUP, lane < lanes_end
        at = row.to(tl.int64) * (GROUP * KV_HEADS) + head
        query_at = (row.to(tl.int64) * ((GROUP + 2) * KV_HEADS) + head) * DIM
        queries = load_heads(qkv + query_at, live, DIM, BLOCK_DIM)
        incoming = load_heads(grad + at * DIM, live, DIM, BLOCK_DIM)

        distance = tl.load(positions + row, mask=live, other=0)[None, :] - key_position[:, None]
        reads = (row_begin[:, None] <= row[None, :]) & (row[None, :] < row_end[:, None])
        mean = tl.load(means + at, mask=live, other=0.0)
        weights, slopes = _weights_and_slopes(
            scores_of(keys, queries, SCALE, CAP),
            reads & in_window(distance, window),
            tl.load(log_sum_exp + at, mask=live, other=0.0)[None, :],
            tl.dot(values, tl.trans(incoming), input_precision="ieee") - mean[None, :],
            CAP,
        )
        grad_values = tl.dot(weights.to(incoming.dtype), incoming, grad_values, input_precision="ieee")
        grad_keys = tl.dot(slopes.to(queries.dtype), queries, grad_keys, input_precision="ieee")

    key_at = grad_qkv + (key.to(tl.int64) * ((GROUP + 2) * KV_HEADS) + GROUP * KV_HEADS + kv_head) * DIM
    store_heads(key_at + KV_HEADS * DIM, grad_values, held, DIM)
    _store_unturned(key_at, grad_keys * (SCALE * NATS), key, held, rotation, DIM, PAIRS, BLOCK_PAIRS)


def query_rows(group: int, dim: int, dtype: torch.dtype, wide: bool) -> int:
    """Return how many rows a program of the queries' kernel takes."""
    return max(tile_heads(dim, dtype, wide) // group, 1)


def attention_backward(
    grad: Tensor,
    qkv: Tensor,
    cache: Tensor,
    out: Tensor,
    log_sum_exp: Tensor,
    rotation: Tensor,
    plan: BackwardPlan,
    window: int,
    scale: float,
    cap: float | None,
    wide: bool,
) -> Tensor:
    """Return the gradient of `qkv` before RoPE. `out` and `log_sum_exp` are what `attention` gave."""
    rows, (_, kv_heads, capacity, dim), pairs = len(qkv), cache.shape, rotation.shape[1] // 2
    (positions, spans, offsets), layer = plan.queries, layer_constants(qkv, cache, scale, cap)
    grad_qkv, means = torch.empty_like(qkv), torch.empty_like(log_sum_exp)
    angles = rotation if pairs else None
    shared = grad, qkv, cache, log_sum_exp, means, angles, positions, grad_qkv, rows, capacity, window
    layer |= {"PAIRS": pairs, "BLOCK_PAIRS": triton.next_power_of_2(pairs)}
    # A program holds the gradients of one tile, and passes over tiles of the other kind.
    held, passing = tile_heads(dim, qkv.dtype, wide), max(tile_heads(dim, qkv.dtype, True) // 2, 16)
    height = query_rows(layer["GROUP"], dim, qkv.dtype, wide)

    query_gradient_kernel[(triton.cdiv(rows, height), kv_heads)](
        out,
        spans,
        offsets,
        *shared,
        **layer,
        BLOCK_KEYS=passing,
        BLOCK_ROWS=height,
        LANES=padded(height * layer["GROUP"]),
    )
    key_gradient_kernel[(triton.cdiv(rows, held), kv_heads)](
        plan.readers, *shared, **layer, BLOCK_KEYS=held, LANES=passing
    )
    return grad_qkv
