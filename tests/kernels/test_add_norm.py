import pytest
from devices import error, sized


@pytest.mark.parametrize(("rows", "hidden"), [(1, 7), (5, 72), (3, 4096), (2, 5121)])
@pytest.mark.parametrize("scale", [1e-3, 300])  # where epsilon matters, and where float16 squares overflow
@pytest.mark.parametrize("updated", [True, False])
def test_matches_the_reference(target, rows, hidden, scale, updated):
    config, weight = sized(hidden), target.random(hidden).float()
    residual = scale * target.random(rows, hidden)
    update = scale * target.random(rows, hidden) if updated else None
    expected_residual = residual.clone()
    expected = target.reference(config).add_norm(expected_residual, update, weight)
    assert error(target.ops(config).add_norm(residual, update, weight), expected) < target.tolerance
    assert residual.equal(expected_residual)


def test_the_sum_out_of_place_is_the_same_and_leaves_the_residual(target):
    ops, weight = target.ops(sized()), target.random(72).float()
    residual, update = target.random(5, 72), target.random(5, 72)
    summed, normed = ops.sum_and_norm(residual, update, weight)
    assert normed.equal(ops.add_norm(residual, update, weight))
    assert summed is not residual and summed.equal(residual)
