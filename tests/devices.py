"""A plugin that runs tests of the cuda backend in Triton's interpreter and, marked `gpu`, on a GPU."""

import os
from copy import copy
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

from icl_engine.model.backends.backend import Backend, choose_backend
from icl_engine.model.backends.cards import Card
from icl_engine.model.backends.ops import Gains
from icl_engine.model.backends.reference import ReferenceOps
from icl_engine.model.config import Config, LayerSpec
from icl_engine.runtime import memory
from icl_engine.runtime.checks import cases
from icl_engine.runtime.engine import Engine

# Triton reads this once, when it is first imported.
INTERPRETED = os.environ.setdefault("TRITON_INTERPRET", "0" if torch.cuda.is_available() else "1") == "1"
REQUIRED = os.environ.get("ICL_ENGINE_REQUIRE_GPU") == "1"
TOLERANCES = {torch.float32: 1e-5, torch.float16: 1e-3, torch.bfloat16: 8e-3}
MODEL_TOLERANCES = {torch.float32: 2e-4, torch.float16: 1.5e-2, torch.bfloat16: 0.1}


def sized(hidden=72, neurons=106, heads=6, kv_heads=2, head_dim=12, eps=1e-5, **layer):
    """Of one layer."""
    spec = LayerSpec(**{"window": 4096, "score_scale": head_dim**-0.5} | layer)
    return Config(hidden, neurons, heads, kv_heads, head_dim, 100, 4096, eps, (spec,))


def error(found, expected):
    """The worst row's distance, relative to a typical row's length. NaN passes no comparison."""
    assert found.shape == expected.shape
    found, expected = (each.double().cpu().reshape(-1, each.shape[-1]) for each in (found, expected))
    lengths = expected.norm(dim=1)
    return ((found - expected).norm(dim=1) / lengths.clamp(min=lengths.mean())).max().item()


@dataclass(frozen=True)
class Target:
    device: torch.device
    dtype: torch.dtype

    @property
    def tolerance(self):
        """For one operation, by `error`."""
        return TOLERANCES[self.dtype]

    @property
    def model_tolerance(self):
        """For a whole model."""
        return MODEL_TOLERANCES[self.dtype]

    @property
    def on_gpu(self):
        return self.device.type == "cuda"

    def engine(self, checkpoint):
        """With every kernel in use: a check that replaced a wrong one would hide it from the tests."""
        if self.on_gpu:
            engine = Engine(checkpoint, self.device, self.dtype, "cuda")
            engine.settle([])
            return engine
        engine = Engine(checkpoint, "cpu", backend="reference")
        engine.ops, engine.backend = self.ops(engine.config), "cuda"
        return engine

    def ops(self, config):
        from icl_engine.model.backends.cuda import CudaOps

        return CudaOps(config, self.device, self.dtype)

    def reference(self, config):
        return ReferenceOps(config, self.device, torch.float32)

    def random(self, *shape):
        return torch.randn(shape).to(self.device, self.dtype)

    def gains(self, masks, rows, neurons):
        if not masks:
            return None
        table, lines = 0.5 + 2 * torch.rand(masks, neurons), torch.randint(masks, (rows,), dtype=torch.int32)
        return Gains(table.to(self.device), lines.to(self.device))


def put_on_meta(engine, backend):
    """Have an engine compute on tensors with no values, as an A100 would with `cuda` and a T4 with `torch`."""
    chosen = Backend(backend, "bfloat16" if backend == "cuda" else "float16")
    engine.device, engine.backend = torch.device("meta"), backend
    engine.ops = chosen.ops(engine.config, engine.device)


def as_on_a_card(monkeypatch, *budgets):
    """Have those functions of `memory` answer for a GPU, and fuse the two operations that meta tensors spell out."""

    def on_card(budget, ops):
        (moved := copy(ops)).device = torch.device("cuda")
        return budget(moved)

    def attention(queries, keys, values, mask, scale):
        """With what the memory-efficient kernel requires. Otherwise PyTorch copies, or holds all the scores."""
        assert queries.shape[:2] == keys.shape[:2] and queries.dtype == keys.dtype == mask.dtype
        for each in (queries, keys, values, mask):
            assert each.ndim == 4 and each.stride(3) == 1 and not any(step % 8 for step in each.stride()[:3])
        bias, is_taped = mask.expand(*queries.shape[:3], -1), queries.requires_grad
        efficient = torch.ops.aten._scaled_dot_product_efficient_attention
        return efficient(queries, keys, values, bias, is_taped, scale=scale)[0]

    for name in budgets:
        monkeypatch.setattr(memory, name, partial(on_card, getattr(memory, name)))
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", attention)
    monkeypatch.setattr(torch.nn.functional, "rms_norm", lambda x, _, weight, eps: x * weight)


def targets(*dtypes, interpreted=("float32", "float16")):
    """The interpreter's bfloat16 products are wrong, so that type is for a GPU alone."""
    return [
        pytest.param((device, dtype), id=f"{device}-{dtype}", marks=[pytest.mark.gpu] * (device == "cuda"))
        for device in ("cpu", "cuda")
        for dtype in dtypes
        if device == "cuda" or dtype in interpreted
    ]


def only(*dtypes):
    return pytest.mark.parametrize("target", targets(*dtypes), indirect=True)


def interpreted_in(*dtypes):
    """Every type on a GPU, and these alone in the interpreter, which is slow."""
    every = targets("float32", "float16", "bfloat16", interpreted=dtypes)
    return pytest.mark.parametrize("target", every, indirect=True)


def patch_the_language_once_a_launch(monkeypatch):
    """Triton's interpreter does so at each call of one jit function from another, which takes most of its time."""
    from triton.runtime import interpreter

    patch, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_once(function):
        if function.__module__ in patched:
            return None
        patched.add(function.__module__)
        return patch(function)

    def launch_afresh(*args, **kwargs):
        patched.clear()
        return launch(*args, **kwargs)

    monkeypatch.setattr(interpreter, "_patch_lang", patch_once)
    monkeypatch.setattr(interpreter.GridExecutor, "__call__", launch_afresh)


@pytest.fixture(params=targets("float32", "float16", "bfloat16"))
def target(request, monkeypatch):
    """While it is in use, fresh memory holds NaN, so that reading what nothing wrote shows."""
    kind, dtype = request.param
    if kind == "cpu" and not INTERPRETED:
        pytest.skip("needs TRITON_INTERPRET=1")
    if kind == "cpu":
        patch_the_language_once_a_launch(monkeypatch)

    def poisoned(allocate):
        def call(*args, **kwargs):
            tensor = allocate(*args, **kwargs)
            return tensor.fill_(torch.nan) if tensor.is_floating_point() else tensor

        return call

    for name in ("empty", "empty_like"):
        monkeypatch.setattr(torch, name, poisoned(getattr(torch, name)))
    torch.manual_seed(0)
    return Target(torch.device("cuda:0" if kind == "cuda" else "cpu"), getattr(torch, dtype))


@pytest.fixture
def with_card(monkeypatch, tmp_path):
    """Gives a function after which every engine takes the CPU for a card with that backend, and checks its kernels."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr("icl_engine.runtime.checks.verdict.driver_version", lambda: "580.1")
    # The interpreter is slow.
    monkeypatch.setattr(cases, "ROWS", (1, 5, 19))
    monkeypatch.setattr(cases, "TREES", ((0, [1], 1), (5, [1, 3, 2], 2)))
    monkeypatch.setattr(cases, "DECODED_TREE", (5, [2, 4, 3], 2))

    def choose(name="cuda", dtype="float32", why_not_cuda=None, card="A100"):
        backend = Backend(name, dtype, Card(card, (8, 0), is_rocm=False), why_not_cuda)
        monkeypatch.setattr(
            "icl_engine.runtime.engine.choose_backend",
            lambda *given: backend if given[2] in ("auto", name) else choose_backend(*given),
        )

    return choose


def pytest_ignore_collect(collection_path, config):
    if collection_path.parent != Path(__file__).parent:
        return None
    if collection_path.name in ("kernels", "gpu"):
        return (not REQUIRED and find_spec("triton") is None) or None
    return config.getoption("markexpr") == "gpu" or None  # the rest import what a bare GPU runner lacks


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and (INTERPRETED or not torch.cuda.is_available()):
        pytest.skip("needs a CUDA GPU, and Triton's interpreter off")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if REQUIRED and report.skipped:
        report.outcome, report.longrepr = (
            "failed",
            f"skipped under ICL_ENGINE_REQUIRE_GPU=1: {report.longrepr}",
        )
    return report
