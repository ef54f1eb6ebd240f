"""Scoring a 7B model on a 24 GB card, played through on tensors that have shapes and no values."""

import weakref
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.runtime.jit import KernelInterface

from icl_engine.model import cuda
from icl_engine.model.families import from_transformers
from icl_engine.model.shapes import RandomCheckpoint, shape_config
from icl_engine.model.step import indices
from icl_engine.neurons.targets import Target
from icl_engine.neurons.variance import variance_scores
from icl_engine.runtime import memory
from icl_engine.runtime.engine import Engine
from icl_engine.runtime.runner import Keeper, Runner

USABLE = 22 * 2**30  # of 24 GiB, after the driver, CUDA's context and the allocator's waste
META, aten = torch.device("meta"), torch.ops.aten


class Card(TorchDispatchMode):
    """Counts the bytes of living meta tensors, and makes up the values that the host reads."""

    def __init__(self):
        super().__init__()
        self.sizes, self.used, self.peak = {}, 0, 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function is aten._local_scalar_dense.default and args[0].is_meta:
            return 1
        if function is aten._to_copy.default and args[0].is_meta and kwargs.get("device", META) != META:
            return torch.ones(args[0].shape)
        result = function(*args, **kwargs)
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor) and tensor.is_meta:
                self.count(tensor.untyped_storage())
        return result

    def count(self, storage):
        if id(storage) not in self.sizes:
            self.sizes[id(storage)] = storage.nbytes()
            self.used += storage.nbytes()
            self.peak = max(self.peak, self.used)
            weakref.finalize(storage, self.free, id(storage))

    def free(self, key):
        self.used -= self.sizes.pop(key)


class FirstGroup(Runner):
    """The later groups of layers are no larger, so they are left out."""

    def fold(self, fold):
        self.results = fold.run(self.engine, range(self.engine.config.layers), Keeper())
        return list(self.results.values())


@pytest.fixture
def card(monkeypatch):
    card, working_bytes = Card(), memory.working_bytes
    monkeypatch.setattr(memory, "free_bytes", lambda _: USABLE - card.used)
    monkeypatch.setattr(
        memory, "working_bytes", lambda _: working_bytes(SimpleNamespace(device=torch.device("cuda")))
    )
    monkeypatch.setattr(KernelInterface, "__getitem__", lambda *_: lambda *args, **options: None)
    monkeypatch.setattr(cuda, "address", lambda *args, **options: 0)
    monkeypatch.setattr(
        RandomCheckpoint,
        "tensor",
        lambda _, name, *shape: torch.empty(shape, dtype=torch.bfloat16, device=META),
    )
    with card:
        yield card


@pytest.mark.parametrize(("shape", "tokens"), [("llama-2-7b", 1800), ("mistral-7b", 700)])
def test_scoring_a_7b_model_fits_24_gb(card, shape, tokens):
    config = from_transformers(shape_config(shape), shape)
    engine = Engine(RandomCheckpoint(shape, config, META), "cpu", backend="reference")
    engine.device, engine.ops = META, cuda.CudaOps(config, META, torch.bfloat16)
    engine.decoder.reserve(memory.cache_slots(engine.ops))  # as generating leaves it

    # Three shards, so that the states outlast a tape. Their prompts share a prefix.
    prompts = [indices(np.where(np.arange(tokens) < 0.76 * tokens, 0, i)) for i in range(4)]
    targets = [Target(prompt, indices([tokens - 2, tokens - 1])) for prompt in prompts]
    runner = FirstGroup(engine)
    variance_scores(runner, [targets[:1], targets[1:2], targets[2:]], "gate", "")
    assert len(runner.results) < config.layers
    assert 0.8 * USABLE < card.peak < USABLE
