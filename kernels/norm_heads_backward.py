"""The gradient through the norms of the queries and of the keys, in place."""

import triton
import triton.language as tl
from torch import Tensor

from icl_engine.kernels.norm_heads import norm_mean, part_of_row
from icl_engine.kernels.options import OPTIONS


@triton.jit
def norm_heads_backward_kernel(
    grad: tl.tensor,
    qkv: tl.tensor,
    weight: tl.tensor,
    EPS: tl.constexpr,
    PER_HEAD: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> None:
    column, at, inside, heads = part_of_row(HEADS, KV_HEADS, DIM, BLOCK_HEADS, BLOCK_DIM)
    scaled = tl.load(grad + at, mask=inside, other=0.0) * tl.load(weight + column, mask=inside, other=0.0)
    x = tl.load(qkv + at, mask=inside, other=0.0).to(tl.float32)
    scale = tl.rsqrt(norm_mean(x * x, heads, PER_HEAD, DIM) + EPS)
    unit = x * scale
    through = (scaled - unit * norm_mean(scaled * unit, heads, PER_HEAD, DIM)) * scale
    tl.debug_barrier()  # in place, and two warps may hold the same element
    tl.store(grad + at, through, mask=inside)


def norm_heads_backward(
    grad: Tensor, qkv: Tensor, weight: Tensor, per_head: bool, kv_heads: int, eps: float
) -> None:
    """Turn `grad` into the gradient of `qkv`, in place. The values have no norm, so no program takes them."""
    heads, dim = len(weight) - kv_heads, weight.shape[1]
    blocks = map(triton.next_power_of_2, (heads, dim))
    norm_heads_backward_kernel[(len(qkv), 2)](
        grad, qkv, weight, eps, per_head, heads, kv_heads, dim, *blocks, num_warps=8, **OPTIONS
    )
