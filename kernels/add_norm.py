"""The residual sum and its RMSNorm in one pass."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from icl_engine.kernels.options import OPTIONS


@triton.jit
def add_norm_kernel(
    residual: tl.tensor,
    update: tl.tensor,
    weight: tl.tensor,
    summed: tl.tensor,
    out: tl.tensor,
    EPS: tl.constexpr,
    HIDDEN: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    column = tl.arange(0, BLOCK)
    inside = column < HIDDEN
    at = tl.program_id(0).to(tl.int64) * HIDDEN + column
    x = tl.load(residual + at, mask=inside, other=0.0).to(tl.float32)
    if update is not None:
        x += tl.load(update + at, mask=inside, other=0.0).to(tl.float32)
        # The norm is of the sum as it is stored, which is what the backward pass reads.
        x = x.to(residual.dtype.element_ty).to(tl.float32)
    unit = x * tl.rsqrt(tl.sum(x * x, 0) / HIDDEN + EPS)
    tl.store(out + at, unit * tl.load(weight + column, mask=inside, other=0.0).to(tl.float32), mask=inside)
    if update is not None:
        tl.store(summed + at, x, mask=inside)


def row_warps(block: int) -> int:
    """Return the number of warps for a program that holds one row in a block of this size."""
    return min(max(block // 512, 1), 16)


def add_norm(residual: Tensor, update: Tensor | None, weight: Tensor, summed: Tensor, eps: float) -> Tensor:
    """Return the RMSNorm of `residual + update`. That sum is written to `summed`, which may be `residual`."""
    rows, hidden = residual.shape
    out, block = torch.empty_like(residual), triton.next_power_of_2(hidden)
    add_norm_kernel[(rows,)](
        residual, update, weight, summed, out, eps, hidden, block, num_warps=row_warps(block), **OPTIONS
    )
    return out
