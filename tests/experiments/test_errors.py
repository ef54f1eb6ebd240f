"""Seeing where a run goes wrong."""

from html import unescape

import pytest
from scripted import Scripted

import icl_engine as icl
from icl_engine.execution.local.session import EngineSession
from icl_engine.execution.session import Answer

LABELS = ("bills", "cards", "<b>loans</b>")
pytestmark = pytest.mark.filterwarnings("ignore")


def number(prompt):
    return int(str(prompt).rpartition("row ")[2].partition(".")[0])


@pytest.fixture
def task(tmp_path):
    """Row `i` is on line `i + 2` of its file."""
    for name, first in (("old", 100), ("new", 0)):
        rows = "".join(f"row {i}.,{LABELS[i % 3]}\n" for i in range(first, first + 12))
        (tmp_path / f"{name}.csv").write_text("text,label\n" + rows)
    return icl.load_task(tmp_path / "old.csv", input="text", answer="label", test_file=tmp_path / "new.csv")


def test_a_mask_that_never_gives_a_label(task, tiny_engine, monkeypatch, tmp_path):
    def answer(ask):  # loans are taken for bills, the more surely the later the row
        given = "bills" if number(ask.prompt) % 3 != 1 else "cards"
        logprobs = [0.0 if label == given else -1 - number(ask.prompt) / 4 for label in ask.labels]
        return Answer("hm" if number(ask.prompt) == 0 else given, "stop", 1, 1, label_logprobs=logprobs)

    monkeypatch.setattr(EngineSession, "answer", lambda _, asks, stage: list(map(answer, asks)))
    run = icl.amplify(tiny_engine, task, method="random-fixed", shots=1, out=tmp_path / "run")
    free, ranked, _ = (each for each in run.errors if each["condition"] == "amplified")
    assert {x["label"]: x["recall"] for x in free["labels"]} == dict(zip(LABELS, (0.75, 1, 0), strict=True))
    assert free["macro_f1"] == pytest.approx((6 / 11 + 1) / 3) and ranked["macro_f1"] == pytest.approx(
        (2 / 3 + 1) / 3
    )
    assert [x["place"] for x in free["mistakes"]] == [f"new.csv, line {i + 2}" for i in (11, 8, 5, 2, 0)]
    page = (tmp_path / "run/report.html").read_text("utf-8")
    assert "<b>loans" not in page and "Confusion matrix under amplified" in page
    for shown in (" ".join(repr(icl.load_run(tmp_path / "run")).split()), unescape(page)):
        assert "never predicted: <b>loans</b>" in shown and "new.csv, line 13" in shown and "51.5" in shown


def test_seeds_are_pooled(task):
    run = icl.compare(Scripted(lambda _: "It is cards."), task, settings="icl", shots=1, seeds=[0, 1])
    (errors,) = (each for each in run.errors if each["condition"] != "zero-shot")
    assert [x["taken_for"] for x in errors["labels"]] == [{"cards": 8}] * 3
    assert errors["macro_f1"] == pytest.approx(0.5 / 3) and len(errors["mistakes"]) == 8
