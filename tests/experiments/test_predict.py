"""`run.predict` and `run.prompt`: a run's own answers, for new texts."""

import json
import pickle
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from checkpoints import make_checkpoint
from scripted import Scripted, gold, numbered_task, script_engines
from speakers import sentences, skip_charts, write_task

import icl_engine as icl
from icl_engine.methods import finders
from icl_engine.predict import predictor as prediction

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.usefixtures("no_charts", "own_calibrations")]
NUMBERED = numbered_task(("yes", "no"), train=60, test=6)


@pytest.fixture(scope="module")
def task(tmp_path_factory):
    return icl.load_task(write_task(tmp_path_factory.mktemp("task"), train=50, test=8))


@pytest.fixture(scope="module")
def run(engine, task, tmp_path_factory):
    """From a folder that was moved, and has lost its store."""
    folder = tmp_path_factory.mktemp("runs")
    with pytest.MonkeyPatch.context() as patch:
        skip_charts(patch)
        icl.amplify(engine, task, train=10, shots=2, out=folder / "here")
    (folder / "here/store.sqlite").unlink()
    return icl.load_run(shutil.move(folder / "here", folder / "there"))


def recorded(run, name):
    condition, _, reading = name.partition(", ")
    own = [x for x in run.responses if x["condition"] == condition and not x["seed"]]
    return [x[reading or "ranked"]["label"] if "ranked" in x else x["label"] for x in own]


@pytest.mark.parametrize(
    "name",
    [
        "zero-shot",
        "few-shot",
        "few-shot, calibrated",
        "amplified",
        "random",
        "retrieval, calibrated",
        "embeddings",
        "combined",
        "combined, calibrated",
    ],
)
def test_each_row_of_amplify_gives_the_runs_labels(run, task, name):
    found = run.predict([x.text for x in task.test], name)
    assert [x.label for x in found] == recorded(run, name)
    assert all({x.label, x.runner_up} == set(task.labels) and 0 < x.confidence < 1 for x in found)


@pytest.mark.parametrize("placement", ["system", "plain"])
def test_each_condition_of_decompose_gets_the_runs_prompts(engine, task, monkeypatch, placement):
    asked = script_engines(monkeypatch, lambda _: "yes")
    settings, demos = ["di", "icl", "wrong-labels", "di+icl"], ["random", "retrieval", "homo-random"]
    run = icl.compare(
        engine, task, settings=settings, demos=demos, shots=2, seeds=[3, 4], placement=placement
    )
    first = {ask.name.rpartition(", ")[2]: ask.prompt for ask in reversed(asked["Answering"])}
    assert len(first) == 11
    for name, prompt in first.items():
        if "homo" in name:
            with pytest.raises(icl.Error, match="gold label"):
                run.prompt("a", name)
        else:
            assert run.prompt(f" {task.test[0].text}\n", name) == prompt
    assert run.predict(["a"], "wrong-labels retrieval 2-shot")[0].label == "yes"
    with pytest.raises(icl.Error, match="no single condition 'icl'; choose from: zero-shot; di;"):
        run.predict(["a"], "icl")


def test_the_prompt_and_the_mask_give_the_runs_responses(run, task, engine):
    made = engine.generate([run.prompt(x.text) for x in task.test], mask=run.mask)
    assert [x.text for x in made] == [x["response"] for x in run.responses if x["condition"] == "amplified"]


def test_empty_and_unsure_texts_get_no_label(run):
    texts = sentences(8, seed=7)
    found = run.predict(texts)
    assert (
        run.predict(pd.Series(["", None, " \n", texts[0]], dtype="string")) == [(None,) * 3] * 3 + found[:1]
    )
    assert run.predict([]) == [] and run.predict([np.nan]) == [(None,) * 3]
    least = max(x.confidence for x in found)
    assert run.predict(texts, min_confidence=least) == [
        x if x.confidence == least else x._replace(label=None) for x in found
    ]
    assert run.predict(texts, min_confidence=1) == [x._replace(label=None) for x in found]
    assert pickle.loads(pickle.dumps(run)).predict(texts) == found


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"texts": "one"}, "must be a list"),
        ({"texts": pd.DataFrame({"text": ["a"]})}, "one column of a table"),
        ({"texts": [["a"]]}, "text 0"),
        ({"min_confidence": 80}, "from 0 to 1"),
        ({"min_confidence": 0.5, "confidence": False}, "turned off"),
        ({"condition": "majority"}, "gold labels"),
        ({"condition": "amplfied"}, "choose from"),
    ],
)
def test_bad_input_is_named(run, arguments, cause):
    with pytest.raises(icl.Error, match=cause):
        run.predict(**{"texts": ["a"]} | arguments)


def test_a_model_that_moved_is_named_again(engine, task, tmp_path):
    shutil.copytree(engine.name, tmp_path / "model")
    run = icl.amplify(tmp_path / "model", task, method="random-fixed", train=4, test=2, reading="free")
    shutil.move(tmp_path / "model", tmp_path / "moved")
    with pytest.raises(icl.Error, match="say where it is with --model"):
        run.predict(["a"], "amplified")
    assert run.predict(["a"], "amplified", model=tmp_path / "moved") == run.predict(
        ["a"], "amplified", model=engine
    )
    other = make_checkpoint(tmp_path / "other", seed=1)
    for condition in ("amplified", "zero-shot"):
        with pytest.raises(icl.Error, match=r"another model.*differs in its weights\."):
            run.predict(["a"], condition, model=other)


def test_a_text_that_the_model_cannot_take_is_named_and_the_others_are_labelled(run):
    with pytest.warns(UserWarning) as said:
        found = run.predict(["a", "b " * 3000, "the film", "\ufdd0"], "combined")
    first, second = run.predict(["a", "the film"], "combined")
    assert found == [first, (None,) * 3, second, (None,) * 3]
    assert all(any(x in str(each.message) for each in said) for x in ("text 1: it has", "text 3: a message"))


@pytest.mark.parametrize("train", [12, None])
def test_a_run_with_no_calibration_gets_one_on_rows_that_the_mask_has_not_learned_from(
    engine, monkeypatch, train
):
    asked = script_engines(monkeypatch, lambda ask: gold(NUMBERED, ask.prompt))
    run = icl.amplify(
        engine, NUMBERED, train=train, shots=1, reading="free", method="attribution", ps=0.1, alphas=2
    )
    assert run.predict(["row 900."], "amplified", model=engine)[0].confidence > 0.9
    assert "Calibrating confidence" not in asked  # the run has done it
    run, way = (
        replace(run, recipe=run.recipe.model_copy(update={"calibrations": {}})),
        run.recipe.ways["amplified"],
    )
    assert run.predict(["row 900."], "amplified", model=engine, confidence=False) == [("yes", None, "no")]
    assert "Calibrating confidence" not in asked
    learned = {run.mask: {run.recipe.rows[row].text for row in way.fitted}}

    def find(session, training, others):
        found = prediction.controls(session, None, len(learned), None)[0]
        learned[found] = {row.text for row in training.rows}
        return finders.Found(found)

    monkeypatch.setattr(finders, "find", find)
    assert run.predict(["row 900."], "amplified", model=engine)[0].confidence > 0.9
    texts = [(ask.intervention, ask.prompt[-1]["content"]) for ask in asked.pop("Calibrating confidence")]
    assert len(texts) == (48 if train else 60) and len(learned) == (1 if train else 4)
    assert all(
        text not in learned[mask] and text not in [x.text for x in NUMBERED.test] for mask, text in texts
    )
    replace(run).predict(["row 901."], "amplified", model=engine)
    assert "Calibrating confidence" not in asked  # it was cached


@pytest.mark.parametrize("name", [None, "amplified", "embeddings", "combined", "few-shot, calibrated"])
def test_probabilities_agree_with_predict(run, task, name):
    texts = pd.Series([x.text for x in task.test] + [" "], index=range(5, 14))
    table, found = run.probabilities(texts, name), run.predict(texts, name)[:-1]
    assert (
        list(table) == list(task.labels)
        and list(table.index) == list(texts.index)
        and table.loc[13].isna().all()
    )
    table = table.dropna()
    assert table.idxmax(axis=1).tolist() == [x.label for x in found] and np.allclose(table.sum(axis=1), 1)
    assert table.max(axis=1).tolist() == pytest.approx([max(x.confidence, 0.5) for x in found], abs=1e-3)
    assert run.predict(texts, name, confidence=False)[:-1] == [x._replace(confidence=None) for x in found]


def test_uncalibrated_probabilities_are_those_of_the_test(run, task):
    table = run.probabilities([x.text for x in task.test], "combined", confidence=False)
    tested = [x["ranked"]["probabilities"] for x in run.responses if x["condition"] == "combined"]
    assert np.allclose(table, pd.DataFrame(tested), atol=1e-4) and run.probabilities([]).shape == (0, 2)


def test_an_open_task_gets_the_written_answer(engine, task):
    run = icl.compare(
        engine, replace(task, kind="open", labels=()), settings="icl", shots=1, seeds=0, placement="turns"
    )
    written = [x["response"].strip() or None for x in run.responses if x["condition"] != "zero-shot"]
    assert run.predict([x.text for x in task.test]) == [(text, None, None) for text in written] and any(
        written
    )
    with pytest.raises(icl.Error, match="only labels have a confidence"):
        run.predict(["a"], min_confidence=0.5)
    with pytest.raises(icl.Error, match="probabilities need a task with labels"):
        run.probabilities(["a"])


def test_each_group_has_its_own_mask(engine, task):
    train, test = (
        [replace(x, group="ab"[i % 2]) for i, x in enumerate(rows)] for rows in (task.train, task.test)
    )
    run = icl.amplify(engine, replace(task, train=train, test=test), train=4, shots=1)
    found = run.predict([x.text for x in test], "amplified", groups=[x.group for x in test])
    assert [x.label for x in found] == recorded(run, "amplified")
    for groups, cause in ((None, "needs one"), (["c"], "no group 'c'"), ([], "0 groups for 1 texts")):
        with pytest.raises(icl.Error, match=cause):
            run.predict(["a"], groups=groups)


def test_a_remote_run_is_asked_only_where_the_caller_says():
    model = Scripted(
        lambda text: "Who knows?" if text.endswith("99.\nLabel:") else f"{gold(NUMBERED, text)}!"
    )
    run = icl.compare(model, NUMBERED, settings="icl", shots=2, seeds=0)
    with pytest.raises(icl.Error, match="--api-base"):
        run.predict(["row 70."])
    sure = pytest.approx(59 / 60, abs=1e-4)  # 58 rows are no demonstration, and all are right
    assert run.predict(["row 70.", "row 99."], model=model) == [("yes", sure, None), (None, None, None)]
    with pytest.raises(icl.Error, match="has no probabilities"):
        run.probabilities(["row 70."], model=model)


def test_a_released_folder_predicts_what_it_can():
    folder = Path(__file__).parents[1] / "release/0.1.0"
    engine = folder.with_name("0.8.0") / "speaker"
    run = icl.load_run(folder / "tuned")
    with pytest.warns(UserWarning, match="its test rows calibrate"):
        assert run.predict(["the film"], model=engine)[0].label in ("yes", "no")
    for name, condition in (("tuned", "few-shot"), ("decompose", None)):
        with pytest.raises(icl.Error, match="run its command again"):
            icl.load_run(folder / name).predict(["a"], condition)
    with pytest.raises(icl.Error, match="a study"):
        icl.load_run(folder / "study").predict(["a"])


@pytest.mark.parametrize(
    ("change", "cause"), [({"format_version": 2}, "upgrade"), ({"rows": []}, "a row is missing")]
)
def test_a_bad_recipe_is_refused(run, tmp_path, change, cause):
    run.save(tmp_path)
    (tmp_path / "recipe.json").write_text(json.dumps(run.recipe.as_json() | change))
    with pytest.raises(icl.Error, match=cause):
        icl.load_run(tmp_path)
