"""Tuning against torch's Adam on transformers with hooks."""

from collections import Counter

import pytest
import torch
from checkpoints import hooked
from speakers import chat, sentences

from icl_engine.errors import ArgumentError
from icl_engine.methods import tuning
from icl_engine.methods.tuning import TrainingExample
from icl_engine.runtime.engine import Engine
from icl_engine.runtime.runner import Runner
from icl_engine.runtime.targets import answer_targets


def targets_of(engine, count):
    answers = [("yes", "it is bad")[i % 2] for i in range(count)]
    return answer_targets(engine, [chat(text) for text in sentences(count)], answers)


def mean_loss(model, targets):
    ids = torch.zeros(len(targets), max(len(target.tokens) for target in targets), dtype=torch.long)
    labels = torch.full_like(ids, -100)
    for row, target in enumerate(targets):
        ids[row, : len(target.tokens)] = torch.from_numpy(target.tokens)
        labels[row, target.predicted] = ids[row, target.predicted]
    logits = model(ids).logits[:, :-1].transpose(1, 2)
    return torch.nn.functional.cross_entropy(logits, labels[:, 1:], reduction="sum") / len(targets)


def examples_of(engine, count):
    return [TrainingExample(target, str(i % 2)) for i, target in enumerate(targets_of(engine, count))]


def test_it_is_adam_on_gradients_of_length_one(tiny_engine, tiny_reference):
    examples = examples_of(tiny_engine, 14)
    found, passes = tuning.tune(Runner(tiny_engine), examples, seed=0), tuning.passes_over(examples, [], 0)
    batches, gains, losses = [x for each in passes for x in each], torch.ones(3, 106, requires_grad=True), []
    adam = torch.optim.Adam([gains], tuning.RATE, tuning.BETAS)
    decay = torch.optim.lr_scheduler.LinearLR(adam, 1, 0, len(batches))
    with hooked(tiny_reference, gains):
        for batch in batches:
            loss = mean_loss(tiny_reference, batch)
            (gradient,) = torch.autograd.grad(loss, gains)
            gains.grad = gradient / gradient.norm()
            adam.step()
            decay.step()
            losses.append(loss.item())
    assert found.held_out_losses == pytest.approx(losses[:2], rel=1e-3) and losses[-1] < 0.7 * losses[0]
    assert found.steps == len(batches) == tuning.LEAST_STEPS
    assert (found.gains - gains).abs().max() < 0.01 * (gains - 1).abs().max()


@pytest.mark.parametrize("seed", range(3))
def test_each_pass_has_every_row_and_each_batch_every_label(seed):
    examples = [TrainingExample(number, "aabc"[number % 4]) for number in range(48)]
    passes = tuning.passes_over(examples, [], seed)
    assert len(passes) == 5 and passes[0] != passes[1]
    for batches in passes:
        assert sorted(number for batch in batches for number in batch) == list(range(48))
        assert all(sorted("aabc"[number % 4] for number in batch) == list("aaaabbcc") for batch in batches)


@pytest.mark.parametrize(
    ("rows", "extra", "times"), [(231, 1540, 3), (240, 0, 3), (900, 0, 2), (5000, 10, 1), (2, 0, 30)]
)
def test_how_often_a_row_is_learned_from(rows, extra, times):
    examples = [TrainingExample(number) for number in range(rows + extra)]
    passes = tuning.passes_over(examples[:rows], examples[rows:], 0)
    seen = Counter(number for batches in passes for batch in batches for number in batch)
    assert [seen[number] for number in range(rows + extra)] == [times] * rows + [1] * extra


def test_the_seed_decides_the_gains(tiny_engine):
    examples = examples_of(tiny_engine, 10)
    first, again, other = (tuning.tune(Runner(tiny_engine), examples, seed).gains for seed in (0, 0, 1))
    assert first.equal(again) and not first.allclose(other)


def test_one_row_is_too_few(tiny_engine):
    with pytest.raises(ArgumentError, match="at least 2"):
        tuning.tune(Runner(tiny_engine), examples_of(tiny_engine, 1), seed=0)


def test_a_rare_label_is_repeated_up_to_an_even_share_unless_it_has_too_few_rows():
    labels = "a" * 60 + "b" * 50 + "c" * 7 + "d" * 3
    batches, *_ = tuning.passes_over([TrainingExample(label, label) for label in labels], [], 0)
    assert Counter(label for batch in batches for label in batch) == {"a": 60, "b": 50, "c": 28, "d": 3}


@pytest.mark.parametrize("rows", [24, 48, 147, 240, 900])
def test_a_fold_makes_as_many_passes_as_its_run(rows):
    examples = [TrainingExample(number) for number in range(rows)]
    whole, fold = (
        tuning.passes_over(examples, [], 0),
        tuning.passes_over(examples[: 2 * rows // 3], [], 0, 2 / 3),
    )
    assert len(fold) == len(whole)


def test_in_bfloat16_the_first_step_follows_float32s_gradient(tiny, tiny_engine):
    updates, start = (
        [tuning.Update(targets_of(tiny_engine, 8), 0.01)],
        tuning.initial_state(tiny_engine.config),
    )
    narrow, wide = (
        tuning.tune_steps(engine, start, updates, tuning.BETAS)["first"].flatten()
        for engine in (Engine.load(tiny, "cpu", "bfloat16"), tiny_engine)
    )
    assert torch.cosine_similarity(narrow, wide, dim=0) > 0.999
