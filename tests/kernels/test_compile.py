"""Every kernel in every tiling, compiled for an A100 and an H100 with neither present."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
# Code for sm_80 is held to the 99 KiB of the 24 GB cards (sm_86, sm_89), not to the A100's 163.
SHARED_BYTES = {80: 99 * 1024, 90: 227 * 1024}


def compile_for(capability):
    # In its own process, since this one may have imported Triton as an interpreter.
    env = os.environ | {
        "TRITON_INTERPRET": "0",
        "PYTHONPATH": os.pathsep.join(map(str, (ROOT, ROOT / "tests"))),
    }
    command = [sys.executable, Path(__file__).with_name("compile_kernels.py"), str(capability)]
    output = subprocess.run(command, env=env, stdout=subprocess.PIPE, text=True, check=True).stdout
    return [json.loads(line) for line in output.splitlines()]


@pytest.fixture(scope="module")
def by_capability():
    with ThreadPoolExecutor() as pool:
        return dict(zip(SHARED_BYTES, pool.map(compile_for, SHARED_BYTES), strict=True))


@pytest.fixture(params=SHARED_BYTES)
def compiled(request, by_capability):
    return request.param, by_capability[request.param]


def test_every_kernel_compiles_within_shared_memory(compiled):
    capability, kernels = compiled
    assert {k["name"] for k in kernels} == {f"{path.stem}_kernel" for path in (ROOT / "kernels").glob("*.py")}
    assert [k for k in kernels if k["shared"] > SHARED_BYTES[capability]] == []


@pytest.mark.parametrize("name", ["attention_kernel", "fused_swiglu_kernel"])
@pytest.mark.parametrize("case", ["llama", "mistral", "gemma"])
def test_products_use_the_matrix_units_and_asynchronous_loads(compiled, case, name):
    capability, kernels = compiled
    *_, widest = (k["uses"] for k in kernels if (k["case"], k["name"]) == (case, name))
    assert {"wgmma" if capability == 90 else "mma.sync", "cp.async"} <= set(widest)


def test_float32_is_not_rounded_to_tf32(compiled):
    assert [k for k in compiled[1] if "tf32" in k["uses"]] == []
