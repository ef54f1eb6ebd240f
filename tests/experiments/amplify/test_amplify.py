"""The amplification experiment, with every row decoded again by transformers."""

import json
from dataclasses import replace
from itertools import chain, product
from unittest.mock import MagicMock

import pytest
from checkpoints import load_reference
from judging import gain_over_control, prompts_of
from speakers import (
    chat,
    factors,
    matches,
    reference_responses,
    top_gains,
    write_task,
)
from transformers import AutoTokenizer

import icl_engine as icl
from icl_engine.errors import ArgumentError, TaskError
from icl_engine.methods.options import AmplifyOptions
from icl_engine.methods.training import TrainingSet
from icl_engine.runtime.targets import answer_targets, gain_gradient
from icl_engine.tasks.demonstrations.choosing import choose_demonstrations, redrawn

ROWS = ["zero-shot", "few-shot", "amplified", "random"]
GRID = {"ps": [0.1, 0.4], "alphas": [1.2, 2.0]}
SCORED = ["final-word", "cgvst", "lape", "attribution", "random"]
METHODS = [*SCORED, "tuned", "distilled", "random-fixed"]


pytestmark = pytest.mark.usefixtures("no_charts")


@pytest.fixture(scope="module")
def respond(engine):
    model, tokenizer = load_reference(engine.name), AutoTokenizer.from_pretrained(engine.name)
    return lambda chats, gains=None: reference_responses(model, tokenizer, chats, gains)


@pytest.fixture(scope="module")
def task(tmp_path_factory):
    return icl.load_task(write_task(tmp_path_factory.mktemp("task")))


def amplify(engine, task, method, **options):
    return icl.amplify(engine, task, method=method, shots=2, **(GRID if method in SCORED else {}) | options)


@pytest.fixture(scope="module", params=METHODS)
def run(request, engine, task):
    return amplify(engine, task, request.param)


def chats(task, queries, shots=0, own=False):
    shown = choose_demonstrations(task, queries, "random", shots, 0)
    shown = redrawn(queries, shown, 0) if own else shown
    return [
        chat(query.text, *(text for x in each for text in (x.text, x.answers[0])))
        for query, each in zip(queries, shown, strict=True)
    ]


def said(run, row, group=""):
    return [r["response"] for r in run.responses if (r["condition"], r["group"]) == (row, group)]


def accuracy(responses, examples):
    return sum(matches(r, x.answers) for r, x in zip(responses, examples, strict=True)) / len(examples)


def flipped(example):
    return replace(example, answers=("no" if example.answers == ("yes",) else "yes",))


def test_each_row_and_its_factors(run, task, respond):
    zero_shot = chats(task, task.test)
    assert said(run, "zero-shot") == respond(zero_shot)
    assert said(run, "few-shot") == respond(chats(task, task.test, 2))
    assert said(run, "amplified") == respond(zero_shot, run.mask.gains)
    assert [row["condition"] for row in run.results] == list(run.accuracy) == [*ROWS, "retrieval", "combined"]
    for row in run.results:
        draws, responses = 5 if row["condition"] == "random" else 1, said(run, row["condition"])
        gold = [x.answers[0] for x in task.test] * draws
        expected = factors(gold, said(run, "zero-shot") * draws, responses, strict=True)
        assert {name: row[name] for name in expected} == pytest.approx(expected)
        assert run.accuracy[row["condition"]] == pytest.approx(accuracy(responses, task.test * draws))
        gain = row["label_space"] + row["format"] + row["discrimination"]
        assert gain == pytest.approx(row["gain"]) == row["accuracy"] - run.accuracy["zero-shot"]
        assert row["interval"][0] <= row["accuracy"] <= row["interval"][1] and row["n"] == 16
    zero, few, _, *_ = run.accuracy.values()
    assert few > zero and run.results[1]["gain_interval"][0] < 0 and run.gap_closed is None
    assert run.majority == 11 / 16


def test_the_mask_is_the_methods_own(run, engine, task, respond):
    answers, zero_shot = [x.answers for x in task.train], chats(task, task.train)
    labels = [row["labels_used"] for row in run.results]
    assert labels == [0, 2, {"distilled": 2, "random-fixed": 0}.get(run.method, 14), 0, 14, 14]
    if run.method == "random-fixed":
        assert run.mask.gains.equal(top_gains(icl.neuron_scores(engine, [], "random"), 0.25, 1.7))
    elif run.method in SCORED:
        prompts = (
            zero_shot if run.method == "attribution" else chats(task, task.train, 2, run.method == "cgvst")
        )
        scores = icl.neuron_scores(engine, prompts, run.method, answers)
        best = max(
            product(*GRID.values()),
            key=lambda cell: accuracy(respond(zero_shot, top_gains(scores, *cell)), task.train),
        )
        assert (run.p, run.alpha) == best and run.mask.gains.equal(top_gains(scores, *best))
    else:
        (shown,) = choose_demonstrations(task, task.test[:1], "random", 2, 0)
        rows = task.train if run.method == "tuned" else shown
        targets = answer_targets(engine, chats(task, rows), [x.answers for x in rows])
        before, after = (gain_gradient(engine, targets, gains)[0] for gains in (None, run.mask.gains))
        assert run.p is run.alpha is None and after < before
        assert run.data["masks"][0]["tuning"]["held_out_losses"][0] > 0


def test_cgvst_is_no_copy_of_final_word(engine, task):
    (shown,) = choose_demonstrations(task, task.test[:1], "random", 2, 0)
    rows = [x for x in task.train if x not in shown]
    shared = [icl.neuron_scores(engine, chats(task, rows, 2), method) for method in ("final-word", "cgvst")]
    assert shared[0].allclose(shared[1], rtol=0.01, atol=1e-3 * shared[0].mean())
    options = AmplifyOptions(method="cgvst", shots=2)
    own = icl.neuron_scores(engine, prompts_of(task, TrainingSet(task, rows, options).few_shot), "cgvst")
    assert not top_gains(own, 0.1, 2).equal(top_gains(shared[0], 0.1, 2))


def test_no_method_reads_the_test_rows(run, engine, task):
    other = tuple(replace(flipped(x), text=x.text[::-1]) for x in task.test[:3])
    assert amplify(engine, replace(task, test=other), run.method).mask.gains.equal(run.mask.gains)


@pytest.mark.parametrize("run", ["distilled"], indirect=True)
def test_distilled_reads_the_demonstrations_labels_alone(run, engine, task):
    (shown,) = choose_demonstrations(task, task.test[:1], "random", 2, 0)
    for changed, same in ((set(task.train) - set(shown), True), (set(shown), False)):
        train = tuple(flipped(x) if x in changed else x for x in task.train)
        assert (
            amplify(engine, replace(task, train=train), "distilled").mask.gains.equal(run.mask.gains) == same
        )


def test_the_scoring_options_reach_the_scores(engine, task):
    options = {"statistic": "abs-sum", "weight": "up"}
    run = amplify(engine, task, "final-word", search="race", **options)
    scores = icl.neuron_scores(engine, chats(task, task.train, 2), **options)
    assert run.mask.gains.equal(top_gains(scores, run.p, run.alpha))
    assert run.data["masks"][0]["grid"]["search"] == "race"


def test_the_random_row_has_the_same_gains_on_other_neurons(engine, task, respond, monkeypatch):
    monkeypatch.setattr(engine, "gains_of", spy := MagicMock(wraps=engine.gains_of))
    run = amplify(engine, task, "attribution", ps=[0.4], alphas=[2.0])
    controls = [mask.gains for (mask,), _ in spy.call_args_list if mask and mask.p is None]
    for control in controls:
        assert control.flatten().sort().values.equal(run.mask.gains.flatten().sort().values)
        assert 0.25 < (control[run.mask.gains > 1] > 1).float().mean() < 0.55
    draws = [respond(chats(task, task.test), control) for control in controls]
    assert said(run, "random") == list(chain(*draws)) and len(set(map(tuple, draws))) == 5
    assert len({tuple(said(run, row)[:16]) for row in ROWS}) == 4
    assert run.results[3]["seed_accuracies"] == [accuracy(draw, task.test) for draw in draws]
    assert run.versus_random == gain_over_control(task, task.test, [said(run, "amplified")], draws).as_json()
    assert "Random masks 5, scoring from" in " ".join(repr(run).split())


def test_train_and_test_limit_the_rows(engine, task):
    run = amplify(engine, task, "attribution", train=9, test=5)
    assert run.results[2]["labels_used"] == 9 and len(run.responses) == (7 + 5) * 5


def test_no_winner_and_open_answers(engine, task, respond):
    train = tuple(replace(x, answers=(f"never {i}",)) for i, x in enumerate(task.train))
    test = tuple(replace(x, answers=("never", "yes")) for x in task.test)
    run = amplify(engine, replace(task, kind="open", labels=(), train=train, test=test), "attribution")
    assert run.p is run.alpha is None and "no winner" in run.notes[0] and "no winner" in repr(run)
    assert said(run, "amplified") == said(run, "zero-shot") and (run.mask.gains == 1).all()
    fixed = top_gains(icl.neuron_scores(engine, [], "random"), 0.25, 1.7)
    assert said(run, "random")[:16] == respond(chats(task, test), fixed)
    for row in run.results:
        responses = said(run, row["condition"])
        assert (
            row["accuracy"] == pytest.approx(accuracy(responses, test * (len(responses) // 16)))
            and row["format"] is None
        )
        assert row["contains"] == sum("yes" in response for response in responses) / len(responses)


def grouped(task, categories):
    def regroup(examples):
        return tuple(replace(x, group=list(categories)[i % len(categories)]) for i, x in enumerate(examples))

    return replace(task, train=regroup(task.train), test=regroup(task.test), categories=categories)


def test_one_mask_for_each_category_and_results_for_each_subject(engine, task, respond, tmp_path):
    task = grouped(task, {"algebra": "STEM", "law": "social sciences", "optics": "STEM"})
    run = amplify(engine, task, "tuned", out=tmp_path)
    masks = {each["category"]: icl.Mask.load(tmp_path / each["file"]).gains for each in run.data["masks"]}
    assert not masks["STEM"].equal(masks["social sciences"])
    for subject, category in task.categories.items():
        test = [x for x in task.test if x.group == subject]
        responses = respond(chats(task, test), masks[category])
        assert said(run, "amplified", subject) == responses
        assert run.results[2]["groups"][subject]["accuracy"] == pytest.approx(accuracy(responses, test))
    law = {name: tuple(x for x in getattr(task, name) if x.group == "law") for name in ("train", "test")}
    assert (
        amplify(engine, replace(task, **law), "tuned")
        .masks["social sciences"]
        .gains.equal(masks["social sciences"])
    )


def test_categories_with_like_names_keep_their_own_mask_files(engine, task, tmp_path):
    run = amplify(engine, grouped(task, {"a": "C++", "b": "C--"}), "attribution", out=tmp_path)
    for each in run.data["masks"]:
        assert icl.Mask.load(tmp_path / each["file"]).gains.equal(run.masks[each["category"]].gains)


def test_the_run_folder_and_a_repeat_that_computes_nothing(engine, task, tmp_path, monkeypatch):
    run = amplify(engine, task, "final-word", out=tmp_path)
    assert json.loads((tmp_path / "results.json").read_text()) == run.data
    assert list(map(json.loads, (tmp_path / "responses.jsonl").read_text().splitlines())) == run.responses
    assert run.format_version == 1 and {"icl-engine", "torch", "transformers"} <= set(run.versions)
    assert {"model": engine.name, "method": "final-word", "shots": 2, **GRID}.items() <= run.config.items()
    mask = icl.Mask.load(tmp_path / "mask.safetensors")
    assert (mask.model, mask.method, mask.p, mask.alpha) == (engine.name, "final-word", run.p, run.alpha)
    assert mask.gains.equal(run.mask.gains) and mask.fingerprint == engine.checkpoint.fingerprint
    with monkeypatch.context() as patch:
        patch.setattr(engine, "computing", None)
        assert amplify(engine, task, "final-word", out=tmp_path).data == run.data
    other = amplify(engine, task, "attribution", out=tmp_path)
    written = [
        [x["response"] for x in each.responses] for each in (other, amplify(engine, task, "attribution"), run)
    ]
    assert written[0] == written[1] != written[2]


def test_a_method_with_no_grid_ignores_the_search_with_a_warning(engine, task):
    with pytest.warns(UserWarning, match="no grid.*race"):
        assert "ignored" in amplify(engine, task, "random-fixed", search="race").notes[0]


@pytest.mark.parametrize(
    ("changes", "options", "error", "named"),
    [
        ({"kind": "spans"}, {}, TaskError, "exact match"),
        ({"kind": "generation"}, {}, TaskError, "exact match"),
        ({"train": ()}, {}, TaskError, "empty"),
        ({"test": ()}, {}, TaskError, "empty"),
        ({}, {"shots": 14}, TaskError, "14 shots.*has 13"),
        ({}, {"shots": 0}, ArgumentError, "shots"),
        ({}, {"train": 1}, ArgumentError, "train"),
        ({}, {"method": "best"}, ArgumentError, "method"),
        ({}, {"method": "tuned", "ps": [0.1]}, ArgumentError, "no grid"),
        ({}, {"method": "attribution", "weight": "up"}, ArgumentError, "weight"),
    ],
)
def test_bad_input_leaves_no_folder(engine, task, tmp_path, changes, options, error, named):
    with pytest.raises(error, match=named):
        icl.amplify(engine, replace(task, **changes), out=tmp_path / "run", **options)
    assert not list(tmp_path.iterdir())
