"""The page shows what its finding names, says why, and explains the terms that it shows and no others."""

import json
from dataclasses import replace

import numpy as np
import pytest
from scripted import Scripted, gold, numbered_task

import icl_engine as icl
from icl_engine.choices import READINGS
from icl_engine.execution.local.session import EngineSession
from icl_engine.execution.session import Answer
from icl_engine.report.tables.run import cell_tie, layer_tie
from icl_engine.report.terminal import results_text
from icl_engine.results.folder import read_results
from icl_engine.results.run import VectorRecord
from icl_engine.scoring.label_errors import excerpt
from icl_engine.tasks.demonstrations.retrieval import Retriever

pytestmark = pytest.mark.filterwarnings("ignore")
TASK = numbered_task(("yes", "no"), train=8, test=6)


def terms(page, section="main"):
    return set(page.locator(f"{section} aside dt").all_text_contents())


def in_terminal(folder):
    return " ".join(results_text(read_results(folder)).split())


def test_the_first_chart_and_table_have_the_headlines_baseline(
    tab, drawn, tiny_engine, monkeypatch, tmp_path
):
    def answer(ask):
        """No response is a label, and only few-shot ranks the labels well."""
        best = gold(TASK, ask.prompt) if ask.name.endswith("few-shot") else "yes"
        return Answer("Hm.", "stop", 1, 1, label_logprobs=[float(x == best) for x in ask.labels])

    monkeypatch.setattr(EngineSession, "answer", lambda _, asks, stage: list(map(answer, asks)))
    monkeypatch.setattr(Retriever, "embed", lambda _, texts: np.ones((len(texts), 1), "float32"))
    icl.amplify(tiny_engine, TASK, method="random-fixed", shots=2, out=tmp_path)
    tab.goto((tmp_path / "report.html").as_uri())
    assert "2-shot read by calibrated likelihood, at 100.0%" in tab.inner_text("h1")
    rows = [row.split("\t") for row in tab.locator("#accuracy tbody tr").all_inner_texts()]
    assert rows[1][0] == "few-shot" and rows[2][:3] == ["few-shot, calibrated", "100.0 [61.0, 100.0]", "-"]
    bars = zip(drawn[0].get_yticklabels(), drawn[0].containers[-1].datavalues, strict=True)
    assert {name.get_text(): value for name, value in bars}["few-shot, calibrated"] == 100
    assert "few-shot, calibrated 100.0 [61.0, 100.0]" in in_terminal(tmp_path)
    assert [tab.inner_text(f"#{x}-name") for x in ("before", "after")] == [
        "few-shot, calibrated",
        "amplified",
    ]

    assert terms(tab) & set(READINGS) == {"free", "ranked", "calibrated"}
    assert terms(tab, "#the-errors") == {"Support", "Recall", "Precision", "Macro-F1", "(no label)"}
    assert terms(tab, "#predictions") == {"Held-out", "--min-confidence"}
    for text in (tab.inner_text("main"), in_terminal(tmp_path)):
        assert "The first mistakes" in text and "would sort them" not in text
        assert "On those rows it ties with few-shot" in text


@pytest.mark.parametrize("readings", [["free"], ["free", "ranked"], ["free", "contextual", "channel"]])
def test_decompose_explains_and_advises_by_the_readings_that_it_has(
    tab, drawn, tiny_engine, tmp_path, readings
):
    options = {"settings": "random-labels", "demos": "bm25", "shots": 1, "seeds": 0, "placement": "turns"}
    icl.compare(tiny_engine, TASK, reading=readings, max_new_tokens=2, out=tmp_path, **options)
    tab.goto((tmp_path / "report.html").as_uri())
    assert terms(tab) & set(READINGS) == (set(readings) if readings[1:] else set())
    assert terms(tab, "#copying-the-demonstrations") == {"Vote", "Lead"}
    assert {"random-labels", "bm25"} <= terms(tab, "#accuracy")
    placement = tab.locator("aside dt:text-is('Placement') + dd").inner_text()
    assert "With turns" in placement and "With system" not in placement
    for text in (tab.inner_text("main"), in_terminal(tmp_path)):
        assert ("would sort them" in text) == ("add --reading" in text) == (readings == ["free"])


def test_no_term_is_explained_for_a_column_that_is_absent(visit, script, drawn):
    page = visit(script.decompose("rw", {}))
    assert terms(page) == {"zero-shot", "Accuracy", "95% interval", "n", "Backend", "ISIF"}
    page = visit(script.decompose("oo", {("icl", "random", 5): ["rw", "r-"]}, name="seeds"))
    assert terms(page, "#the-spread") == {"Seeds"} and {"Gain", "Missing"} <= terms(page, "#accuracy")
    assert not {"Both ISIF", "R2R, W2W, W2R, R2W", "Cut", "Placement"} & terms(page)


def test_a_mistake_has_the_number_of_its_example_and_ends_between_words(visit, drawn, tmp_path):
    def worded(example):
        return replace(example, text=f"{example.text} " + "unmistakable " * 30, place="my.csv, line 99")

    test = tuple(map(worded, TASK.test))
    for name, rows in (("a", test), ("b", test[::-1])):
        options = {"settings": "zero-shot", "placement": "user", "out": tmp_path / name}
        icl.compare(Scripted(), replace(TASK, test=rows), **options)
    page = visit(tmp_path / "a", tmp_path / "b")
    inputs = dict(
        zip(*(page.locator(f"#rows td:nth-child({x})").all_inner_texts() for x in (1, 2)), strict=True)
    )
    mistakes = page.locator("table", has_text="The first mistakes").locator("tbody th").all_text_contents()
    assert len(mistakes) == 6
    for mistake in mistakes:
        number, _, text = mistake[1:].partition(", my.csv, line 99 (no, taken for yes): ")
        assert text.endswith(" unmistakable ...") and inputs[number].startswith(text[:-3])
    assert "Label Support Recall" in in_terminal(tmp_path / "a")
    assert "#1, my.csv, line 99" in in_terminal(tmp_path / "a")


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("two\nwords", "two words"),
        ("two words more", "two words ..."),
        ("three wordy", "three ..."),
        ("a 長い文章には空白がありません", "a 長い文章には空 ..."),
    ],
)
def test_an_excerpt_marks_its_cut(text, shown):
    assert excerpt(text, 9) == shown


def test_a_tie_says_why_its_winner_won(visit, clear_win, drawn):
    assert "Tie" not in in_terminal(clear_win)
    data = json.loads((clear_win / "results.json").read_text())
    data["masks"][0]["grid"]["cells"][3]["accuracy"] = 0.87
    (clear_win / "results.json").write_text(json.dumps(data))
    why = "2 cells score 87.0%. The winner is the first in the grid, which has the smallest p"
    assert why in visit(clear_win).inner_text("#the-mask") and why in in_terminal(clear_win)

    (mask,) = read_results(clear_win).masks
    mask.grid.cells.reverse()
    assert "the first in the order of --ps" in cell_tie(mask)
    layers = [{"layer": x, "accuracy": 0.5, "logprob": x - 3} for x in range(3)]
    vector = VectorRecord(category="", layer=2, mode="add", norm=1, train_rows=4, layers=layers)
    assert layer_tie(vector) == "3 layers score 50.0%. Of these, layer 2 makes the right answers likeliest."
