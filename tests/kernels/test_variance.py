import re
import shutil
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from devices import Target, error, sized

from icl_engine.model.ops import Moments

SOURCE = Path(__file__).parents[2] / "csrc/cuda/variance.cu"


def accumulate(ops, samples):
    (_, neurons), (_, hidden) = (each.shape for each in samples[0])
    moments = Moments(
        0, torch.zeros(neurons, hidden, device=ops.device), torch.zeros(neurons, device=ops.device)
    )
    for grad, x in samples:
        ops.update_variance(moments, grad, x)
    return moments


@pytest.mark.parametrize(("neurons", "hidden"), [(1, 1), (37, 1031), (130, 4096), (5, 72)])
def test_updates_and_merges_match_two_passes_in_float64(target, neurons, hidden):
    ops = target.ops(sized(hidden, neurons))
    assert (ops.variance_kernel is not None) == ops.on_gpu
    samples = [
        (target.random(n, 2 * neurons)[:, neurons:], target.random(n, hidden)) for n in (1, 9, 4, 33, 2)
    ]
    exact = torch.stack([grad.double().T @ x.double() for grad, x in samples])
    whole, merged = accumulate(ops, samples), accumulate(ops, samples[:2])
    ops.merge_variance(merged, accumulate(ops, samples[2:]))
    for moments in (whole, merged):
        assert moments.count == 5
        assert error(moments.mean, exact.mean(0)) < 1e-4  # a sample rounded to half precision would fail
        assert error(moments.squares, 5 * exact.var(0, correction=0).sum(1)) < 1e-4
    assert accumulate(ops, samples).squares.equal(whole.squares)


@pytest.mark.gpu
def test_the_kernel_runs_on_the_current_stream():
    target = Target(torch.device("cuda:0"), torch.bfloat16)
    ops, sample = target.ops(sized()), target.random(106, 72).float()
    moments = accumulate(ops, [(target.random(3, 106), target.random(3, 72))])
    before, graph = moments.mean.clone(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # records the work of its own stream alone
        ops.merge_means(moments, sample, 1)
    assert moments.mean.equal(before)
    graph.replay()
    assert error(moments.mean, (before + sample) / 2) < 1e-6


def no_driver(_):
    raise RuntimeError("driver too old")


@pytest.mark.parametrize(
    ("native", "cause"),
    [
        (None, "not built"),
        (SimpleNamespace(), "not built"),
        (SimpleNamespace(cuda_probe=no_driver), "too old"),
    ],
)
def test_without_the_kernel_scoring_says_so_and_uses_the_reference(monkeypatch, native, cause):
    target = Target(torch.device("cpu"), torch.float32)
    ops, samples = target.ops(sized()), [(target.random(3, 106), target.random(3, 72)) for _ in range(3)]
    ops.on_gpu = True
    monkeypatch.setitem(sys.modules, "icl_engine._native", native)
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    with pytest.warns(UserWarning, match=f"{cause}.*reference") as caught:
        moments = accumulate(ops, samples)
    assert len(caught) == 1
    assert moments.squares.equal(accumulate(target.reference(sized()), samples).squares)


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
def test_the_source_compiles_to_wide_loads_with_no_atomics_or_spills(tmp_path, architecture):
    command = ["nvcc", "-std=c++17", "-O3", f"-arch={architecture}", "-cubin", "-keep", "-Xptxas=-v", SOURCE]
    report = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert set(re.findall(r"(\d+) bytes (?:stack|spill)", report.stdout + report.stderr)) == {"0"}
    ptx = (tmp_path / "variance.ptx").read_text()
    assert re.search(r"ld\.global\S*\.v4\.", ptx) and re.search(r"st\.global\S*\.v4\.", ptx)
    assert not re.search(r"\b(atom|red)\.", ptx)
