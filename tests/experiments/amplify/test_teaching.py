"""What `tuned` and `distilled` learn from, and what they may not read."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from scripted import gold, numbered_task

import icl_engine as icl
from icl_engine.cli.main import main
from icl_engine.errors import ModelError
from icl_engine.execution.local.session import EngineSession
from icl_engine.execution.session import Answer
from icl_engine.experiments.study.file import Amplify
from icl_engine.methods import teaching
from icl_engine.methods.tuning import Tuning
from icl_engine.tasks.demonstrations.retrieval import Retriever

pytestmark = pytest.mark.filterwarnings("ignore")
MANY = numbered_task(list("abcdefghijklmnopq"), train=600, test=2)
TWO = numbered_task(("yes", "no"), train=300, test=2)
MISLED = {}  # by row: a factor on few-shot's lean towards the right label


def number(text):
    return int(str(text).rpartition("row ")[2].partition(".")[0])


@pytest.fixture
def taught(tiny_engine, monkeypatch):
    """A run, and its examples and extra examples as (row number, label). Few-shot leans far towards the first label."""

    def answer(ask):
        sure = number(ask.prompt) / 1000 * MISLED.get(number(ask.prompt), 1)
        logprobs = [sure * (x == gold(TWO, ask.prompt)) + 5 * (x == "yes") for x in ask.labels]
        return Answer("yes", "stop", 1, 1, label_logprobs=logprobs)

    def run(task, **options):
        def tune(session, examples, seed, extra, share):
            for some in (examples, extra) if share == 1 else ():  # and not for a fold
                seen.append(
                    [(number(tiny_engine.tokenizer.decode(x.target.tokens.tolist())), x.label) for x in some]
                )
            return Tuning(torch.ones(3, 106), 1, [])

        seen = []
        monkeypatch.setattr(teaching, "tune", tune)
        return icl.amplify(tiny_engine, task, **{"shots": 2, "train": 48, "reading": "free"} | options), *seen

    monkeypatch.setattr(EngineSession, "answer", lambda _, asks, stage: list(map(answer, asks)))
    monkeypatch.setattr(
        Retriever, "embed", lambda _, texts: np.eye(17, dtype="f")[[number(x) % 17 for x in texts]]
    )
    return run


def test_embeddings_label_further_inputs_where_labels_are_many(taught):
    run, examples, extra = taught(MANY)
    assert (len(examples), len(extra)) == (48, 340) and not {*examples} & {*extra}
    assert all(label == MANY.labels[row % 17] for row, label in extra)
    assert run.data["masks"][0]["tuning"]["unlabelled_rows"] == 340 and run.results[2]["labels_used"] == 48
    assert "with 340 unlabelled inputs" in " ".join(repr(run).split())
    held_out = {number(run.recipe.rows[row].text) for row in run.recipe.held_out}
    assert len(held_out) == 200 and not held_out & {row for row, _ in examples + extra}

    read = {row for row, _ in examples}
    spoiled = [x if number(x.text) in read else replace(x, answers=("a",)) for x in MANY.train]
    assert taught(replace(MANY, train=spoiled))[2] == extra
    assert taught(MANY, unlabelled=0)[2] == taught(TWO)[2] == [] and len(taught(TWO, unlabelled=7)[2]) == 7
    assert list(map(len, taught(MANY, train="auto")[1:])) == [340, 0]  # the table's own labels are better


def test_without_the_encoder_the_mask_learns_from_its_rows_and_says_so(taught, monkeypatch):
    def embed(*_):
        raise ModelError("no network")

    monkeypatch.setattr(Retriever, "embed", embed)
    run, examples, extra = taught(MANY)
    assert (len(examples), extra) == (48, []) and any("no unlabelled input" in note for note in run.notes)


def test_distilled_learns_the_surer_half_of_calibrated_few_shot(taught, monkeypatch):
    def embed(_, texts):  # by label, and then by number
        angles = np.array([number(x) % 2 + number(x) / 1000 for x in texts], "f")
        return np.stack([np.cos(angles), np.sin(angles)], 1)

    monkeypatch.setattr(Retriever, "embed", embed)
    run, examples, _ = taught(TWO, method="distilled")
    assert 72 <= len(examples) <= 75 and all(label == TWO.labels[row % 2] for row, label in examples)
    assert min(row for row, _ in examples[2:]) > 100 and run.results[2]["labels_used"] == 2
    shown = {row for row, _ in examples[:2]}
    spoiled = [x if number(x.text) in shown else replace(x, answers=("no",)) for x in TWO.train]
    assert taught(replace(TWO, train=spoiled), method="distilled")[1] == examples

    # Where few-shot is wrong about a lone input, its neighbours put it right.
    lone, label = examples[2]
    monkeypatch.setitem(MISLED, lone, -0.5)
    monkeypatch.setattr(teaching, "SUREST_SHARE", 1)
    assert dict(taught(TWO, method="distilled")[1])[lone] == label
    monkeypatch.setattr(teaching, "LEAST_FOR_NEIGHBOURS", 1000)
    assert dict(taught(TWO, method="distilled")[1])[lone] != label


def test_the_option_is_refused_where_nothing_reads_it(taught, capsys):
    with pytest.raises(icl.Error, match="no labels"):
        taught(replace(TWO, kind="open", labels=()), unlabelled=5)
    assert main(["amplify", "--method", "lape", "--unlabelled", "5"]) == 2
    assert "an option of tuned and distilled" in capsys.readouterr().err
    study = Amplify.model_validate({"methods": ["tuned", "lape"], "unlabelled": "all"})
    assert [each.unlabelled for each in study.options(0)] == [None, "auto"]


@pytest.mark.parametrize("method", ["tuned", "distilled"])
def test_a_row_that_is_not_needed_may_be_too_long(taught, own_calibrations, tiny_engine, method):
    needed = {number(row.text) for row in taught(TWO, method=method)[0].recipe.rows[:60]}
    too_long = [i for i in range(300) if i not in needed][::8]
    rows = [replace(x, text="a " * 2100 + x.text) if i in too_long else x for i, x in enumerate(TWO.train)]
    run, examples, extra = taught(replace(TWO, train=rows), method=method, unlabelled=None)
    assert run.data["masks"][0]["tuning"]["unlabelled_rows"] > 90 and not set(too_long) & set(
        dict(examples + extra)
    )
    assert run.predict(["row 1."], "amplified", model=tiny_engine, confidence=False)[0].label in TWO.labels
