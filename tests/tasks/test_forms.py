"""Workbooks, JSON arrays, chats, frames and test files give the task that a plain CSV gives."""

import json
import zipfile
from datetime import datetime

import datasets
import pandas as pd
import pytest
from openpyxl import Workbook, load_workbook

from icl_engine import Error, load_task
from icl_engine.cli.main import main

ROWS = [(f"ticket {i},\n'{i}'", ("007", "NA", "12")[i % 3]) for i in range(12)]
COLUMNS = {"input": "text", "answer": "label"}
FRAME = pd.DataFrame(ROWS, columns=["text", "label"])


def rows_of(task):
    return task.labels, task.train, task.test


@pytest.fixture
def plain(write):
    return load_task(write("plain.csv", FRAME.to_csv(index=False)), **COLUMNS)


@pytest.fixture
def workbook(tmp_path):
    def save(**sheets):
        book = Workbook()
        book.remove(book.active)
        for name, rows in sheets.items():
            sheet = book.create_sheet(name)
            for row in rows:
                sheet.append(row)
            for cell in (cell for row in sheet for cell in row if cell.value == 7):
                cell.number_format = "000"
        book.save(tmp_path / "book.xlsx")
        return tmp_path / "book.xlsx"

    return save


def test_a_workbook_with_a_title_numbers_and_another_sheet(plain, workbook):
    typed = [
        (None, text, int(label) if label.isdigit() else label, datetime(2026, 1, 2)) for text, label in ROWS
    ]
    titled = [("Tickets, by label",), (), (None, "Text ", "Label", "Day"), *typed[:5], (), *typed[5:]]
    path = workbook(Notes=[("read me",)], Tickets=titled)
    task = load_task(path, **COLUMNS, sheet="tickets")
    assert rows_of(task) == rows_of(plain)
    places = {x.text: x.place for x in task.train + task.test}
    assert places[ROWS[5][0]].endswith("book.xlsx, sheet Tickets, row 10")
    assert (
        load_task(path, input="day", answer="label", sheet="Tickets", test_sheet="Tickets").test[0].text
        == "2026-01-02"
    )
    with (
        pytest.warns(UserWarning, match="For 'Tickets', give --sheet"),
        pytest.raises(Error, match="no column 'text'"),
    ):
        load_task(path, **COLUMNS)
    with pytest.raises(Error, match="no sheet 'Data'; its sheets are 'Notes', 'Tickets'"):
        load_task(path, **COLUMNS, sheet="Data")


def test_bad_workbooks_are_refused(write, tmp_path):
    with pytest.raises(Error, match=r"cannot read .*broken.xlsx as an Excel workbook"):
        load_task(write("broken.xlsx", "text,label"), **COLUMNS)
    with zipfile.ZipFile(tmp_path / "huge.xlsx", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("xl/sharedStrings.xml", bytes(257 * 2**20))
    with pytest.raises(Error, match="the limit is 256 MiB"):
        load_task(tmp_path / "huge.xlsx", **COLUMNS)


def test_frames_and_arrays(plain, write):
    numbered = datasets.Dataset.from_pandas(FRAME).class_encode_column("label")
    with_gap = pd.concat([FRAME, pd.DataFrame({"text": [None], "label": [pd.NA]})])
    for table in (FRAME, with_gap, numbered, write("array.json", FRAME.to_json(orient="records"))):
        assert rows_of(load_task(table, **COLUMNS)) == rows_of(plain)
    whole = pd.DataFrame({"text": [*"abcd", None], "label": [1, 2, 1, 2, None]})
    assert load_task(whole, **COLUMNS).labels == ("1", "2")
    with pytest.raises(Error, match="DataFrame, row 4: the answer in 'label' is empty"):
        load_task(whole.fillna({"text": "e"}), **COLUMNS)
    with pytest.raises(Error, match=r"several splits \(train\)"):
        load_task(datasets.DatasetDict(train=numbered), **COLUMNS)
    with pytest.raises(Error, match="not a list"):
        load_task(ROWS, **COLUMNS)


def chat(text, label, system="Sort it."):
    said = {"system": system, "user": [{"type": "text", "text": text}], "assistant": label}
    return json.dumps({"messages": [{"role": role, "content": x} for role, x in said.items() if x]}) + "\n"


def test_a_shared_instruction_is_the_tasks(plain, write):
    alpaca = [{"instruction": "Sort it.", "input": text, "output": label} for text, label in ROWS]
    for path in (
        write("alpaca.json", json.dumps(alpaca)),
        write("chats.jsonl", "".join(chat(*x) for x in ROWS)),
    ):
        task = load_task(path)
        assert rows_of(task) == rows_of(plain) and task.instruction == "Sort it."
    bare = load_task(write("bare.jsonl", "".join(chat(*x, system=None) for x in ROWS)))
    assert rows_of(bare) == rows_of(plain) and bare.instruction == plain.instruction


def test_instructions_that_differ_are_input(write):
    rows = [{"instruction": "Add", "input": "1 1", "output": "2"}, {"instruction": "Greet", "output": "Hi"}]
    task = load_task(write("alpaca.json", json.dumps(rows)))
    assert {x.text: x.answers for x in task.train + task.test} == {"Add 1 1": ("2",), "Greet": ("Hi",)}


def test_a_chat_of_several_exchanges_is_refused(write):
    twice = json.loads(chat("a", "b", None))["messages"] * 2
    with pytest.raises(Error, match="line 2: the chat has several user messages"):
        load_task(write("chats.jsonl", chat("a", "b") + json.dumps({"messages": twice})))


def test_word_pairs(publishers_files):
    task = load_task(publishers_files / "word_pairs/country-capital.json")
    assert task.kind == "open" and {x.text: x.answers for x in task.train + task.test}["Albania"] == (
        "Tirana",
    )


def test_a_test_file_is_the_whole_test(write, workbook, tmp_path):
    train = write("train.csv", FRAME[:8].to_csv(index=False))
    book = workbook(Old=[("text", "label"), *ROWS[:8]], New=[("label", "text"), *(x[::-1] for x in ROWS[8:])])
    tasks = [
        load_task(train, **COLUMNS, test_file=FRAME[8:]),
        load_task(book, **COLUMNS, sheet="Old", test_sheet="New"),
    ]
    flags = ["--input", "text", "--answer", "label", "--test-file", str(book), "--sheet", "New"]
    assert main(["tasks", str(train), *flags, "--write", str(tmp_path / "task.yaml")]) == 0
    for task in [*tasks, load_task(tmp_path / "task.yaml")]:
        assert [(x.text, *x.answers) for x in task.train + task.test] == ROWS and len(task.test) == 4
    for options in ({"sheet": "New"}, {"test_file": "absent.csv"}):
        with pytest.raises(Error, match=r"Excel workbook|no file absent"):
            load_task(train, **COLUMNS, **options)
    with pytest.raises(Error, match="go with a table"):
        load_task("sample", test_file=train)


def test_parquet_has_the_names_of_its_classes(plain, tmp_path):
    numbered = datasets.Dataset.from_pandas(FRAME).class_encode_column("label")
    numbered.to_parquet(tmp_path / "t.parquet")
    assert rows_of(load_task(tmp_path / "t.parquet", **COLUMNS)) == rows_of(plain)
    hidden = numbered.map(lambda row, i: {"label": -1 if i == 2 else row["label"]}, with_indices=True)
    hidden.to_parquet(tmp_path / "hidden.parquet")
    for table in (hidden, tmp_path / "hidden.parquet"):
        with pytest.raises(Error, match="the answer in 'label' is empty"):
            load_task(table, **COLUMNS)


def test_a_task_file_that_names_the_numbers_of_classes_still_has_them(write, tmp_path):
    datasets.Dataset.from_pandas(FRAME).class_encode_column("label").to_parquet(tmp_path / "t.parquet")
    labels = {"a": {"values": 0}, "b": {"values": 1}}
    described = {"files": {"train": "t.parquet"}, "labels": labels, "skip": [2]} | COLUMNS
    task = load_task(write("t.yaml", json.dumps(described)))
    assert {x.text: x.answers[0] for x in task.train + task.test} == {
        text: {"007": "a", "12": "b"}[label] for text, label in ROWS if label != "NA"
    }


@pytest.mark.parametrize(
    ("row", "fault"), [(("a", "#N/A"), "answer in 'label'"), (("#NAME?", "NA"), "its input")]
)
def test_an_error_cell_is_empty_and_named(workbook, row, fault):
    path = workbook(Tickets=[("text", "label"), *ROWS[:3], row, *ROWS[3:]])
    with (
        pytest.warns(UserWarning, match=r"read as empty cells: #N.* \(.*sheet Tickets, row 5\)"),
        pytest.raises(Error, match=f"sheet Tickets, row 5: .*{fault} is empty .*#N"),
    ):
        load_task(path, **COLUMNS)


@pytest.mark.filterwarnings("ignore:A spreadsheet's errors")
def test_errors_are_left_out_where_they_fill_a_row_or_the_task_file_skips_them(plain, workbook, write):
    path = workbook(Tickets=[("text", "label"), *ROWS, ("#REF!", "#REF!")])
    assert rows_of(load_task(path, **COLUMNS)) == rows_of(plain)
    workbook(Tickets=[("text", "label"), *ROWS, ("a", "#N/A")])
    for skip in ("", "#N/A"):
        described = {"files": {"train": path.name}, "skip": [skip]} | COLUMNS
        assert rows_of(load_task(write("t.yaml", json.dumps(described)))) == rows_of(plain)


def test_every_row_of_a_merged_cell_has_its_value(workbook):
    rows = [
        ("Title",),
        ("topic", "text", "label"),
        *((f"topic {i // 4}", f"t{i}", "ab"[i // 2 % 2]) for i in range(8)),
    ]
    book = load_workbook(path := workbook(Tickets=rows))
    for cells in ("A1:C1", "A3:A6", "A7:A10", "C3:C4"):
        book.active.merge_cells(cells)
    book.save(path)
    task = load_task(path, input=["topic", "text"], answer="label")
    assert sorted((x.text, *x.answers) for x in task.train + task.test) == [
        (f"Topic: {topic}\nText: {text}", label) for topic, text, label in rows[2:]
    ]


@pytest.mark.parametrize("option", ["sheet", "test_sheet"])
def test_a_blank_name_of_a_sheet_is_refused(tmp_path, option):
    (tmp_path / "book.xlsx").touch()
    with pytest.raises(Error, match=f"{option} cannot be ' '"):
        load_task(tmp_path / "book.xlsx", input="text", answer="label", **{option: " "})
