"""The engine multiplies at its own precision, and gives a caller's settings back as they were."""

import threading

import pytest
import torch

import icl_engine as icl
from icl_engine.torch_modes import own_modes

BACKENDS, CUDA, CPU = torch.backends, torch.backends.cuda.matmul, torch.backends.mkldnn.matmul
HALF = (
    "allow_fp16_accumulation",
    "allow_fp16_reduced_precision_reduction",
    "allow_bf16_reduced_precision_reduction",
)
WAYS = {
    "nothing": lambda: None,
    "allow_tf32": lambda: setattr(CUDA, "allow_tf32", True),
    "high": lambda: torch.set_float32_matmul_precision("high"),
    "medium": lambda: torch.set_float32_matmul_precision("medium"),
    "for cuda": lambda: setattr(CUDA, "fp32_precision", "tf32"),
    "for all": lambda: setattr(BACKENDS, "fp32_precision", "tf32"),
    "float16 sums": lambda: setattr(CUDA, "allow_fp16_accumulation", True),
    "no split": lambda: setattr(CUDA, "allow_bf16_reduced_precision_reduction", (False, False)),
}


@pytest.fixture(autouse=True)
def defaults_afterwards():
    yield
    torch.set_float32_matmul_precision("highest")
    BACKENDS.fp32_precision = CUDA.fp32_precision = CPU.fp32_precision = "none"
    CUDA.allow_fp16_accumulation, CUDA.allow_bf16_reduced_precision_reduction = False, True


def settings():
    found = [
        BACKENDS.fp32_precision,
        CUDA.fp32_precision,
        CPU.fp32_precision,
        BACKENDS.cuda.cudnn_sdp_enabled(),
    ]
    found += [getattr(CUDA, name) for name in (*HALF, "allow_bf16_reduced_precision_reduction_split_k")]
    for read in (torch.get_float32_matmul_precision, lambda: CUDA.allow_tf32):
        try:
            found.append(read())
        except RuntimeError:  # torch's answer once its newer setting has been used
            found.append(None)
    return found


def is_full_precision():
    is_ieee = CUDA.fp32_precision == CPU.fp32_precision == "ieee" and not CUDA.allow_tf32
    return is_ieee and not any(getattr(CUDA, name) for name in HALF)


@pytest.mark.parametrize("way", WAYS)
def test_each_way_to_lower_the_precision(way, tiny_engine):
    WAYS[way]()
    before = settings()
    with pytest.raises(KeyboardInterrupt), tiny_engine.computing():
        with own_modes():
            pass
        assert is_full_precision()
        raise KeyboardInterrupt
    assert settings() == before


def test_an_inherited_precision_stays_inherited():
    BACKENDS.fp32_precision = "tf32"
    with own_modes():
        pass
    BACKENDS.fp32_precision = "ieee"
    assert CUDA.fp32_precision == "ieee"


def test_the_first_thread_to_finish_leaves_the_other_at_full_precision():
    torch.set_float32_matmul_precision("high")
    entered, may_leave = threading.Event(), threading.Event()

    def other():
        with own_modes():
            entered.set()
            may_leave.wait()

    thread = threading.Thread(target=other)
    thread.start()
    entered.wait()
    with own_modes():
        may_leave.set()
        thread.join()
        assert is_full_precision()
    assert torch.get_float32_matmul_precision() == "high"


@pytest.mark.parametrize("backend", ["torch", "reference"])
def test_logits_do_not_move(tiny, backend):
    """At "medium", a CPU that has bfloat16 instructions rounds float32 products."""
    engine, prompts = icl.Engine.load(tiny, "cpu", backend=backend), [list(range(5, 200))]
    exact = engine.next_token_logits(prompts)
    torch.set_float32_matmul_precision("medium")
    engine.forget()
    assert engine.next_token_logits(prompts).equal(exact)
