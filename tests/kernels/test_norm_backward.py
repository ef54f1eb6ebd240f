import pytest
from devices import error, sized


@pytest.mark.parametrize(("rows", "hidden"), [(1, 7), (5, 72), (2, 5121)])
@pytest.mark.parametrize("scale", [1e-3, 300])  # where epsilon matters, and where float16 squares overflow
def test_adds_what_the_reference_adds(target, rows, hidden, scale):
    config, weight = sized(hidden), target.random(hidden).float()
    x = scale * target.random(rows, hidden)
    # With a part along x, which the norm takes out.
    grad = (target.random(rows, hidden) + x / scale * weight.sign()).to(target.dtype)
    found = target.random(rows, hidden) / max(scale, 0.003)
    expected = found.float().clone()
    target.reference(config).norm_backward(grad, x, weight, expected)
    target.ops(config).norm_backward(grad, x, weight, found)
    assert error(found, expected) < target.tolerance
