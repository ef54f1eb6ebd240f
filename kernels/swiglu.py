"""SwiGLU or GeGLU with a gain for each neuron: the elementwise form, which follows a cuBLAS product."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from icl_engine.kernels.options import OPTIONS

BLOCK_ROWS, BLOCK_NEURONS = 4, 512
LINEAR, CUBIC = tl.constexpr(1.5957691216), tl.constexpr(1.5957691216 * 0.044715)


@triton.jit
def gate_sigmoid(gate: tl.tensor, GELU: tl.constexpr) -> tl.tensor:
    """Return the sigmoid(z) in activation(x) = x * sigmoid(z). For SiLU z is x, and for tanh GELU a cubic."""
    if GELU:
        gate *= LINEAR + CUBIC * gate * gate
    return tl.sigmoid(gate)


@triton.jit
def apply_gains(
    values: tl.tensor,
    table: tl.tensor,
    gain_rows: tl.tensor,
    row: tl.tensor,
    neuron: tl.tensor,
    rows: tl.tensor,
    NEURONS: tl.constexpr,
) -> tl.tensor:
    """Return `values` [row, neuron] times each row's own line of the table, if there is a table."""
    if table is not None:
        line = tl.load(gain_rows + row, mask=row < rows, other=0).to(tl.int64)
        values *= tl.load(table + line[:, None] * NEURONS + neuron, mask=neuron < NEURONS, other=0.0)
    return values


@triton.jit(do_not_specialize=["rows"])
def swiglu_kernel(
    gate_up: tl.tensor,
    table: tl.tensor,
    gain_rows: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    GELU: tl.constexpr,
    NEURONS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_NEURONS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    neuron = tl.program_id(1) * BLOCK_NEURONS + tl.arange(0, BLOCK_NEURONS)[None, :]
    inside = (row[:, None] < rows) & (neuron < NEURONS)
    gates = gate_up + row[:, None] * (2 * NEURONS) + neuron
    gate = tl.load(gates, mask=inside, other=0.0).to(tl.float32)
    up = tl.load(gates + NEURONS, mask=inside, other=0.0).to(tl.float32)
    active = apply_gains(gate * gate_sigmoid(gate, GELU) * up, table, gain_rows, row, neuron, rows, NEURONS)
    tl.store(out + row[:, None] * NEURONS + neuron, active, mask=inside)


def swiglu(gate_up: Tensor, table: Tensor | None, gain_rows: Tensor | None, gelu: bool) -> Tensor:
    rows, neurons = gate_up.shape[0], gate_up.shape[1] // 2
    out = torch.empty(rows, neurons, dtype=gate_up.dtype, device=gate_up.device)
    grid = (triton.cdiv(rows, BLOCK_ROWS), triton.cdiv(neurons, BLOCK_NEURONS))
    swiglu_kernel[grid](
        gate_up, table, gain_rows, out, rows, gelu, neurons, BLOCK_ROWS, BLOCK_NEURONS, **OPTIONS
    )
    return out
