"""Tuning against torch's Adam on transformers with hooks."""

import pytest
import torch
from checkpoints import hooked
from speakers import chat, sentences

from icl_engine.errors import ArgumentError
from icl_engine.neurons import tuning
from icl_engine.neurons.targets import answer_targets
from icl_engine.runtime.runner import Runner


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


@pytest.fixture
def calls(monkeypatch):
    """The rows of each pass, and whether it learned from them."""
    seen, real = [], tuning.gain_gradient

    def spy(engine, targets, gains=None, backward=True):
        seen.append((backward, list(targets)))
        return real(engine, targets, gains, backward)

    monkeypatch.setattr(tuning, "gain_gradient", spy)
    return seen


def test_it_is_adam_stopped_on_the_held_out_rows(tiny_engine, tiny_reference, calls):
    found = tuning.tune(Runner(tiny_engine), targets_of(tiny_engine, 14), seed=0)
    gains = torch.ones(3, 106, requires_grad=True)
    adam, steps, checks = torch.optim.Adam([gains], tuning.RATE, tuning.BETAS), 0, []
    with hooked(tiny_reference, gains):
        for learning, targets in calls:
            loss = mean_loss(tiny_reference, targets)
            if learning:
                (gains.grad,) = torch.autograd.grad(loss, gains)
                adam.step()
                steps += 1
            else:
                checks.append((loss.item(), steps, gains.detach().clone()))
    _, best_steps, best_gains = min(checks, key=lambda check: check[0])
    assert found.held_out_losses == pytest.approx([check[0] for check in checks], rel=1e-3)
    assert found.steps == best_steps > 0
    assert (found.gains - best_gains).abs().max() < 0.01 * (best_gains - 1).abs().max()


@pytest.mark.parametrize("count", [2, 11])
def test_held_out_rows_are_never_learned_from(tiny_engine, calls, count):
    targets = targets_of(tiny_engine, count)
    tuning.tune(Runner(tiny_engine), targets, seed=1)
    learned, held_out = (
        {target.tokens.tobytes() for learning, batch in calls if learning == wanted for target in batch}
        for wanted in (True, False)
    )
    assert learned and held_out and not learned & held_out
    assert learned | held_out == {target.tokens.tobytes() for target in targets}


def test_gains_that_only_harm_the_held_out_row_are_not_kept(tiny_engine, monkeypatch):
    monkeypatch.setattr(tuning, "RATE", -0.1)
    found = tuning.tune(Runner(tiny_engine), targets_of(tiny_engine, 1) * 2, seed=0)
    assert found.steps == 0 and (found.gains == 1).all()
    assert min(found.held_out_losses[1:]) > found.held_out_losses[0]


def test_the_seed_decides_the_gains(tiny_engine):
    targets = targets_of(tiny_engine, 4)
    first, again, other = (tuning.tune(Runner(tiny_engine), targets, seed).gains for seed in (0, 0, 1))
    assert first.equal(again) and not first.equal(other)


def test_one_row_is_too_few(tiny_engine):
    with pytest.raises(ArgumentError, match="at least 2"):
        tuning.tune(Runner(tiny_engine), targets_of(tiny_engine, 1), seed=0)
