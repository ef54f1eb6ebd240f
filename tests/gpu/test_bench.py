"""The GPU benchmark, rehearsed in the interpreter."""

import json
import os
import sys

import gpu
import gpu_kernels
import gpu_model
import pytest

from icl_engine.model.backends.cuda import CudaOps

pytestmark = pytest.mark.parametrize("target", [("cpu", "float16")], indirect=True)


@pytest.fixture
def rehearse(target, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy())
    monkeypatch.setattr(sys, "path", sys.path.copy())

    def run():
        status = gpu.main(["--rehearse", "--out", str(tmp_path / "gpu.json")])
        return status, json.loads((tmp_path / "gpu.json").read_text())["rows"]

    return run


def test_every_target_is_reported_and_none_is_claimed(rehearse):
    status, rows = rehearse()
    assert status == 0, rows
    targets = {row["target"]: row["met"] for row in rows[1:]}
    assert targets == dict.fromkeys([">= 1", "< 0.03", ">= 0.8", "< 24", ">= 0.65", ">= 10", ">= 5", ">= 2"])
    names = " ".join(row["name"] for row in rows)
    assert all(
        name in names for name in ("attention backward", "norm backward", "likelihoods", "patches", "tuned")
    )


def test_a_kernel_that_drops_the_mask_is_not_timed_and_the_rest_goes_on(rehearse, monkeypatch):
    monkeypatch.setattr(CudaOps, "_gains", lambda *_: (None, None))
    monkeypatch.setattr(gpu_model, "scoring", gpu_kernels.variance)  # it has no mask, and takes long
    status, rows = rehearse()
    assert status == 1
    assert [row["name"] for row in rows if "not timed" in row.get("error", "")] == [
        "ffn",
        "against_transformers",
    ]
    assert any(row.get("target") == ">= 0.8" for row in rows)
