import pytest
import torch
from devices import error, sized

from icl_engine.model.backends.ops import Gains

pytestmark = pytest.mark.filterwarnings("ignore:overflow encountered in exp")


@pytest.mark.parametrize(
    ("rows", "neurons", "masks"), [(1, 7, 1), (5, 106, 0), (131, 531, 128), (8, 1024, 3)]
)
@pytest.mark.parametrize("activation", ["silu", "gelu"])
def test_matches_the_reference(target, rows, neurons, masks, activation):
    config = sized(neurons=neurons)
    gate_up, gains = 3 * target.random(rows, 2 * neurons), target.gains(masks, rows, neurons)
    ops, expected = target.ops(config), target.reference(config).swiglu(gate_up, gains, activation)
    assert error(ops.swiglu(gate_up, gains, activation), expected) < target.tolerance
    if masks:
        assert error(ops.swiglu(gate_up, None, activation), expected) > 10 * target.tolerance


@pytest.mark.parametrize("activation", ["silu", "gelu"])
def test_a_product_beyond_float16_survives_until_its_gain(target, activation):
    gate_up = torch.tensor([[400.0, -400.0, 400.0, 400.0]]).to(target.device, target.dtype)
    gains = target.gains(1, 1, 2)
    gains.table.fill_(1 / 625)
    assert target.ops(sized(neurons=2)).swiglu(gate_up, gains, activation)[0].tolist() == pytest.approx(
        [256, 0]
    )


def test_a_tensor_that_the_kernel_would_misread_is_refused(target):
    ops, gains = target.ops(sized(neurons=8)), target.gains(2, 3, 8)
    with pytest.raises(ValueError, match="contiguous"):
        ops.swiglu(target.random(3, 32)[:, :16], gains, "silu")
    with pytest.raises(ValueError, match="int32"):
        ops.swiglu(target.random(3, 16), Gains(gains.table, gains.rows.long()), "silu")
