import pytest
import torch
from devices import error, sized
from torch.nn.functional import gelu, silu

GATES = {"silu": silu, "gelu": lambda x: gelu(x, approximate="tanh")}

pytestmark = pytest.mark.filterwarnings("ignore:overflow encountered in exp")


@pytest.mark.parametrize(
    ("rows", "neurons", "masks"), [(1, 7, 1), (5, 106, 0), (131, 259, 128), (32, 256, 3)]
)
@pytest.mark.parametrize("activation", GATES)
def test_matches_autograd(target, rows, neurons, masks, activation):
    grad, gate_up = target.random(rows, neurons), 3 * target.random(rows, 2 * neurons)
    ops, gains = target.ops(sized(neurons=neurons)), target.gains(masks, rows, neurons)
    exact = gate_up.double().requires_grad_()
    row_gains = (gains.table[gains.rows] if masks else torch.ones_like(grad)).double().requires_grad_()
    (row_gains * GATES[activation](exact[:, :neurons]) * exact[:, neurons:]).backward(grad.double())

    grad_gate_up, grad_gains = ops.swiglu_backward(grad, gate_up, gains, activation)
    assert error(grad_gate_up, exact.grad) < target.tolerance
    assert error(grad_gains, row_gains.grad.sum(0)) < 1e-5
    if masks:
        assert (
            error(ops.swiglu_backward(grad, gate_up, None, activation)[0], exact.grad) > 10 * target.tolerance
        )
