"""An RMSNorm of the queries and of the keys: of each head, or of all heads together."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from icl_engine.kernels.options import OPTIONS


@triton.jit
def part_of_row(
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> tl.tuple:
    """A program takes one part of a row: 0 is its queries, 1 its keys and 2 its values.

    Gives the part's columns [heads, dim], their offsets in `qkv`, which of them exist, and how many heads.
    """
    part = tl.program_id(1)
    first, heads = tl.where(part == 0, 0, HEADS + (part - 1) * KV_HEADS), tl.where(part == 0, HEADS, KV_HEADS)
    head, dim = tl.arange(0, BLOCK_HEADS)[:, None], tl.arange(0, BLOCK_DIM)[None, :]
    column = (first + head) * DIM + dim
    at = tl.program_id(0).to(tl.int64) * ((HEADS + 2 * KV_HEADS) * DIM) + column
    return column, at, (head < heads) & (dim < DIM), heads


@triton.jit
def norm_mean(values: tl.tensor, heads: tl.tensor, PER_HEAD: tl.constexpr, DIM: tl.constexpr) -> tl.tensor:
    """Return the mean of `values` over what one norm covers: a head, or all heads."""
    mean = tl.sum(values, 1)[:, None] / DIM
    if not PER_HEAD:
        mean = tl.sum(mean, 0)[:, None] / heads
    return mean


@triton.jit
def norm_heads_kernel(
    qkv: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    EPS: tl.constexpr,
    PER_HEAD: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> None:
    column, at, inside, heads = part_of_row(HEADS, KV_HEADS, DIM, BLOCK_HEADS, BLOCK_DIM)
    x = tl.load(qkv + at, mask=inside, other=0.0).to(tl.float32)
    if tl.program_id(1) < 2:  # the values are only copied
        scale = tl.rsqrt(norm_mean(x * x, heads, PER_HEAD, DIM) + EPS)
        x *= scale * tl.load(weight + column, mask=inside, other=0.0)
    tl.store(out + at, x, mask=inside)


def norm_heads(qkv: Tensor, weight: Tensor, per_head: bool, kv_heads: int, eps: float) -> Tensor:
    """Return `qkv` with its queries and keys normalised. `weight` is float32 [heads + kv heads, head dim]."""
    out, heads, dim = torch.empty_like(qkv), len(weight) - kv_heads, weight.shape[1]
    blocks = map(triton.next_power_of_2, (heads, dim))
    norm_heads_kernel[(len(qkv), 3)](
        qkv, weight, out, eps, per_head, heads, kv_heads, dim, *blocks, num_warps=8, **OPTIONS
    )
    return out
