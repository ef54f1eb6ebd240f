import os
import re
import shutil
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import pybind11
import pytest
import torch
from devices import Target, error, sized

from icl_engine.model.backends.ops import Moments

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
        (SimpleNamespace(cuda_absence="nvcc 11.7 could not compile it"), "nvcc 11.7"),
        (SimpleNamespace(cuda_probe=no_driver), "too old"),
    ],
)
def test_an_absent_kernel_has_a_cause_and_scoring_uses_the_reference(monkeypatch, native, cause):
    target = Target(torch.device("cpu"), torch.float32)
    ops, samples = target.ops(sized()), [(target.random(3, 106), target.random(3, 72)) for _ in range(3)]
    ops.on_gpu = True
    monkeypatch.setitem(sys.modules, "icl_engine._native", native)
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    assert cause in ops.absence("update_variance")
    moments = accumulate(ops, samples)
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


@pytest.mark.skipif(not (shutil.which("nvcc") and shutil.which("cmake")), reason="needs nvcc and CMake")
@pytest.mark.parametrize(
    ("refused", "said"),
    [("nothing", None), ("compute_90", "could not compile it"), (".cu", "found no nvcc that works")],
)
def test_an_nvcc_that_cannot_compile_the_kernel_fails_no_install(tmp_path, refused, said):
    """nvcc 11.7 knows no sm_90, and refuses every source if the C++ compiler is newer than GCC 11."""
    nvcc = tmp_path / "nvcc"
    nvcc.write_text(f'#!/bin/sh\ncase "$*" in *{refused}*) exit 1;; esac\nexec {shutil.which("nvcc")} "$@"\n')
    nvcc.chmod(0o755)
    command = ["cmake", "-GNinja", "-S", SOURCE.parents[2], "-B", tmp_path / "build"]
    command += [f"-DPython_EXECUTABLE={sys.executable}", f"-Dpybind11_DIR={pybind11.get_cmake_dir()}"]
    env = os.environ | {"CUDACXX": str(nvcc), "ICL_ENGINE_CUDA": "1"}
    warnings = subprocess.run(command, env=env, capture_output=True, text=True, check=True).stderr
    steps = (tmp_path / "build/build.ninja").read_text()
    assert ("variance.cu.o" in steps, "is left out" in warnings) == (not said, bool(said))
    assert not said or re.search(f"ICL_CUDA_ABSENCE=.*{said}", steps)
