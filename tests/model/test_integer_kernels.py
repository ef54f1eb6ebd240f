"""Each integer kernel against plain PyTorch, for every instruction set that this CPU has."""

import pytest
import torch
from devices import sized

from icl_engine import _native
from icl_engine.model.backends.cpu import NativeOps
from icl_engine.model.backends.cpu_int8 import Int8Ops
from icl_engine.model.backends.ops import Gains, Moments
from icl_engine.model.backends.reference import ReferenceOps
from icl_engine.model.backends.reference_int8 import Int8ReferenceOps, _rotation

CPU = torch.device("cpu")
# Rows, inputs, outputs: around a tile, a panel, a group of rows, and each length of a block.
PRODUCTS = [
    (1, 1, 1),
    (1, 577, 49),
    (7, 33, 65),
    (25, 128, 127),
    (95, 449, 1601),
    (131, 1100, 101),
    (617, 17, 96),
]
# A value near a tie may round the other way, which is a hundredth of what all the rounding does.
SAME_ROUNDING, ONE_ROUNDING, IN_16_BITS = 1e-3, 0.02, 2e-4


@pytest.fixture(params=_native.supported_integer_kernels(), ids=lambda table: table.name)
def table(request):
    torch.manual_seed(0)
    return request.param


@pytest.fixture
def int8(table):
    ops = Int8Ops(sized(), CPU, torch.float32)
    ops.integers = table
    return ops


@pytest.fixture
def plain(table):
    ops = Int8ReferenceOps(sized(), CPU, torch.float32)
    ops.limits_pairs = table.limits_pairs
    return ops


@pytest.fixture
def floats(table):
    """Float32 operations that take the table's 16-bit kernels, even where those are not the faster."""
    ops = NativeOps(sized(), CPU, torch.float32)
    ops.kernels = next(each for each in _native.supported_kernels() if each.panel == table.float_panel)
    ops.linear_backward16 = lambda *given: ops._backward(table.linear_backward16, *given)
    ops.update_variance16 = lambda *given: ops._update_variance(table.update_variance16, *given)
    return ops


def error(found, expected):
    assert found.shape == expected.shape and found.dtype == torch.float32
    return float((found.double() - expected.double()).norm() / expected.double().norm())


@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("rows", "inputs", "outputs"), PRODUCTS)
def test_products_and_embedding(int8, plain, stored, rows, inputs, outputs):
    weight, x = torch.randn(outputs, inputs).to(stored), torch.randn(rows, inputs)
    packed, rounded, bias = int8.pack(weight), plain.pack(weight), torch.randn(outputs)
    assert error(int8.linear(x, packed), x @ weight.float().T) < ONE_ROUNDING
    if inputs > 64:  # with fewer, what rounding leaves in the padding shows
        assert error(int8.linear(x, packed, bias), plain.linear(x, rounded, bias)) < 4 * SAME_ROUNDING
    grad, tokens = torch.randn(rows, outputs), torch.randperm(outputs).int()
    assert error(int8.linear_backward(grad, packed), plain.linear_backward(grad, rounded)) < SAME_ROUNDING
    assert error(int8.embed(tokens, packed), plain.embed(tokens, rounded)) < SAME_ROUNDING


@pytest.mark.parametrize("inputs", [64, 192, 576])
def test_the_rounding_is_the_references(int8, plain, inputs):
    weight, x = torch.randn(70, inputs), torch.randn(50, inputs)
    assert error(int8.linear(x, int8.pack(weight)), plain.linear(x, plain.pack(weight))) < SAME_ROUNDING / 2


@pytest.mark.parametrize("activation", ["silu", "gelu"])
@pytest.mark.parametrize(("rows", "neurons"), [(1, 64), (29, 53), (311, 192)])
def test_each_row_gets_its_own_gains(int8, plain, activation, rows, neurons):
    weight, x = torch.randn(2 * neurons, 320) / 18, torch.randn(rows, 320)
    gains = Gains(torch.rand(150, neurons) + 1.5, torch.randint(150, (rows,), dtype=torch.int32))
    expected, packed = plain.gated(x, plain.pack(weight), gains, activation), int8.pack(weight)
    assert error(int8.gated(x, packed, gains, activation), expected) < SAME_ROUNDING
    assert error(int8.gated(x, packed, None, activation), expected) > 0.3


def test_a_row_gets_the_same_bits_among_any_rows_and_threads(int8):
    packed, x, threads = int8.pack(torch.randn(1100, 330)), torch.randn(400, 330), torch.get_num_threads()
    among_many = int8.linear(x, packed)
    for rows in (*range(1, 9), 31):
        assert int8.linear(x[-rows:], packed).equal(among_many[-rows:])
    try:
        for count in (1, 5):
            torch.set_num_threads(count)
            assert int8.linear(x, packed).equal(among_many)
    finally:
        torch.set_num_threads(threads)


@pytest.mark.parametrize("inputs", [64, 128, 256])
def test_no_sum_saturates_when_every_integer_is_at_its_limit(int8, inputs):
    signs = torch.cat([torch.ones(1, inputs), -torch.ones(1, inputs), torch.randn(20, inputs).sign()])
    rows = (signs.double() @ _rotation(inputs).T).float()  # the rotation takes these to the signs
    found = int8.linear(rows, int8.pack(rows))
    assert (found - signs @ signs.T).abs().max() <= 0.01 * inputs


def test_no_16_bit_sum_overflows(floats):
    for weight in (
        torch.ones(256, 70),
        torch.eye(256, 70),
        torch.eye(256, 70) + torch.eye(256, 70).roll(64, 0),
    ):
        grad = torch.cat([weight.T, -weight.T])
        assert error(floats.linear_backward16(grad, floats.pack(weight)), grad @ weight) < IN_16_BITS


def test_blocks_of_zeros(int8, floats):
    weight, x = torch.randn(256, 576), torch.randn(9, 576)
    weight[3] = weight[5, 256:512] = x[0] = x[1, :256] = 0
    found = int8.linear(x, int8.pack(weight))
    assert not found[0].any() and not found[:, 3].any() and error(found, x @ weight.T) < ONE_ROUNDING
    assert not int8.linear(x, int8.pack(torch.zeros(4, 576))).any()
    back = floats.linear_backward16(x[:, :256].contiguous(), floats.pack(weight))
    assert not back[:2].any() and error(back, x[:, :256] @ weight) < IN_16_BITS


@pytest.mark.parametrize("scale", [1e-28, 1e-18, 1e18, 1e30])
def test_tiny_and_huge_rows_keep_their_precision(int8, floats, scale):
    weight, x = torch.randn(130, 130), torch.randn(5, 130) * scale
    assert error(int8.linear(x, int8.pack(weight)), x @ weight.T) < ONE_ROUNDING
    assert (
        error(floats.linear_backward16(x, floats.pack(weight)), x @ weight) < 2 * IN_16_BITS
    )  # scaled by its peak


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
def test_what_is_not_finite_stays_so_in_its_row_alone(int8, floats, bad):
    weight, x = torch.randn(300, 300), torch.randn(8, 300)
    x[2, 270] = x[5, 0] = bad
    for found in (int8.linear(x, int8.pack(weight)), floats.linear_backward16(x, floats.pack(weight))):
        assert found.isfinite().sum(1).tolist() == [300, 300, 0, 300, 300, 0, 300, 300]
    weight[7, 9] = bad
    assert not int8.linear(x, int8.pack(weight))[:, 7].isfinite().any()


@pytest.mark.parametrize("factor", [1000, 1 / 1000])
def test_an_outlier_that_its_column_undoes_wipes_out_no_block(int8, plain, factor):
    weight, x, grad = torch.randn(128, 512), torch.randn(40, 512), torch.randn(40, 128)
    x[:, [3, 300]] *= factor
    weight[:, [3, 300]] /= factor
    packed, expected = int8.pack(weight), x @ weight.T
    assert error(int8.linear(x, packed), expected) < ONE_ROUNDING
    assert error(int8.linear(x, packed), plain.linear(x, plain.pack(weight))) < SAME_ROUNDING
    assert error(int8.gated(x, packed, None, "silu"), plain.swiglu(expected, None, "silu")) < 2 * ONE_ROUNDING
    for column in (3, 4):
        assert error(int8.linear_backward(grad, packed)[:, column], grad @ weight[:, column]) < 0.1
        assert error(int8.embed(torch.arange(128).int(), packed)[:, column], weight[:, column]) < 0.1


def test_an_outlier_or_an_offset_costs_the_other_inputs_little(int8):
    weight, x = torch.randn(128, 256), torch.randn(40, 256)
    x[:20, 3], x[20:] = 100, x[20:] + 30
    packed = int8.pack(weight)
    assert all(error(int8.linear(rows, packed), rows @ weight.T) < ONE_ROUNDING for rows in x.split(20))


def test_a_weight_takes_about_a_byte(int8):
    assert int8.pack(torch.randn(1024, 2048)).panels.nbytes < 1.02 * 1024 * 2048


def test_no_rows_and_tokens_outside_the_weight(int8):
    packed = int8.pack(torch.randn(128, 70))
    assert int8.linear(torch.empty(0, 70), packed).shape == (0, 128)
    assert int8.linear_backward(torch.empty(0, 128), packed).shape == (0, 70)
    for token in (-1, 128):
        with pytest.raises(IndexError):
            int8.embed(torch.tensor([0, token], dtype=torch.int32), packed)


@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("rows", "inputs", "outputs"), PRODUCTS)
def test_the_backward_product_in_16_bits(floats, stored, rows, inputs, outputs):
    weight, grad = torch.randn(outputs, inputs).to(stored), torch.randn(rows, outputs)
    assert error(floats.linear_backward16(grad, floats.pack(weight)), grad @ weight.float()) < IN_16_BITS


@pytest.mark.parametrize(("neurons", "hidden"), [(1, 1), (53, 75), (200, 129)])
def test_the_variance_in_16_bits(floats, neurons, hidden):
    found, expected = (Moments(0, torch.zeros(neurons, hidden), torch.zeros(neurons)) for _ in range(2))
    for rows in (1, 7, 128, 129, 300):
        grad, x = torch.randn(rows, 2 * neurons)[:, neurons:], torch.randn(rows, hidden)
        floats.update_variance16(found, grad, x)
        ReferenceOps(sized(), CPU, torch.float32).update_variance(expected, grad, x)
    assert found.count == 5
    assert (
        error(found.mean, expected.mean) < 5 * IN_16_BITS
        and error(found.squares, expected.squares) < 5 * IN_16_BITS
    )
