"""What int8 computes, in plain PyTorch: float32 products of operands that were balanced, rotated and rounded."""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from icl_engine.model.backends.reference import ReferenceOps

LONG_BLOCK, SHORT_BLOCK, MOST = 256, 64, 127
MOST_IMBALANCE = 8  # between a column of a weight and its median column
MOST_FACTOR = 4096.0
MEASURED_ROWS = 512  # so many rows of a weight are widened to float32 at a time


class Rounded(NamedTuple):
    values: Tensor
    factors: Tensor


class Int8ReferenceOps(ReferenceOps):
    limits_pairs = False  # whether inputs get the coarser scale of the kernels for x86 without VNNI

    def pack(self, weight: Tensor) -> Rounded:  # type: ignore[override]
        factors = column_factors(weight)
        factors = torch.ones_like(weight[0], dtype=torch.float32) if factors is None else factors
        return Rounded(torch.cat([rounded(rows / factors) for rows in weight.split(MEASURED_ROWS)]), factors)

    def embed(self, tokens: Tensor, weight: Rounded) -> Tensor:  # type: ignore[override]
        return weight.values[tokens] * weight.factors

    def linear(self, x: Tensor, weight: Rounded, bias: Tensor | None = None) -> Tensor:  # type: ignore[override]
        return functional.linear(rounded(x * weight.factors, self.limits_pairs), weight.values, bias)

    def linear_backward(self, grad: Tensor, weight: Rounded) -> Tensor:  # type: ignore[override]
        return grad @ weight.values * weight.factors


def column_factors(weight: Tensor) -> Tensor | None:
    """Return what to divide each column of a weight by, and multiply its input by, or None if all would be 1.

    A model may meet a huge activation with a tiny column. Rounding would then lose the column beside its neighbours,
    and the activation's neighbours beside it. A huge column is the same case with the two sides exchanged.
    """
    lengths = sum(rows.float().square().sum(0) for rows in weight.split(MEASURED_ROWS)) ** 0.5
    assert isinstance(lengths, Tensor)
    relative = (lengths / lengths.median()).nan_to_num(1, 1)
    factors = (relative / relative.clamp(1 / MOST_IMBALANCE, MOST_IMBALANCE)).clamp(
        1 / MOST_FACTOR, MOST_FACTOR
    )
    return None if (factors == 1).all() else factors


def rounded(rows: Tensor, limits_pairs: bool = False) -> Tensor:
    """Return the rows as int8 holds them: each block is rotated, rounded with a scale of its own, and rotated back."""
    width = rows.shape[1]
    padded = functional.pad(rows.double(), (0, -width % SHORT_BLOCK))
    whole, rest = divmod(padded.shape[1], LONG_BLOCK)
    blocks = []
    for block in padded.split([LONG_BLOCK] * whole + [size for size in (128, 64) if rest & size], 1):
        rotation = _rotation(block.shape[1])
        rotated = block @ rotation
        peak = rotated.abs().amax(1, keepdim=True)
        if limits_pairs:  # the first and second quarters are paired, and so are the third and fourth
            pairs = rotated.unflatten(1, (2, 2, -1)).sum(2).flatten(1)
            peak = peak.maximum(pairs.abs().amax(1, keepdim=True))
        step = peak.clamp(min=1e-34) / MOST
        blocks.append((rotated / step).round() * step @ rotation.T)
    return torch.cat(blocks, 1)[:, :width].float()


@cache
def _rotation(size: int) -> Tensor:
    """Return the orthogonal matrix that applies the Rudin-Shapiro signs, and then a Hadamard matrix."""
    odd = [[((i & j).bit_count() + (i & i >> 1).bit_count()) % 2 for j in range(size)] for i in range(size)]
    return (1 - 2 * torch.tensor(odd, dtype=torch.float64, device="cpu")) / size**0.5
