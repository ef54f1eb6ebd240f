"""What `amplify` settles on held-out training rows: `combined`, the row that `predict` uses, and its confidence."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from scripted import numbered_task

import icl_engine as icl
from icl_engine.cli.main import main
from icl_engine.execution.local.session import EngineSession
from icl_engine.execution.session import Answer
from icl_engine.methods import teaching
from icl_engine.methods.finders import Found
from icl_engine.report.findings.run import finding
from icl_engine.scoring.classifier import classify
from icl_engine.tasks.demonstrations.retrieval import Retriever

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.usefixtures("own_calibrations")]
LABELS = ("a", "b", "c")
TASK = numbered_task(LABELS, train=60, test=30)
UNKNOWN = 10_000  # rows from here on are unlike any other


def number(text):
    return int(str(text).rpartition("row ")[2].partition(".")[0])


@pytest.fixture
def scripted(tiny_engine, monkeypatch):
    """A run whose mask is right on the rows that it was tuned on, and on those where `mask(number)` says so.

    The encoder shows a row's label where `encoder(number)` says so. A side that does not know leans slightly to "a".
    With a `hint`, a mask that does not know is sure of "a", and gives "c" that score.
    """

    def run(mask, encoder, task=TASK, hint=None, **options):
        def tuned(session, training):
            gains = torch.ones(3, 106)
            gains[0, [number(row.text) % 106 for row in training.rows]] = 2 + len(learned)
            learned[found := icl.Mask(gains)] = {number(row.text) for row in training.rows}
            return Found(found)

        def answer(ask):
            n = number(ask.prompt)
            rows = next(
                (
                    y
                    for x, y in learned.items()
                    if x.gains.equal(getattr(ask.intervention, "gains", torch.ones(1)))
                ),
                None,
            )
            label, lead = (LABELS[n % 3], 6.0) if rows is not None and (n in rows or mask(n)) else ("a", 0.1)
            scores = [lead * (x == label) for x in ask.labels]
            if hint and lead < 1 and rows is not None:
                scores = [6.0, 0.0, hint][: len(scores)]
            return Answer(label, "stop", 1, 1, label_logprobs=scores)

        def embed(_, texts):
            numbers = [number(x) if "row" in x else UNKNOWN for x in texts]
            return np.eye(5, dtype="f")[[4 if n >= UNKNOWN else n % 3 if encoder(n) else 3 for n in numbers]]

        run.learned = learned = {}
        monkeypatch.setattr(teaching, "tuned", tuned)
        monkeypatch.setattr(EngineSession, "answer", lambda _, asks, stage: list(map(answer, asks)))
        for name in ("embed", "_encode"):
            monkeypatch.setattr(Retriever, name, embed)
        return icl.amplify(tiny_engine, task, **{"shots": 2} | options)

    return run


def test_combined_is_right_wherever_either_side_knows(scripted, no_charts):
    run = scripted(mask=lambda n: n % 2, encoder=lambda n: not n % 2)
    assert run.accuracy["combined"] == 1 and max(run.accuracy["amplified"], run.baselines["embeddings"]) < 0.7
    assert list(run.held_out["scores"]) == ["combined", "amplified", "embeddings"]  # the prompts are hopeless
    assert run.held_out["best"] == "combined" and run.versus_baseline["condition"] == "embeddings"
    assert "Predictions use combined, which had the best accuracy on 60 held-out training rows." in finding(
        run.run
    )


@pytest.mark.parametrize(("size", "masks"), [(60, 4), (400, 1)])
def test_a_mask_that_only_remembers_its_rows_gets_no_weight_and_is_not_chosen(
    scripted, no_charts, size, masks
):
    run = scripted(mask=lambda _: False, encoder=lambda _: True, task=numbered_task(LABELS, size, 6))
    assert run.held_out["scores"]["amplified"] < 0.45 and run.held_out["scores"]["embeddings"] == 1
    assert run.combination["mask"] < 0.6 < run.combination["embeddings"] and len(scripted.learned) == masks
    assert [x.label for x in run.predict(["row 901.", "row 902."])] == ["b", "c"]
    assert [x.label for x in run.predict(["row 901.", "row 902."], "amplified")] == ["a", "a"]
    assert run.prompt("row 901.") == run.prompt("row 901.", "amplified")


def test_nothing_is_chosen_on_the_test_rows(scripted, no_charts):
    wrong = tuple(replace(x, answers=("a",), text=f"row {700 + i}.") for i, x in enumerate(TASK.test))
    runs = [scripted(lambda n: n % 2, lambda n: n % 5, task) for task in (TASK, replace(TASK, test=wrong))]
    first, second = ((x.combination, x.held_out["scores"], x.recipe.calibrations) for x in runs)
    assert first == second


def test_combined_stays_within_a_given_number_of_rows_and_otherwise_counts_the_others(scripted, no_charts):
    task = numbered_task(LABELS, 500, 6)
    run = scripted(lambda n: n % 2, lambda n: n % 5, task, train=30)
    assert run.run.row("combined").labels_used == 30
    used = {run.recipe.rows[row].text for row in run.recipe.ways["amplified"].fitted}
    spoiled = [x if x.text in used else replace(x, answers=("a",)) for x in task.train]
    assert (
        scripted(lambda n: n % 2, lambda n: n % 5, replace(task, train=spoiled), train=30).combination
        == run.combination
    )
    assert scripted(lambda n: n % 2, lambda n: n % 5, task).run.row("combined").labels_used == 240 + 200


def test_a_mask_that_is_the_best_doubts_an_unfamiliar_text(scripted, no_charts, monkeypatch):
    monkeypatch.setattr(
        "icl_engine.experiments.amplify.validation.CANDIDATES", ("amplified", "embeddings", "combined")
    )
    run = scripted(mask=lambda _: True, encoder=lambda _: True)
    known, unknown = run.predict(["row 901.", f"row {UNKNOWN}."])
    assert run.held_out["best"] == "amplified" and known.label == unknown.label == "b"
    assert known.confidence > 0.95 and unknown.confidence < 0.8


def test_the_coverage_is_what_predict_answers_and_is_on_the_page(scripted, tmp_path):
    run = scripted(lambda n: n % 2, lambda n: n % 5 > 1, out=tmp_path)
    points = run.held_out["coverage"]
    assert (
        points[0]["answered"] == 1
        and points[-1]["answered"] < 1
        and points[0]["accuracy"] < points[-1]["accuracy"]
    )
    for point in points[::9]:
        found = run.predict([x.text for x in TASK.test], min_confidence=point["min_confidence"])
        right = [each.label in x.answers for each, x in zip(found, TASK.test, strict=True) if each.label]
        assert (point["answered"], point["accuracy"]) == pytest.approx((len(right) / 30, np.mean(right)))
    assert "against the share of rows answered" in (tmp_path / "report.html").read_text()
    assert "--min-confidence" in repr(icl.load_run(tmp_path))


def test_predict_and_export_say_which_row_is_the_best(scripted, no_charts, tmp_path, capsys):
    scripted(mask=lambda _: False, encoder=lambda _: True, out=tmp_path / "run")
    (table := tmp_path / "new.csv").write_text("text\nrow 901.\n")
    assert main(["predict", str(tmp_path / "run"), str(table), "--input", "text", "--no-confidence"]) == 0
    assert "by combined.\nThat row did best on 60 held-out training rows" in capsys.readouterr().out
    assert (tmp_path / "new-predictions.csv").read_text().splitlines()[1].startswith("row 901.,b,,")
    assert main(["export", str(tmp_path / "run"), "--format", "ia3", "--json"]) == 0
    note = json.loads(capsys.readouterr().out)["note"]
    assert "the row amplified, and not the run's best" in note and "33.3% and 100.0% accuracy" in note
    assert main(["export", str(tmp_path / "run"), "--condition", "combined"]) == 2
    assert "cannot do combined" in capsys.readouterr().err


def test_after_corrections_the_held_out_rows_are_not_only_those_that_were_right(
    scripted, no_charts, tiny_engine
):
    earlier = scripted(mask=lambda n: n % 2, encoder=lambda _: False)
    table = pd.DataFrame({"text": f"row {n}.", "label": LABELS[n % 3]} for n in range(1000, 1400))
    run = icl.amplify_from(earlier, table, model=tiny_engine, input="text")
    assert run.versus_earlier["corrected_rows"] > 100 and run.accuracy["amplified"] == pytest.approx(2 / 3)
    assert run.held_out["scores"]["amplified"] == pytest.approx(2 / 3, abs=0.08)


def test_a_small_table_may_repeat_its_texts_and_a_tiny_one_gives_the_mask_no_held_out_score(
    scripted, no_charts
):
    knows = {"mask": lambda _: True, "encoder": lambda _: True}
    assert (
        "amplified"
        in scripted(**knows, task=replace(TASK, train=TASK.train[:7] * 2), shots=5).held_out["scores"]
    )
    tiny = scripted(**knows, task=replace(TASK, train=TASK.train[:2]), shots=1)
    assert not {"amplified", "combined"} & tiny.held_out["scores"].keys()


def thinned(size, rare):
    task = numbered_task(LABELS, size, 30)
    return replace(
        task, train=tuple(x for x in task.train if x.answers != ("c",) or number(x.text) < 3 * rare)
    )


@pytest.mark.parametrize("size", [120, 900])
def test_uneven_labels_are_judged_by_macro_f1_on_rows_that_have_the_rare_one(scripted, no_charts, size):
    run = scripted(mask=lambda n: n % 3 < 2, encoder=lambda _: True, task=thinned(size, 6), hint=-1)
    held_out = [run.recipe.rows[row].answers for row in run.recipe.held_out]
    assert run.rare_labels == ["c"] and run.held_out["metric"] == "macro_f1" and held_out.count(["c"]) == 6
    assert run.held_out["scores"]["amplified"] < 0.7 and run.predict(["row 2000."])[0].label == "c"
    first, second, third, *_ = finding(run.run)
    assert first.endswith(
        "(combined) has a macro-F1 of 100.0%, and its worst recall is 100.0%, for the label 'a'."
    )
    assert (
        second
        == "Read freely, the tuned mask has a macro-F1 of 55.6%, and its worst recall is 0.0%, for the label 'c'."
    )
    assert third.startswith("By accuracy, the tuned mask scores 66.7%")


def test_a_rare_label_that_the_mask_scores_higher_but_never_highest_is_favoured(scripted, no_charts):
    run = scripted(mask=lambda n: n % 3 < 2, encoder=lambda _: False, task=thinned(120, 6), hint=0.05)
    assert run.recipe.ways["amplified"].favour == {"": [0, 0, 5.99]}  # it is 6 behind on the others' rows
    assert (
        run.accuracy["amplified"] == pytest.approx(2 / 3)
        and run.ranked["amplified"] == run.accuracy["combined"] == 1
    )
    assert run.held_out["scores"]["amplified"] == 1  # each fold has a favour of its own
    assert [x.label for x in run.predict(["row 900.", "row 901.", "row 902."], "amplified")] == list(LABELS)


def test_the_classifier_finds_a_rare_label_that_overlaps_the_others():
    generator = np.random.default_rng(0)

    def drawn(counts):
        labels = np.repeat(range(3), counts)
        vectors = 0.7 * np.eye(64)[labels] + generator.normal(0, 0.2, (len(labels), 64))
        return (vectors / np.linalg.norm(vectors, axis=1, keepdims=True)).astype("f"), np.array(LABELS)[
            labels
        ]

    (known, answers), (queries, gold) = drawn([88, 88, 8]), drawn([200, 200, 200])
    right = classify(known, answers.tolist(), queries) == gold
    assert right[gold == "c"].mean() > 0.7 and right[gold != "c"].mean() > 0.95
