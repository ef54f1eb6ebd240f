"""I2CL, found again with transformers hooks and torch's AdamW."""

from collections import Counter
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import pytest
import torch
from checkpoints import load_reference
from families import make_family
from gradients import log_likelihood
from judging import prompts_of
from oracle import distance
from patching import at_site, patched_tokens, reference_activations
from scripted import numbered_task
from speakers import chat, sentences, write_task

import icl_engine as icl
from icl_engine.experiments.amplify.amplification import Amplification
from icl_engine.methods import i2cl
from icl_engine.methods.controls import controls
from icl_engine.methods.options import AmplifyOptions
from icl_engine.methods.tuning import TrainingExample
from icl_engine.runtime.targets import answer_targets
from icl_engine.tasks.demonstrations.selector import Selector

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.usefixtures("own_calibrations")]
SITES = ("attention_output", "ffn_output")
SMALL = {"method": "i2cl", "shots": 2, "train": 8, "test": 4, "passes": 3, "max_new_tokens": 9}


@contextmanager
def mixed(model, coefficients, means):
    with ExitStack() as stack:
        for layer in range(len(means)):
            for index, site in enumerate(SITES):
                own, mean = coefficients[layer, index], means[layer, index]
                stack.enter_context(at_site(model, layer, site, lambda a, c=own, m=mean: c[0] * m + c[1] * a))
        yield


def examples_and_means(engine, count=10):
    targets = answer_targets(engine, [chat(x) for x in sentences(count)], ["yes", "it is bad"] * (count // 2))
    means = torch.randn(
        engine.config.layers, 2, engine.config.hidden, generator=torch.Generator().manual_seed(0)
    )
    return [TrainingExample(target, str(i % 2)) for i, target in enumerate(targets)], means


# These cover a norm after each sublayer, and a parallel block.
@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt_neox"])
def test_fitting_is_adamw_on_the_mixed_model(tmp_path, monkeypatch, family):
    monkeypatch.setattr(i2cl, "NOISE", 0.0)
    engine = icl.Engine.load(make_family(tmp_path, family), "cpu")
    reference, (examples, means) = load_reference(tmp_path), examples_and_means(engine)
    updates, start = i2cl.updates_of(examples, 3, 0), i2cl.initial_state(engine.config.layers)
    start["coefficients"] *= torch.linspace(0.5, 1.5, start["coefficients"].numel()).view(-1, 2, 2)
    found = i2cl.fit_steps(engine, start, updates, means, 0)
    expected = start["coefficients"].clone().requires_grad_()
    adam = torch.optim.AdamW([expected], weight_decay=1e-3)
    for batch, adam.param_groups[0]["lr"] in updates:
        with mixed(reference, expected, means):
            loss = -sum(log_likelihood(reference, x.tokens.tolist(), x.predicted.tolist()) for x in batch)
        (expected.grad,) = torch.autograd.grad(loss / len(batch), expected)
        adam.step()
    assert distance(found["first"], adam.state[expected]["exp_avg"]) < 2e-3
    change = expected.detach() - start["coefficients"]
    assert (found["coefficients"] - expected).abs().max() < 0.02 * change.abs().max()


def test_the_noise_is_seeded_and_does_not_depend_on_the_jobs(tiny_engine):
    examples, means = examples_and_means(tiny_engine, 4)
    updates, start = i2cl.updates_of(examples, 4, 0), i2cl.initial_state(tiny_engine.config.layers)
    whole, other = (i2cl.fit_steps(tiny_engine, start, updates, means, seed)["first"] for seed in (0, 1))
    half = i2cl.fit_steps(tiny_engine, start, updates[:2], means, 0)
    assert i2cl.fit_steps(tiny_engine, half, updates[2:], means, 0)["first"].equal(whole)
    assert not whole.equal(other)


def test_the_rate_warms_up_and_falls_to_nothing():
    rates = [x.rate for x in i2cl.updates_of([TrainingExample(0), TrainingExample(1)], 100, 0)]
    assert len(rates) == 100 and rates[0] == 0.002 and rates.index(max(rates)) == 4 and rates[-1] < 1e-5


def test_it_reads_so_many_rows_of_each_label():
    task = numbered_task(("a", "b", "c"), 60, 3)
    training = Amplification(task, AmplifyOptions(method="i2cl")).training[""]
    assert Counter(x.answers[0] for x in training.labelled) == {"a": 5, "b": 5, "c": 5}
    opened = Amplification(replace(task, kind="open", labels=()), AmplifyOptions(method="i2cl", shots=4))
    assert len(opened.training[""].labelled) == 4


def test_a_run_mixes_in_the_demonstrations_means_and_keeps_its_patches(engine, tmp_path):
    task, reference = icl.load_task(write_task(tmp_path)), load_reference(engine.name)
    icl.amplify(engine, task, out=tmp_path / "run", **SMALL)
    run = icl.load_run(tmp_path / "run")
    shown = Amplification(task, AmplifyOptions(**SMALL)).training[""].of_each_label
    prompts = engine.tokenise(prompts_of(task, Selector(task).plan(shown), "turns"))
    alone = [
        [*x, *engine.tokenizer.encode_text(row.answers[0])] for x, row in zip(prompts, shown, strict=True)
    ]
    mixing = run.vectors[0]["mixing"]
    for index, site in enumerate(SITES):
        means = torch.stack([reference_activations(reference, each, site) for each in alone]).mean(0)
        scales, added = (
            [x.vector for x in run.patch if (x.site, x.mode) == (site, y)] for y in ("scale", "add")
        )
        assert distance(torch.stack(added), torch.tensor(mixing["strengths"])[:, index, None] * means) < 1e-4
        assert torch.stack(scales).equal(torch.tensor(mixing["scales"])[:, index])

    def written(text):
        tokens = [
            *patched_tokens(reference, engine.tokens_of(run.prompt(text, "amplified")).tolist(), 9, run.patch)
        ]
        return engine.tokenizer.decode(tokens[: [*tokens, engine.end_tokens[0]].index(engine.end_tokens[0])])

    said = [x for x in run.responses if x["condition"] == "amplified"]
    assert [x["response"] for x in said] == [written(x["text"]) for x in said]
    assert [x.label for x in run.predict([x["text"] for x in said], "amplified")] == [
        x["ranked"]["label"] for x in said
    ]
    assert run.run.row("amplified").labels_used == 4 and mixing["steps"] == 3
    assert "What multiplies each sublayer" in (tmp_path / "run/report.html").read_text()


def test_the_control_turns_each_mean_and_keeps_the_scales():
    found = i2cl.patches_of(i2cl.initial_state(2)["coefficients"], torch.ones(2, 2, 64))
    first, second, *_ = controls(None, found, 0, None)
    assert all(x is y for x, y in zip(found[::2], first[::2], strict=True))
    turned = torch.stack([x.vector for x in first[1::2] + second[1::2]])
    assert turned.norm(dim=1).allclose(torch.tensor(0.8)) and len(turned.unique(dim=0)) == 8
