import pytest
import torch
from devices import error, only, sized

from icl_engine.kernels.fused_swiglu import fused_swiglu
from icl_engine.model.backends import cuda

# Each tiling with ragged edges and with whole tiles, and more blocks of rows than one band.
SHAPES = [(1, 7, 5, 1), (13, 200, 70, 0), (16, 640, 64, 3), (77, 72, 106, 50), (128, 512, 128, 0)]
SHAPES += [(256, 512, 256, 2), (1157, 70, 131, 128)]


@only("float16", "bfloat16")
@pytest.mark.parametrize(("rows", "hidden", "neurons", "masks"), SHAPES)
@pytest.mark.parametrize("activation", ["silu", "gelu"])
def test_matches_the_reference(target, rows, hidden, neurons, masks, activation):
    x, weight = target.random(rows, hidden), target.random(2 * neurons, hidden) / hidden**0.5
    gains = target.gains(masks, rows, neurons)
    expected = target.reference(sized(hidden, neurons)).gated(x.float(), weight.float(), gains, activation)
    found = unmasked = fused_swiglu(x, weight, None, None, activation == "gelu")
    if masks:
        found = fused_swiglu(x, weight, gains.table, gains.rows, activation == "gelu")
        assert error(unmasked, expected) > 10 * target.tolerance
    assert error(found, expected) < target.tolerance


@only("float16", "bfloat16")
def test_the_narrower_tiling(target):
    x, weight, gains = target.random(131, 70), target.random(262, 70) / 8, target.gains(3, 131, 131)
    expected = target.reference(sized(70, 131)).gated(x.float(), weight.float(), gains, "silu")
    assert error(fused_swiglu(x, weight, *gains, False, wide=False), expected) < target.tolerance


@only("float16")
@pytest.mark.parametrize("fused_wins", [True, False])
def test_each_bucket_is_timed_once_and_keeps_the_faster_form(target, monkeypatch, fused_wins):
    ops, timed = target.ops(sized()), []
    x, weight, gains = target.random(7, 72), target.random(212, 72) / 8, target.gains(3, 7, 106)
    fused, separate = (
        fused_swiglu(x, weight, gains.table, gains.rows, True),
        ops.swiglu(x @ weight.T, gains, "gelu"),
    )
    assert not fused.equal(separate)

    def milliseconds(run):
        timed.append(run)
        return 1.0 if (run.func == ops.fused_swiglu) == fused_wins else 2.0

    monkeypatch.setattr(cuda, "_milliseconds", milliseconds)
    monkeypatch.setattr(ops, "_can_time", lambda: True)
    for _ in range(2):
        assert ops.gated(x, weight, gains, "gelu").equal(fused if fused_wins else separate)
    ops.gated(x[:5], weight, target.gains(3, 5, 106), "gelu")
    assert len(timed) == 2
    ops.gated(x[:4], weight, target.gains(3, 4, 106), "gelu")
    assert len(timed) == 4


@only("float16")
def test_nothing_is_timed_during_a_capture(target, monkeypatch):
    ops = target.ops(sized())
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    monkeypatch.setattr(ops, "on_gpu", True)
    assert not ops._can_time()
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    assert ops._can_time()
