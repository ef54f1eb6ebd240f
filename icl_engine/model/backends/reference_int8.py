"""What int8 computes, in plain PyTorch: float32 products of operands that were rotated and rounded."""

from functools import cache

import torch
from torch import Tensor
from torch.nn import functional

from icl_engine.model.backends.reference import ReferenceOps

LONG_BLOCK, SHORT_BLOCK, MOST = 256, 64, 127


class Int8ReferenceOps(ReferenceOps):
    limits_pairs = False  # as the kernels for a CPU with AVX2 and no VNNI do

    def pack(self, weight: Tensor) -> Tensor:
        return rounded(weight)

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return super().linear(rounded(x, self.limits_pairs), weight, bias)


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
