"""The gradient through an RMSNorm, added to the residual's in the same pass."""

import triton
import triton.language as tl
from torch import Tensor

from icl_engine.kernels.add_norm import row_warps
from icl_engine.kernels.options import OPTIONS


@triton.jit
def norm_backward_kernel(
    grad: tl.tensor,
    inputs: tl.tensor,
    weight: tl.tensor,
    grad_residual: tl.tensor,
    EPS: tl.constexpr,
    HIDDEN: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    column = tl.arange(0, BLOCK)
    inside = column < HIDDEN
    at = tl.program_id(0).to(tl.int64) * HIDDEN + column
    earlier = tl.load(grad_residual + at, mask=inside, other=0.0).to(tl.float32)
    x = tl.load(inputs + at, mask=inside, other=0.0).to(tl.float32)
    scaled = tl.load(grad + at, mask=inside, other=0.0) * tl.load(weight + column, mask=inside, other=0.0)
    scale = tl.rsqrt(tl.sum(x * x, 0) / HIDDEN + EPS)
    unit = x * scale
    through = (scaled - unit * (tl.sum(scaled * unit, 0) / HIDDEN)) * scale
    tl.store(grad_residual + at, earlier + through, mask=inside)


def norm_backward(grad: Tensor, x: Tensor, weight: Tensor, grad_residual: Tensor, eps: float) -> None:
    """Add the gradient through RMSNorm(x) to `grad_residual`. `weight` is float32."""
    rows, hidden = x.shape
    block = triton.next_power_of_2(hidden)
    norm_backward_kernel[(rows,)](
        grad, x, weight, grad_residual, eps, hidden, block, num_warps=row_warps(block), **OPTIONS
    )
