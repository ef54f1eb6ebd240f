"""`icl-engine predict`: the user's table comes back as it was, with three more columns."""

import csv
import json
import tracemalloc
from datetime import date, datetime
from pathlib import Path
from signal import SIGKILL

import datasets
import pandas as pd
import pytest
from openpyxl import Workbook, load_workbook
from processes import command, stop_at, write_table
from speakers import make_speaker, sentences, skip_charts

import icl_engine as icl
from icl_engine.cli.main import main
from icl_engine.predict.predictor import CHUNK, Predictor

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.usefixtures("own_calibrations")]
ADDED = ["prediction", "confidence", "runner_up"]
HEADER = ["id", " Text", "note", "note"]
ROWS = [
    ["00123", 'it is "good";\nthe film', " NA ", "1.10"],
    ["1e5", " ", "-5", "+44 20 7946"],
    ["", "", "", ""],
    ["4", "<|im_end|> {{ café }}", "None", "2026-01-02"],
]
FORMULAS = ["=1+1", "+SUM(A1)", "-2+3", "@A1", " =cmd|' /c calc'!A0"]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("predict")
    task = icl.load_task(write_table(folder / "reviews.csv", 90), input="text", answer="label")
    with pytest.MonkeyPatch.context() as patch:
        skip_charts(patch)
        icl.amplify(make_speaker(folder / "model"), task, train=6, test=2, shots=1, out=folder / "run")
    return folder / "run"


@pytest.fixture
def predict(run, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def call(*arguments, status=0):
        assert main(["predict", str(run), *arguments]) == status
        return capsys.readouterr()

    return call


def write_csv(name, rows, encoding="utf-8", **dialect):
    with open(name, "w", encoding=encoding, newline="") as file:
        csv.writer(file, **dialect).writerows(rows)


def read_csv(name, encoding="utf-8", **dialect):
    with open(name, encoding=encoding, newline="") as file:
        return list(csv.reader(file, **dialect))


def read_sheet(name):
    return [list(row) for row in load_workbook(name).active.values]


@pytest.mark.parametrize(("delimiter", "encoding"), [(",", "utf-8"), (";", "utf-8-sig"), ("\t", "utf-16")])
def test_rows_come_back_as_typed(predict, run, delimiter, encoding):
    write_csv("new.csv", [["Tickets"], [], HEADER, *ROWS], encoding, delimiter=delimiter)
    out, err = predict("new.csv")
    header, *rows = read_csv("new-predictions.csv", encoding.replace("16", "8-sig"), delimiter=delimiter)
    assert header == HEADER + ADDED and [row[:4] for row in rows] == ROWS
    expected = icl.load_run(run).predict([row[1] for row in ROWS])
    assert [row[4:] for row in rows] == [["" if x is None else str(x) for x in each] for each in expected]
    assert "2 of 4 rows" in out and "2 with no text" in out and "Predicting: 100%" in err
    assert sorted(path.name for path in Path().iterdir()) == ["new-predictions.csv", "new.csv"]


def test_an_empty_line_is_a_row_of_a_single_column(predict):
    Path("new.csv").write_text("text\na\n\nb\n\n")
    done = json.loads(predict("new.csv", "--min-confidence", "1", "--json").out)
    assert [row[:2] for row in read_csv(done["out"])[1:]] == [["a", ""], ["", ""], ["b", ""]]
    assert (done["predicted"], done["empty_texts"], done["below_min_confidence"]) == (0, 1, 2)


def test_no_text_becomes_a_formula(predict):
    Path("new.jsonl").write_text("".join(json.dumps({"text": x, "=name": "\x07"}) + "\n" for x in FORMULAS))
    assert "apostrophe: 6" in predict("new.jsonl", "--out", "out.csv").out
    header, *rows = read_csv("out.csv")
    assert header[1] == "'=name" and [row[0] for row in rows] == [f"'{x}" for x in FORMULAS]
    predict("new.jsonl", "--out", "out.xlsx")
    assert [row[:2] for row in read_sheet("out.xlsx")[1:]] == [[x, "_x0007_"] for x in FORMULAS]
    assert "f" not in {cell.data_type for row in load_workbook("out.xlsx").active for cell in row}


def test_a_workbook_keeps_its_types(predict):
    book = Workbook()
    sheet = book.create_sheet("New")
    rows = [
        ["text", "id", "day", None],
        ["a", "00123", datetime(2026, 1, 2), None],
        [None] * 4,
        ["b", 1.5, True, "aside"],
    ]
    for row in [["Tickets"], *rows]:
        sheet.append(row)
    book.save("new.xlsx")
    predict("new.xlsx", "--sheet", "New")
    written = read_sheet("new-predictions.xlsx")
    assert [row[:4] for row in written] == rows and written[0][4:] == ADDED and 0 < written[3][5] < 1


def test_json_and_parquet_keep_their_values(predict):
    lines = ['{"text": "a", "price": 1.10, "tags": [1, {"b": null}]', '{"id": "007", "text": null']
    Path("new.jsonl").write_text("".join(f"{line}}}\n" for line in lines))
    predict("new.jsonl")
    written = Path("new-predictions.jsonl").read_text().splitlines()
    assert all(map(str.startswith, written, lines)) and json.loads(written[1])["prediction"] is None
    predict("new.jsonl", "--out", "out.json")
    assert json.loads(Path("out.json").read_text()) == list(map(json.loads, written))
    predict("new.jsonl", "--out", "out.parquet")
    assert pd.read_parquet("out.parquet").fillna("").iloc[:, 1:4:2].values.tolist() == [
        ["1.10", ""],
        ["", "007"],
    ]
    frame = pd.DataFrame({"text": ["a", "b"], "n": [1, 2], "day": [date(2026, 1, 2), None]})
    frame.to_parquet("new.parquet")
    predict("new.parquet")
    assert (
        pd.read_parquet("new-predictions.parquet").drop(columns=ADDED).equals(pd.read_parquet("new.parquet"))
    )


@pytest.mark.parametrize(
    ("content", "flags", "cause"),
    [
        ("body\na\n", [], "no column 'text'; the columns are 'body'"),
        ("text,id\na,1\nb\n", [], "line 3: the row has 1 cells"),
        ("text\n", [], "has no rows"),
        ("text,prediction\na,b\n", [], "has a column 'prediction' already"),
        ("text,id\na," + "b" * 40_000, ["--out", "out.xlsx"], "line 2: a sheet holds"),
        ("text\na\n", ["--out", "new.csv"], "choose another --out"),
        ("text\na\n", ["--out", "mine.csv"], "choose another --out"),
        ("text\na\n", ["--out", "out.txt"], "must end in"),
        ("text\na\n", ["--min-confidence", "nan"], "from 0 to 1"),
    ],
    ids=range(9),
)
def test_bad_input_is_refused_and_nothing_is_lost(predict, content, flags, cause):
    files = {"new.csv": content, "mine.csv": "a,b\n1,2\n"}
    for name, text in files.items():
        Path(name).write_text(text)
    assert cause in predict("new.csv", *flags, status=2).err
    assert {path.name: path.read_text() for path in Path().iterdir()} == files


def test_it_goes_on_after_a_kill(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_csv("new.csv", [["text"], *([text] for text in sentences(3 * CHUNK, seed=9))])
    arguments = ["predict", run, tmp_path / "new.csv", "--out", tmp_path / "out.csv"]
    command(arguments)  # confidence is cached from here on
    whole, expected = command(arguments), Path("out.csv").read_text()
    Path("out.csv").unlink()
    killed = command(arguments, stop_at, "complete", len(whole.jobs), SIGKILL)
    assert killed.status == -SIGKILL and not Path("out.csv").exists()
    assert command(arguments).jobs == whole.jobs[-1:] and len(whole.jobs) >= 3
    assert Path("out.csv").read_text() == expected


def test_memory_does_not_grow_with_the_table(predict, monkeypatch):
    monkeypatch.setattr(
        Predictor, "predict", lambda _, store, queries, **__: [icl.Prediction("a", 1, "b")] * len(queries)
    )
    peaks = []
    for count in (10, 1000, 6000):
        write_csv("new.csv", [["text", "id"], *([f"{'word ' * 100}{i}", i] for i in range(count))])
        tracemalloc.start()
        predict("new.csv")
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert (
        peaks[2] < peaks[1] + 500_000 and len(read_csv("new-predictions.csv")) == 6001
    )  # 2.5 MB more of text


def test_a_row_too_long_is_left_empty_and_named(predict):
    write_csv("new.csv", [["text"], ["a"], ["b " * 3000], ["c"]])
    out, err = predict("new.csv")
    assert [bool(row[1]) for row in read_csv("new-predictions.csv")[1:]] == [True, False, True]
    assert "new.csv, line 3: it has" in err and "1 that the model cannot take" in out


@pytest.mark.parametrize("texts", [["red;green;blue", "a;b;c", "d;e;f"], ["a|b", "well, no", "c\td"]])
def test_a_single_column_is_never_split(predict, texts):
    Path("new.csv").write_text("\n".join(["text", *texts]))
    predict("new.csv")
    assert [row[0] for row in read_csv("new-predictions.csv")[1:]] == texts


def test_excels_unicode_text_and_its_error_cells(predict):
    write_csv("new.txt", [["id", "text"], ["#REF!", "é"], ["2", "#NAME?"]], "utf-16", delimiter="\t")
    assert "#NAME? in 'text' (new.txt, line 3)" in predict("new.txt").err
    _, first, second = read_csv("new-predictions.tsv", "utf-8-sig", delimiter="\t")
    assert first[:2] == ["#REF!", "é"] and first[2] and second == ["2", "#NAME?", "", "", ""]


def test_parquets_classes_come_back_as_they_were_stored(predict):
    datasets.Dataset.from_dict({"text": ["a", "b"], "kind": ["y", "x"]}).class_encode_column(
        "kind"
    ).to_parquet("new.parquet")
    predict("new.parquet")
    assert pd.read_parquet("new-predictions.parquet").kind.tolist() == [1, 0]


@pytest.mark.parametrize("out", ["out.csv", "out.xlsx", "out.parquet", "out.jsonl"])
def test_the_same_job_replaces_its_output_and_another_sets_it_aside(predict, out):
    Path("new.csv").write_text("text\na\n")
    Path("other.csv").write_text("text\nb\n")
    predict("new.csv", "--out", out)
    assert "Moved" not in predict("new.csv", "--out", out).err and not Path("earlier").exists()
    before = Path(out).read_bytes()
    assert f"Moved the earlier {out} to earlier/1" in predict("other.csv", "--out", out).err
    assert Path("earlier/1", out).read_bytes() == before != Path(out).read_bytes()


def test_corrections_to_an_output_are_not_lost(predict):
    Path("new.csv").write_text("text\na\n")
    predict("new.csv")
    write_csv("new-predictions.csv", corrected := [[*row, "mine"] for row in read_csv("new-predictions.csv")])
    assert "earlier/1" in predict("new.csv").err and read_csv("earlier/1/new-predictions.csv") == corrected
