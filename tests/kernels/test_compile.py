"""Every kernel in every tiling, compiled for an A100 and an H100 with neither present."""

import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
# Code for sm_80 is held to the 99 KiB of the 24 GB cards (sm_86, sm_89), not to the A100's 163.
SHARED_BYTES = {80: 99 * 1024, 90: 227 * 1024}
OLDEST, NEWEST = "3.6", "3.9"
SEVEN_B = ("llama", "mistral")
# Compiling is slow, so each Triton takes one 7B shape for each card, and the other cases are shared out.
CASES = {
    ("installed", 80): ["llama", "odd", "float32"],
    ("installed", 90): ["mistral", "gemma", "odd"],
    (OLDEST, 80): ["mistral"],
    (OLDEST, 90): ["llama"],
    (NEWEST, 80): ["mistral"],
    (NEWEST, 90): ["llama"],
}
PRODUCTS = ["attention_kernel", "query_gradient_kernel", "key_gradient_kernel", "fused_swiglu_kernel"]


def compile_for(capability, cases, *folders):
    # In its own process, since this one may have imported Triton as an interpreter.
    env = os.environ | {
        "TRITON_INTERPRET": "0",
        "TRITON_DEFAULT_FP_FUSION": "0",  # the coming default
        "PYTHONPATH": os.pathsep.join(map(str, (*folders, ROOT, ROOT / "tests"))),
    }
    command = [sys.executable, Path(__file__).with_name("compile_kernels.py"), str(capability), *cases]
    output = subprocess.run(command, env=env, stdout=subprocess.PIPE, text=True, check=True).stdout
    return [json.loads(line) | {"capability": capability} for line in output.splitlines()]


@pytest.fixture(scope="module", params=["installed", OLDEST, NEWEST])
def kernels(request):
    folders = []
    if request.param != "installed":
        if not (folder := os.environ.get("ICL_ENGINE_TRITONS")):
            stop = pytest.fail if os.environ.get("CI") else pytest.skip
            stop(f"ICL_ENGINE_TRITONS does not name a folder that holds triton-{request.param}")
        folders.append(Path(folder, f"triton-{request.param}"))
    with ThreadPoolExecutor() as pool:
        by_card = pool.map(lambda card: compile_for(card, CASES[request.param, card], *folders), SHARED_BYTES)
        compiled = [kernel for kernels in by_card for kernel in kernels]
    assert not folders or all(k["triton"].startswith(f"{request.param}.") for k in compiled)
    return compiled


def test_every_kernel_compiles_within_shared_memory(kernels):
    source = "".join(path.read_text() for path in (ROOT / "kernels").glob("*.py"))
    assert {k["name"] for k in kernels} == set(re.findall(r"^def (\w+_kernel)\(", source, re.MULTILINE))
    assert [k for k in kernels if k["shared"] > SHARED_BYTES[k["capability"]]] == []


def test_no_register_spills_at_7b_shapes(kernels):
    assert {k["capability"] for k in kernels if k["case"] in SEVEN_B} == set(SHARED_BYTES)
    assert [k for k in kernels if k["case"] in SEVEN_B and k["stack"]] == []


@pytest.mark.parametrize("name", PRODUCTS)
def test_products_use_the_matrix_units_and_asynchronous_loads(kernels, name):
    # The last of a case's tilings is its widest.
    widest = {(k["case"], k["capability"]): set(k["uses"]) for k in kernels if k["name"] == name}
    for (case, capability), uses in widest.items():
        if case in (*SEVEN_B, "gemma"):
            # The backward pass holds too few of Gemma's large heads for wgmma.
            is_wide = capability == 90 and not (case == "gemma" and "gradient" in name)
            assert {"wgmma" if is_wide else "mma.sync", "cp.async"} <= uses, (case, capability)
    assert len(widest) >= 2


def test_float32_is_not_rounded_to_tf32(kernels):
    assert [k for k in kernels if "tf32" in k["uses"]] == []


def test_no_kernel_leaves_fused_multiply_adds_to_tritons_default(kernels):
    assert [k for k in kernels if not k["fused"]] == []
