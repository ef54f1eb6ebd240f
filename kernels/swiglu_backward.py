"""The gradients of SwiGLU's gate and up inputs, and of its gains."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from icl_engine.kernels.options import OPTIONS
from icl_engine.kernels.swiglu import CUBIC, LINEAR, apply_gains, gate_sigmoid

BLOCK_ROWS, BLOCK_NEURONS = 16, 128


@triton.jit(do_not_specialize=["rows"])
def swiglu_backward_kernel(
    grad: tl.tensor,
    gate_up: tl.tensor,
    table: tl.tensor,
    gain_rows: tl.tensor,
    grad_gate_up: tl.tensor,
    block_sums: tl.tensor,
    rows: tl.tensor,
    GELU: tl.constexpr,
    NEURONS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_NEURONS: tl.constexpr,
) -> None:
    block = tl.program_id(0).to(tl.int64)
    row = block * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    neuron = tl.program_id(1) * BLOCK_NEURONS + tl.arange(0, BLOCK_NEURONS)[None, :]
    inside = (row[:, None] < rows) & (neuron < NEURONS)
    gates = row[:, None] * (2 * NEURONS) + neuron
    gate = tl.load(gate_up + gates, mask=inside, other=0.0).to(tl.float32)
    up = tl.load(gate_up + gates + NEURONS, mask=inside, other=0.0).to(tl.float32)
    incoming = tl.load(grad + row[:, None] * NEURONS + neuron, mask=inside, other=0.0).to(tl.float32)

    share = gate_sigmoid(gate, GELU)
    opened = gate * share
    widening = opened * (1 - share)
    if GELU:
        widening *= LINEAR + 3 * CUBIC * gate * gate
    gained = apply_gains(incoming, table, gain_rows, row, neuron, rows, NEURONS)
    tl.store(grad_gate_up + gates, gained * up * (share + widening), mask=inside)
    tl.store(grad_gate_up + gates + NEURONS, gained * opened, mask=inside)
    grad_gains = tl.sum(incoming * opened * up, 0)[None, :]
    tl.store(block_sums + block * NEURONS + neuron, grad_gains, mask=neuron < NEURONS)


def swiglu_backward(
    grad: Tensor, gate_up: Tensor, table: Tensor | None, gain_rows: Tensor | None, gelu: bool
) -> tuple[Tensor, Tensor]:
    rows, neurons = grad.shape
    grid = (triton.cdiv(rows, BLOCK_ROWS), triton.cdiv(neurons, BLOCK_NEURONS))
    grad_gate_up = torch.empty_like(gate_up)
    # A sum for each block of rows, added afterwards: atomic adds would have no fixed order.
    block_sums = torch.empty(grid[0], neurons, dtype=torch.float32, device=grad.device)
    swiglu_backward_kernel[grid](
        grad,
        gate_up,
        table,
        gain_rows,
        grad_gate_up,
        block_sums,
        rows,
        gelu,
        neurons,
        BLOCK_ROWS,
        BLOCK_NEURONS,
        **OPTIONS,
    )
    return grad_gate_up, block_sums.sum(0)
