"""The gate and up products, the activation and the gains in one kernel, for bfloat16 and float16."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from icl_engine.kernels.options import OPTIONS
from icl_engine.kernels.swiglu import apply_gains, gate_sigmoid


class Tiling(NamedTuple):
    rows: int
    neurons: int
    depth: int
    warps: int
    stages: int


# A tiling's key is the most rows that it serves. Few rows need narrow tiles to keep every multiprocessor reading.
TILINGS = {16: Tiling(16, 32, 128, 4, 4), 128: Tiling(64, 64, 64, 4, 4), 2**31: Tiling(128, 128, 64, 8, 3)}
NARROWER = Tiling(128, 64, 64, 8, 3)  # replaces the last tiling on a card where that would spill registers
BAND = 8  # this many blocks of rows run side by side, so that they find the weights in L2


@triton.jit(do_not_specialize=["rows"])
def fused_swiglu_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    table: tl.tensor,
    gain_rows: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    GELU: tl.constexpr,
    HIDDEN: tl.constexpr,
    NEURONS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_NEURONS: tl.constexpr,
    DEPTH: tl.constexpr,
    BAND: tl.constexpr,
) -> None:
    band_tiles = BAND * ((NEURONS + BLOCK_NEURONS - 1) // BLOCK_NEURONS)
    first_block, tile = tl.program_id(0) // band_tiles * BAND, tl.program_id(0) % band_tiles
    height = tl.minimum(tl.cdiv(rows, BLOCK_ROWS) - first_block, BAND)
    row = (first_block + tile % height).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    neuron = (tile // height) * BLOCK_NEURONS + tl.arange(0, BLOCK_NEURONS)[None, :]

    # Past an edge, a tile reads the last row or neuron again and stores nothing, so those need no mask.
    depth = tl.arange(0, DEPTH)
    inputs = x + tl.minimum(row, rows - 1)[:, None] * HIDDEN + depth[None, :]
    gate_line = tl.minimum(neuron, NEURONS - 1).to(tl.int64)
    gates = weight + gate_line * HIDDEN + depth[:, None]
    ups = weight + (gate_line + NEURONS) * HIDDEN + depth[:, None]
    gate = tl.zeros((BLOCK_ROWS, BLOCK_NEURONS), tl.float32)
    up = tl.zeros((BLOCK_ROWS, BLOCK_NEURONS), tl.float32)
    for start in range(0, HIDDEN, DEPTH):
        left = depth < HIDDEN - start
        values = tl.load(inputs + start, mask=left[None, :], other=0.0)
        gate = tl.dot(values, tl.load(gates + start, mask=left[:, None], other=0.0), gate)
        up = tl.dot(values, tl.load(ups + start, mask=left[:, None], other=0.0), up)

    active = apply_gains(gate * gate_sigmoid(gate, GELU) * up, table, gain_rows, row, neuron, rows, NEURONS)
    tl.store(out + row[:, None] * NEURONS + neuron, active, mask=(row[:, None] < rows) & (neuron < NEURONS))


def fused_swiglu(
    x: Tensor, weight: Tensor, table: Tensor | None, gain_rows: Tensor | None, gelu: bool, wide: bool = True
) -> Tensor:
    """Return gains * activation(gate) * up. `weight` is [2 * neurons, hidden]: the gates, then the ups."""
    (rows, hidden), neurons = x.shape, len(weight) // 2
    tiling = next(each for most, each in TILINGS.items() if rows <= most)
    if not wide and tiling.neurons > NARROWER.neurons:
        tiling = NARROWER
    *block, warps, stages = tiling
    out = torch.empty(rows, neurons, dtype=x.dtype, device=x.device)
    grid = (triton.cdiv(rows, tiling.rows) * triton.cdiv(neurons, tiling.neurons),)
    fused_swiglu_kernel[grid](
        x,
        weight,
        table,
        gain_rows,
        out,
        rows,
        gelu,
        hidden,
        neurons,
        *block,
        BAND,
        num_warps=warps,
        num_stages=stages,
        **OPTIONS,
    )
    return out
