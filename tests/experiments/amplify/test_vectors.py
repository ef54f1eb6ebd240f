"""Task and function vectors, found again with transformers hooks."""

import json
from dataclasses import replace
from itertools import product

import pytest
import torch
from checkpoints import layers_of, load_reference
from families import make_family
from judging import prompts_of
from oracle import distance
from patching import patched_logprobs, patched_tokens, reference_activations
from speakers import make_speaker, matches, write_task

import icl_engine as icl
from icl_engine.cli.main import main
from icl_engine.errors import ArgumentError
from icl_engine.execution.local.session import EngineSession
from icl_engine.experiments.amplify.amplification import Amplification
from icl_engine.methods.controls import controls
from icl_engine.methods.options import AmplifyOptions
from icl_engine.methods.vector_jobs import written_by_heads

pytestmark = pytest.mark.usefixtures("no_charts", "own_calibrations")
SMALL = {"shots": 2, "train": 6, "test": 6}


@pytest.fixture(scope="module")
def task(tmp_path_factory):
    return icl.load_task(write_task(tmp_path_factory.mktemp("task")))


@pytest.fixture(scope="module")
def reference(engine):
    return load_reference(engine.name)


def tokens_of(engine, task, plan, placement="turns"):
    return [each.tolist() for each in engine.tokenise(prompts_of(task, plan, placement))]


def training_of(task, **options):
    return Amplification(task, AmplifyOptions(**SMALL, **options)).training[""]


def mean_of(reference, prompts, site):
    return torch.stack([reference_activations(reference, each, site) for each in prompts]).mean(0)


def written(engine, reference, prompt, patch, stop=None):
    tokens = [*patched_tokens(reference, prompt, 9, patch), *engine.end_tokens]
    text = engine.tokenizer.decode(tokens[: tokens.index(engine.end_tokens[0])])
    return text.partition(stop)[0] if stop else text


@pytest.mark.parametrize("placement", ["turns", "plain"])
def test_the_task_vector_its_layer_and_its_responses(engine, reference, task, placement):
    run = icl.amplify(engine, task, method="task-vector", placement=placement, max_new_tokens=9, **SMALL)
    training, stop = training_of(task, method="task-vector"), "\n" if placement == "plain" else None
    means = mean_of(reference, tokens_of(engine, training.task, training.few_shot, placement), "residual")
    (record,), prompts, scores = (
        run.vectors,
        tokens_of(engine, training.task, training.zero_shot, placement),
        [],
    )
    for layer, mean in enumerate(means):
        patch, right, logprob = icl.Patch(layer, mean), 0, 0
        for prompt, row in zip(prompts, training.rows, strict=True):
            answer = engine.tokenizer.encode_text(
                f" {row.answers[0]}\n" if stop else f"{row.answers[0]}<|im_end|>"
            )
            right += matches(written(engine, reference, prompt, patch, stop), row.answers)
            logprob += patched_logprobs(reference, prompt, answer, patch).sum().item()
        scores.append((right / 6, logprob / 6))
    found = [(each["accuracy"], each["logprob"]) for each in record["layers"]]
    assert distance(torch.tensor(found), torch.tensor(scores)) < 2e-3
    assert run.patch.layer == record["layer"] == scores.index(max(scores))
    assert distance(run.patch.vector, means[run.patch.layer]) < 1e-3 and run.patch.mode == "replace"

    for response in (each for each in run.responses if each["condition"] == "amplified"):
        (prompt,) = engine.tokenise([run.prompt(response["text"])])
        assert response["response"] == written(engine, reference, prompt.tolist(), run.patch, stop)
    row = run.results[2]
    assert row["gain"] == pytest.approx(row["label_space"] + row["format"] + row["discrimination"])
    assert run.mask is None and run.data["masks"] == [] and run.results[3]["seed_accuracies"][4] is not None


def test_the_function_vector_and_each_heads_effect(engine, reference, task, monkeypatch):
    from icl_engine.methods import vectors

    calls, real = [], vectors.head_effects
    monkeypatch.setattr(vectors, "head_effects", lambda *given: calls.append(given[1]) or real(*given))
    options = {"method": "function-vector", "heads": 3, "layers": [0, 2]}
    run, training = (
        icl.amplify(engine, task, reading="free", **SMALL, **options),
        training_of(task, **options),
    )
    asked, shown = calls[0], tokens_of(engine, training.task, training.few_shot)
    means, effects = mean_of(reference, shown, "heads").view(3, 6, 12), torch.zeros(3, 6)
    assert sorted(sorted(each.prompt.tolist()) for each in asked) == sorted(map(sorted, shown))
    assert any(each.prompt.tolist() not in shown for each in asked)
    for question in asked:
        prompt, answer = question.prompt.tolist(), question.answer.tolist()
        assert engine.tokenizer.source.decode(answer) == question.accepted[0]
        plain = patched_logprobs(reference, prompt, answer, None).sum().exp()
        for layer, head in product(range(3), range(6)):
            patch = icl.Patch(layer, means[layer, head], "heads", head=head)
            effects[layer, head] += (
                patched_logprobs(reference, prompt, answer, patch).sum().exp() - plain
            ) / 6
    (record,) = run.vectors
    assert distance(torch.tensor(record["head_effects"]), effects) < 0.01 * effects.abs().max()
    assert record["heads"] == [list(divmod(place, 6)) for place in effects.flatten().topk(3).indices.tolist()]
    weights = [layer.self_attn.o_proj.weight.view(72, 6, 12) for layer in layers_of(reference)]
    expected = sum(weights[layer][:, head] @ means[layer, head] for layer, head in record["heads"])
    assert distance(run.patch.vector, expected) < 1e-3 and run.patch.mode == "add"
    assert [each["layer"] for each in record["layers"]] == [0, 2]


def test_no_test_row_has_a_say(engine, task):
    other = replace(task, test=tuple(replace(x, text=f"it {x.text}", answers="no") for x in task.test))
    for method in ("task-vector", "function-vector"):
        first, second = (
            icl.amplify(engine, x, method=method, reading="free", **SMALL) for x in (task, other)
        )
        assert first.vectors == second.vectors and first.patch.vector.equal(second.patch.vector)


def test_the_control_has_the_same_norm_and_place():
    patch = icl.Patch(2, torch.arange(72.0), mode="add")
    draws = controls(None, patch, 0, None) + controls(None, patch, 1, None)
    assert {(each.layer, each.mode, each.at) for each in draws} == {(2, "add", "last")}
    vectors = torch.stack([each.vector for each in draws]) / patch.vector.norm()
    assert distance(vectors.norm(dim=1), torch.ones(10)) < 1e-5 and (vectors @ vectors.T).triu(1).max() < 0.5


def test_a_stored_run_predicts_goes_on_and_refuses_export(engine, task, tmp_path, tiny, capsys, monkeypatch):
    run = icl.amplify(engine, task, method="function-vector", out=tmp_path / "run", **SMALL)
    loaded = icl.load_run(tmp_path / "run")
    assert loaded.patch.vector.equal(run.patch.vector) and loaded.data == run.data
    for condition in ("amplified", "random"):
        tested = [x for x in run.responses if x["condition"] == condition and not x["seed"]]
        predicted = loaded.predict([x["text"] for x in tested], condition, model=engine)
        assert [x.label for x in predicted] == [x["ranked"]["label"] for x in tested]
    ranked = [
        [x["ranked"] for x in run.responses if x["condition"] == name] for name in ("amplified", "zero-shot")
    ]
    assert ranked[0] != ranked[1]
    with pytest.raises(icl.Error, match=r"another model.*its weights"):
        loaded.predict(["it is good"], model=tiny)

    assert main(["export", str(tmp_path / "run")]) == 2
    assert "which a checkpoint cannot hold" in capsys.readouterr().err
    assert not (tmp_path / "run" / "checkpoint").exists()

    monkeypatch.setattr(EngineSession, "_execute", lambda _, jobs: iter(()) if not list(jobs) else 1 / 0)
    assert icl.amplify(engine, task, method="function-vector", out=tmp_path / "run", **SMALL).data == run.data


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"method": "function-vector", "shots": 1}, "needs 2 shots"),
        ({"method": "function-vector", "heads": 19}, "the model has 18"),
        ({"method": "task-vector", "heads": 2}, "option of function-vector"),
        ({"method": "task-vector", "ps": 0.1}, "has no grid"),
    ],
)
def test_options_that_do_not_fit(engine, task, options, cause):
    with pytest.raises(ArgumentError, match=cause):
        icl.amplify(engine, task, **options)


def test_the_built_in_study_on_word_pairs(publishers_files, tmp_path, capsys):
    flags = (
        f"--model {make_speaker(tmp_path / 'speaker')} --data-dir {publishers_files} --out {tmp_path / 'out'}"
    )
    small = "--tasks antonym --train 3 --test 2 --shots 2 --seeds 0 --ps 0.1 --alphas 1.2 --json"
    assert main(["run", "vectors", *flags.split(), *small.split()]) == 0
    methods = {row["method"] for row in json.loads(capsys.readouterr().out)["results"]}
    assert methods == {None, "task-vector", "function-vector", "final-word", "attribution", "tuned"}


@pytest.mark.parametrize("family", ["olmo2", "gemma2"])
def test_all_of_a_layers_heads_write_what_its_attention_adds_to_the_residual(tmp_path, family):
    engine = icl.Engine.load(make_family(tmp_path, family), "cpu")
    layer, means = layers_of(load_reference(tmp_path))[1], engine.activations([[5, 6, 7]], "heads")[0]
    found = written_by_heads(engine, means, [(1, head) for head in range(engine.config.heads)])["vector"]
    assert distance(found, layer.post_attention_layernorm(layer.self_attn.o_proj(means[1])).detach()) < 1e-3
