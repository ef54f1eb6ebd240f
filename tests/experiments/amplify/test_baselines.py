"""What a mask is set against: retrieval, embeddings, the commonest answer, and the strongest of all."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from checkpoints import make_checkpoint
from scripted import gold, numbered_task
from speakers import write_task

import icl_engine as icl
from icl_engine.cli.main import main
from icl_engine.errors import ModelError
from icl_engine.execution.local.session import EngineSession
from icl_engine.execution.session import Answer
from icl_engine.report.findings.run import finding
from icl_engine.scoring.intervals import paired_interval
from icl_engine.tasks.demonstrations.retrieval import Retriever

pytestmark = pytest.mark.filterwarnings("ignore:.*hold no label")
TASK = numbered_task(("yes", "no"), train=12, test=40)


def number(text):
    return int(str(text).rpartition("row ")[2].partition(".")[0])


def encode_by(monkeypatch, feature):
    """Rows are near each other if `feature` of their number is the same, out of 4."""
    monkeypatch.setattr(
        Retriever, "embed", lambda _, texts: np.eye(4, dtype="float32")[[feature(number(x)) for x in texts]]
    )


@pytest.fixture
def scripted(monkeypatch, tiny_engine):
    """`knows(row, reading, number)` says where the model is right. Its ranking has no bias to calibrate."""

    def run(knows, task=TASK, **options):
        def answer(ask):
            row, right = ask.name.rpartition(", ")[2], gold(task, ask.prompt)
            wrong = "yes" if right == "no" else "no"
            free, ranked = (right if knows(row, x, number(ask.prompt)) else wrong for x in ("free", "ranked"))
            asked.append(ask)
            return Answer(free, "stop", 1, 1, label_logprobs=[float(x == ranked) for x in ask.labels])

        monkeypatch.setattr(EngineSession, "answer", lambda _, asks, stage: list(map(answer, asks)))
        return icl.amplify(tiny_engine, task, method="random-fixed", shots=2, **options)

    run.asked = asked = []
    encode_by(monkeypatch, lambda _: 0)
    return run


@pytest.mark.parametrize(
    ("wrong", "verdict"),
    [
        (0, "beats {}:"),
        (8, "is not clearly better than {}:"),
        (11, "is behind {}, but that could be chance:"),
        (22, "loses to {}:"),
    ],
)
def test_the_opening_sentence_follows_the_paired_interval(scripted, wrong, verdict):
    def knows(row, reading, n):
        if row == "amplified":
            return n >= 12 + wrong
        return row == "few-shot" and reading == "ranked" and n not in range(12, 22)

    run, before, after = scripted(knows), [0] * 10 + [1] * 30, [0] * wrong + [1] * (40 - wrong)
    assert run.versus_baseline == {
        "condition": "few-shot",
        "reading": "calibrated",
        "accuracy": 0.75,
        "gain": pytest.approx((10 - wrong) / 40),
        "gain_interval": pytest.approx(list(paired_interval(before, after))),
    }
    opening = finding(run.record)[0]
    rival = "the strongest baseline, 2-shot read by calibrated likelihood, at 75.0%"
    assert f"and {verdict.format(rival)}" in opening
    assert "95% interval" in opening and " ".join(repr(run).split()).startswith(opening)


def test_a_baselines_reading_is_chosen_on_training_rows(scripted):
    def knows(row, reading, n):
        """Its ranking fails on the training rows, and is the better on the test rows."""
        return row == "few-shot" and (n >= 12 if reading == "ranked" else n < 42)

    run = scripted(knows)
    assert run.results[1]["training_accuracy"] == {"free": 1, "ranked": 0, "calibrated": 0}
    assert (run.ranked["few-shot"], run.versus_baseline["reading"], run.versus_baseline["accuracy"]) == (
        1,
        "free",
        0.75,
    )


def test_retrieval_and_embeddings_have_the_masks_rows_and_no_others(scripted, monkeypatch):
    encode_by(monkeypatch, lambda n: n % 2)
    run = scripted(lambda *_: False, train=8)
    assert run.baselines == {"embeddings": 1, "majority": 0.5}
    assert "loses to the strongest baseline, a classifier on sentence embeddings" in finding(run.record)[0]
    retrieved = [
        [number(x["content"]) for x in ask.prompt[1::2]] for ask in scripted.asked if "retrieval" in ask.name
    ]
    assert len(retrieved) >= 40 + 8  # the test rows, those that calibrate, and then the held-out ones
    assert all(len(set(shown)) == 3 and len({n % 2 for n in shown}) == 1 for shown in retrieved)
    assert {n for shown in retrieved for n in shown[:2]} <= {shown[2] for shown in retrieved[40:48]}

    frame = run.to_pandas().set_index("condition")
    assert frame.labels_used.to_dict() == {
        "zero-shot": 0, "few-shot": 2, "amplified": 0, "random": 0, "retrieval": 8, "combined": 12, "embeddings": 8,
        "majority": 0,
    }  # fmt: skip
    assert (
        frame.calibrated.dropna().to_dict() == run.calibrated
        and frame.ranked.dropna().to_dict() == run.ranked
    )
    assert tuple(frame.loc["amplified", ["strongest_baseline", "versus_baseline"]]) == ("embeddings", -1)

    flipped = tuple(replace(x, answers=("no" if x.answers == ("yes",) else "yes",)) for x in TASK.test)
    assert scripted(lambda *_: False, replace(TASK, test=flipped)).baselines["embeddings"] == 0


def test_under_free_reading_alone_only_combined_ranks_a_test_row(scripted):
    run = scripted(lambda *_: False, reading="free")
    assert run.ranked is run.calibrated is None and run.versus_baseline["condition"] in run.baselines
    ranking = {
        ask.name.rpartition(", ")[2] for ask in scripted.asked if ask.labels and ask.name.startswith("test")
    }
    assert ranking == {"combined"}


def test_a_run_goes_on_without_the_default_encoder_but_not_without_a_named_one(scripted, monkeypatch):
    def fail(retriever, texts):
        raise ModelError(f"cannot load the encoder {retriever.encoder}")

    monkeypatch.setattr(Retriever, "embed", fail)
    with pytest.warns(match="retrieval, embeddings and combined are left out: cannot load"):
        run = scripted(lambda *_: False)
    assert list(run.baselines) == ["majority"] and "retrieval" not in run.accuracy and "left out" in repr(run)
    with pytest.raises(icl.Error, match="encoder mine"):
        scripted(lambda *_: False, encoder="mine")


def test_retrieved_prompts_that_do_not_fit_leave_that_row_out(tmp_path, monkeypatch):
    engine = icl.Engine.load(make_checkpoint(tmp_path, max_position_embeddings=150), "cpu")
    task = numbered_task(("yes", "no"), train=12, test=2)
    train = tuple(replace(x, text="é" * 30 + x.text) if number(x.text) == 3 else x for x in task.train)
    test = tuple(replace(x, text="é" * 30 + x.text) for x in task.test)
    encode_by(monkeypatch, lambda n: int(n in (3, 12, 13)))
    with pytest.warns(match="retrieval is left out: test example 0"):
        run = icl.amplify(
            engine, replace(task, train=train, test=test), method="random-fixed", shots=1, max_new_tokens=2
        )
    assert "retrieval" not in run.accuracy and "embeddings" in run.baselines


def test_a_study_pools_every_reading_and_baseline(engine, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(write_task(tmp_path, test=6).parent)
    study = {
        "tasks": ["films.yaml"],
        "models": [engine.name],
        "decompose": {"shots": 1, "seeds": 0, "placement": "turns"},
    }
    study["amplify"] = {"methods": "random-fixed", "seeds": [0, 1], "shots": 2, "train": 6}
    Path("study.yaml").write_text(json.dumps(study))
    assert main(["run", "study.yaml", "--out", "out", "--reading", "free,ranked,calibrated"]) == 0
    shown, found = capsys.readouterr().out, icl.load_run("out")
    runs = [icl.load_run(f"out/{each['folder']}") for each in found.runs[:2]]
    rows = {row["row"]: row for row in found.results if row["experiment"] == "amplify"}
    for name in runs[0].accuracy:
        for reading in ("ranked", "calibrated"):
            assert rows[name]["readings"][reading]["accuracy"] == pytest.approx(
                np.mean([x[reading][name] for x in runs])
            )
    assert rows["embeddings"]["accuracy"] == pytest.approx(np.mean([x.baselines["embeddings"] for x in runs]))
    versus, frame = rows["amplified"]["versus_baseline"], found.to_pandas()
    rivals = frame[(frame.experiment == "amplify") & frame.method.isna()].to_dict("records")
    assert versus["accuracy"] == max(x.get(x["chosen_reading"], x["accuracy"]) for x in rivals)
    assert versus["gain"] == pytest.approx(rows["amplified"]["accuracy"] - versus["accuracy"])
    means = [(x["condition"], x["reading"]) for x in found.summary if x["experiment"] == "decompose"]
    assert len(set(means)) == len(means) == 6
    unwrapped = " ".join(shown.split())  # titles hold the model's folder, so where they wrap varies
    for text in (unwrapped, Path("out/report.html").read_text()):
        assert all(
            x in text
            for x in ("strongest baseline", "in each reading", "retrieval k=2, ranked", "embeddings")
        )
