"""What must make no difference on any backend: the caller's torch modes, and what the cache held before."""

from contextlib import contextmanager
from itertools import chain, islice

import pytest
import torch
from checkpoints import make_checkpoint
from devices import targets
from oracle import random_gains
from patching import random_patch

import icl_engine as icl
from icl_engine.methods import tuning
from icl_engine.model.checkpoint.checkpoint import Checkpoint
from icl_engine.model.transformer import Transformer
from icl_engine.runtime.targets import answer_targets

PROMPTS, TEXTS, ANSWERS = [[5, 6, 7], [5, 8]], ["the film", "the good"], ["yes", "no"]
ON_THE_CPU = [
    pytest.param(("cpu", "float32"), name, id=name) for name in ("reference", "torch", "cpu-native")
]
ON_CUDA = [
    pytest.param(*each.values, "cuda", id=f"cuda-on-{each.id}", marks=each.marks)
    for each in targets("float32")
]
pytestmark = pytest.mark.parametrize(("target", "backend"), ON_THE_CPU + ON_CUDA, indirect=["target"])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp("small"), num_hidden_layers=2, num_key_value_heads=1)


@pytest.fixture
def load(target, backend, folder):
    def loaded():
        checkpoint = Checkpoint(folder)
        engine = (
            target.engine(checkpoint) if backend == "cuda" else icl.Engine(checkpoint, "cpu", backend=backend)
        )
        engine.end_tokens = []
        with engine.computing():
            return engine

    return loaded


def edits(engine):
    return icl.Mask(random_gains(engine.config)), random_patch(engine.config, 0, mode="add")


def from_the_cache(engine, mask, patch):
    yield [each.token_ids for each in engine.generate(PROMPTS, 2, mask)]
    yield engine.loglikelihood(PROMPTS, [[9, 10], [9]], mask)
    yield engine.next_token_logits(PROMPTS, mask, patch).tolist()
    yield engine.activations(PROMPTS, "neurons", mask).tolist()
    yield [each.token_ids for each in engine.generate(PROMPTS, 3, mask, temperature=1.0)]


def from_tapes(engine):
    """Make the calls that use a tape, which give the cache and the graphs back."""
    yield icl.neuron_scores(engine, TEXTS).tolist()
    yield icl.neuron_scores(engine, TEXTS[:1], statistic="abs-sum").tolist()
    yield icl.neuron_scores(engine, TEXTS[:1], "lape", others=[TEXTS[1:]]).tolist()
    updates = [tuning.Update(answer_targets(engine, TEXTS, ANSWERS), tuning.RATE)]
    yield tuning.tune_steps(engine, tuning.initial_state(engine.config), updates, tuning.BETAS)[
        "gains"
    ].tolist()


@contextmanager
def callers_modes(device):
    with torch.inference_mode(), torch.autocast(device.type, torch.bfloat16):
        yield
        assert torch.is_inference_mode_enabled() and torch.is_autocast_enabled(device.type)


def test_inference_mode_and_autocast(target, load):
    made_outside = load()
    taped, cached = list(from_tapes(made_outside)), list(from_the_cache(made_outside, *edits(made_outside)))
    with callers_modes(target.device):
        made_inside, edits_made_inside = load(), edits(made_outside)
        assert next(from_the_cache(made_outside, *edits_made_inside)) == cached[0]
        assert list(from_tapes(made_inside)) == taped
        assert list(from_the_cache(made_inside, *edits_made_inside)) == cached
    assert list(from_the_cache(made_inside, *edits_made_inside)) == cached
    assert next(from_tapes(made_inside)) == taped[0]
    assert torch.is_grad_enabled()


def test_a_cache_full_of_nan(load, monkeypatch):
    """Between calls, every slot that holds no kept prefix is filled again, since it has the last call's keys."""
    new_cache = Transformer.new_cache

    def results(filling):
        engine, caches, found = load(), [], []

        def filled(*given):
            caches.append(new_cache(*given).fill_(filling))
            return caches[-1]

        monkeypatch.setattr(Transformer, "new_cache", filled)
        for result in chain(from_the_cache(engine, *edits(engine)), islice(from_tapes(engine), 1)):
            found.append(result)
            for cache in caches:
                is_kept = engine.decoder.prefixes.is_kept(cache.shape[3]) & (cache is engine.decoder.cache)
                cache[:, :, :, torch.from_numpy(~is_kept).to(cache.device)] = filling
        assert caches
        return found

    assert results(torch.nan) == results(0.0)
