"""The kind `multi-label`, from a table to the page and to predictions."""

import csv
import json
import random
from pathlib import Path

import datasets
import numpy
import pandas
import pytest
from scripted import Scripted, script_engines
from sklearn.metrics import accuracy_score, f1_score
from sklearn.preprocessing import MultiLabelBinarizer

import icl_engine as icl
from icl_engine.cli.main import main

pytestmark = pytest.mark.filterwarnings("ignore")
LABELS = ["billing", "delivery", "refund"]
SETS = [[label for bit, label in enumerate(LABELS) if i >> bit & 1][::-1] for i in range(8)] * 5
TEXTS = [f"row {i}." for i in range(len(SETS))]
VECTORS = [[int(label in own) for label in LABELS] for own in SETS]


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def table(name, cells):
    frame = pandas.DataFrame({"text": TEXTS, "tags": cells})
    if name.endswith(".jsonl"):
        frame.to_json(name, orient="records", lines=True)
    else:
        {"csv": frame.to_csv, "xlsx": frame.to_excel, "parquet": frame.to_parquet}[name.split(".")[1]](
            name, index=False
        )
    return name


def load(name, answer="tags", **keys):
    described = {"kind": "multi-label", "files": {"train": name}, "input": "text", "answer": answer}
    Path("task.yaml").write_text(json.dumps(described | keys))
    return icl.load_task("task.yaml")


def assert_clean(task):
    found = {x.text: x.answers for x in task.train + task.test}
    assert task.labels == tuple(LABELS) and len(task.test) == 20
    assert found == {text: (", ".join(sorted(own)) or "none",) for text, own in zip(TEXTS, SETS, strict=True)}


@pytest.mark.parametrize(
    ("name", "cells"),
    [
        ("t.jsonl", SETS),
        ("t.parquet", SETS),
        ("t.csv", SETS),
        ("t.csv", list(map(json.dumps, SETS))),
        ("t.csv", [str(own).replace(",", "") for own in SETS]),
        ("t.csv", [" , ".join(own) or "None" for own in SETS]),
        ("t.csv", ["|".join(own) for own in SETS]),
        ("t.xlsx", [("; ", "\n")[i % 2].join(own * 2) for i, own in enumerate(SETS)]),
        ("t.csv", list(map(set, SETS))),
        ("t.csv", [list(numpy.array(own)) for own in SETS]),
        ("t.csv", [{label: int(label in own) for label in LABELS} for own in SETS]),
        ("t.csv", [json.dumps({label: label in own for label in LABELS}) for own in SETS]),
        ("t.csv", [f"[{', '.join(own)}]" for own in SETS]),
        ("t.jsonl", [{label: label in own for label in LABELS} for own in SETS]),
    ],
)
def test_every_form_of_a_set_gives_the_same_task(name, cells):
    assert_clean(icl.load_task(table(name, cells), input="text", answer="tags", kind="multi-label"))


@pytest.mark.parametrize(
    ("name", "vectors"),
    [
        *((name, VECTORS) for name in ("t.jsonl", "t.parquet", "t.csv")),
        *(("t.csv", list(numpy.array(VECTORS, kind))) for kind in (int, float, bool)),
        ("t.csv", [list(each) for each in numpy.array(VECTORS)]),
        ("t.csv", numpy.where(VECTORS, "yes", "no").tolist()),
    ],
)
def test_a_vector_needs_names_for_its_positions(name, vectors):
    assert_clean(load(table(name, vectors), labels=LABELS))
    with pytest.raises(icl.Error, match="name its positions"):
        load(name)
    with pytest.raises(icl.Error, match="3 positions, and the task 2 labels"):
        load(name, labels=LABELS[:2])


def test_lists_of_class_numbers_are_no_vectors():
    numbers = [[LABELS.index(label) for label in own] for own in SETS]
    assert_clean(
        load(table("t.jsonl", numbers), labels={label: {"values": i} for i, label in enumerate(LABELS)})
    )
    data = datasets.Dataset.from_dict({"text": TEXTS, "tags": numbers})
    data.cast_column("tags", datasets.List(datasets.ClassLabel(names=LABELS))).to_parquet("t.parquet")
    assert_clean(load("t.parquet"))


def test_a_column_for_each_label():
    pandas.DataFrame(VECTORS, columns=LABELS).assign(text=TEXTS).to_csv("t.csv", index=False)
    assert_clean(load("t.csv", LABELS))
    line = f"tasks t.csv --kind multi-label --input text --answer {','.join(LABELS)} --write written.yaml"
    assert main(line.split()) == 0
    assert_clean(icl.load_task("written.yaml"))
    flags = "tasks t.csv --kind multi-label --input text --answer billing --answer delivery --answer refund"
    assert main([*flags.split(), "--write", "repeated.yaml"]) == 0
    assert_clean(icl.load_task("repeated.yaml"))
    assert main([*flags.split(), "--input", "refund"]) == 2
    Path("t.csv").write_text(Path("t.csv").read_text().replace("1,1,1", "1,,1"))
    with pytest.raises(icl.Error, match=r"line 9.*'delivery' is '', where 0 or 1"):
        load("t.csv", LABELS)


def test_a_missing_answer_is_no_empty_set():
    with pytest.raises(icl.Error, match=r"line 1: the answer in 'tags' is empty"):
        load(table("t.jsonl", [None, *SETS[1:]]))
    assert len(load("t.jsonl", skip=[""]).train) == 20
    for missing in ("", "[nan]"):
        with pytest.raises(icl.Error, match=r"line 2: the answer in 'tags' is empty"):
            load(table("t.csv", [missing, *SETS[1:]]))
    with pytest.raises(icl.Error, match="'-1', where 0 or 1 is expected"):
        load(table("t.csv", numpy.where(VECTORS, 1, -1).tolist()), labels=LABELS)
    with pytest.raises(icl.Error, match="--kind multi-label"):
        icl.load_task(table("t.jsonl", [own or ["other"] for own in SETS]), input="text", answer="tags")


def test_labels_that_hold_separators_stay_whole():
    labels = ("terms and conditions", "food, drink", "food", "none")
    task = icl.Task(
        "t", "multi-label", labels, (), (icl.Example("a", labels[1::-1]), icl.Example("b", [])), ""
    )
    assert [x.answers for x in task.test] == [("terms and conditions; food, drink",), ("no label",)]
    assert task.scorer.judge(task.test[0], "Food, drink and terms and conditions.", strict=True).score == 1
    assert task.scorer.judge(task.test[1], "none").score == 0
    with pytest.raises(icl.Error, match="'tea' is no set of the task's labels"):
        icl.Task("t", "multi-label", labels, (icl.Example("a", "tea"),), (), "")


@pytest.mark.parametrize(
    ("response", "free", "strict"),
    [
        ("billing, refund", "right", "right"),
        ("Refund; Billing.", "right", "right"),
        ("refund, and billing", "right", "right"),
        ('["refund", "billing"]', "right", "right"),
        ("1. **billing**\n2. **refund**", "right", "right"),
        ("<think>delivery?</think>refund, billing, refund", "right", "right"),
        ("**Billing**, **refund**.", "right", "right"),
        ("Labels: billing, refund", "right", "isoof"),
        ("It is about a refund and billing, not delivery.", "right", "isoof"),
        ("Sure, billing and refund.\nThanks!", "right", "isoof"),
        ('```json\n["billing", "refund"]\n```', "right", "isoof"),
        ("Text: a delivery\nbilling, refund\n\nText: row 3.\nLabel: delivery", "right", "isoof"),
        ("Options: billing, delivery, refund\nAnswer: billing, refund", "right", "isoof"),
        ("billing, refund\n\nIt is not about payments, delivery or weather.", "right", "isoof"),
        (
            "List all the labels that apply, or say none. Choose from: billing, delivery, refund.",
            "oos",
            "oos",
        ),
        ("Sorry, I have none of the details.", "oos", "oos"),
        ("billing or refund", "oos", "oos"),
        ("billing, money back", "isoof", "isoof"),
        ("billing", "isif", "isif"),
        ("billing, delivery, refund", "isif", "isif"),
        ("None.", "isif", "isif"),
        ("billing, refund, weather", "oos", "oos"),
        ("weather, billing, refund", "oos", "oos"),
        ("Hard to say.", "oos", "oos"),
        ("", "oos", "oos"),
    ],
)
def test_reading_a_set(response, free, strict):
    example = icl.Example("a", ["refund", "billing"])
    task = icl.Task(
        "t", "multi-label", tuple(LABELS), (), (example,), "", synonyms={"refund": ("money back",)}
    )
    judged = [task.scorer.judge(task.test[0], response, x) for x in (False, True)]
    assert ["right" if x.score else x.category for x in judged] == [free, strict]


def given_for(prompt):
    """The labels of the prompt's last row, in any order, and one wrong for every third row."""
    row = int(str(prompt).rpartition("row ")[2].partition(".")[0])
    labels = sorted(set(SETS[row]) ^ ({LABELS[row % 2]} if row % 3 == 0 else set()))
    return random.Random(row).sample(labels, len(labels))


def assert_as_sklearn(row, task):
    binary = MultiLabelBinarizer(classes=LABELS)
    gold = binary.fit_transform([SETS[TEXTS.index(x.text)] for x in task.test])
    given = binary.transform([given_for(x.text) for x in task.test])
    expected = [accuracy_score(gold, given), *(f1_score(gold, given, average=x) for x in ("micro", "macro"))]
    assert [row[key] for key in ("accuracy", "micro_f1", "macro_f1")] == pytest.approx(expected)
    assert 0 < row["accuracy"] < row["micro_f1"] < 1


def test_decompose_and_its_page():
    task = load(table("t.jsonl", SETS))
    model = Scripted(lambda x: "Hm." if x.count("row ") == 1 else ", ".join(given_for(x)) or "none")
    run = icl.compare(model, task, settings=["di", "icl"], shots=2, seeds=[0, 1], out="run")
    row = run.results[1]
    assert_as_sklearn(row, task)
    assert row["label_space"] == row["gain"] == row["accuracy"] and run.majority > 0
    assert run.errors[-1]["macro_f1"] == pytest.approx(row["macro_f1"])
    for shown in (repr(run), Path("run/report.html").read_text("utf-8")):
        assert "Micro-F1" in shown and f"{100 * row['micro_f1']:.1f}" in shown
    assert run.to_pandas().macro_f1.tolist()[-1] == row["macro_f1"]
    assert icl.decompose(task, ["billing, refund"], ["billing"], ["refund, billing"]).discrimination == 1
    for options in (
        {"reading": "ranked"},
        {"demos": "balanced"},
        {"settings": "wrong-labels"},
        {"label_words": "flipped"},
    ):
        with pytest.raises(icl.Error, match=r"one for each example.*multi-label"):
            icl.compare(model, task, **options)


@pytest.mark.parametrize("method", ["tuned", "distilled", "attribution", "task-vector"])
def test_amplify_and_predict(engine, monkeypatch, no_charts, method):
    script_engines(monkeypatch, lambda ask: ", ".join(given_for(ask.prompt)) or "none")
    task, grid = load(table("t.csv", SETS)), {"ps": 0.1, "alphas": 1.5} if method == "attribution" else {}
    run = icl.amplify(engine, task, method=method, train=6, shots=2, max_new_tokens=40, out="run", **grid)
    assert_as_sklearn(run.results[2], task)
    assert set(run.baselines) == {"embeddings", "majority"} and run.versus_baseline["gain"] == 0
    assert main(["predict", "run", "t.csv", "--device", "cpu", "--out", "out.csv"]) == 0
    predicted = [row["prediction"] for row in csv.DictReader(Path("out.csv").read_text().splitlines())]
    assert predicted == [", ".join(sorted(given_for(text))) or "none" for text in TEXTS]
    assert (run.predict(["row 1."], "embeddings")[0].label,) in {x.answers for x in task.train}


def test_a_search_accepts_any_order():
    task = load(table("t.csv", SETS))
    pair = next(x for x in task.train if x.answers == ("billing, refund",))
    assert task.scorer.exact_answers(pair) == ("billing, refund", "refund, billing")


def test_labels_in_a_cell_stay_as_typed():
    task = load(table("t.csv", ["A*; C#", "'90s|[urgent] mail"] * 20))
    assert task.labels == ("'90s", "A*", "C#", "[urgent] mail")
    assert all(task.scorer.judge(x, x.answers[0], strict=True).score for x in task.test)
    assert load(table("t.csv", ["[UI], [API]", "[UI]"] * 20)).labels == ("[API]", "[UI]")
    assert load(table("t.csv", ["tea,none", "none"] * 20)).labels == ("none", "tea")


@pytest.mark.parametrize(
    ("response", "reading"),
    [
        ("refund, billing", ("isif", "billing, refund")),
        ("billing: yes\ndelivery: no\nrefund: no", ("isoof", "billing")),
        ('{"billing": false, "refund": true}', ("isoof", "refund")),
        ("None. It is not about billing, delivery or refund.", ("isif", "none")),
        ("none of billing, delivery, refund", ("isif", "none")),
        ("billing, weather", ("oos", None)),
    ],
)
def test_a_task_reads_and_predicts_the_whole_set(response, reading):
    task = icl.Task("t", "multi-label", tuple(LABELS), (), (), "")
    assert task.read(response) == reading and task.scorer.prediction(response) == reading[1]
