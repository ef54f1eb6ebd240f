import csv
import io
import json
from collections import Counter

import pandas as pd
import pyarrow
import pytest
from pyarrow import parquet

from icl_engine import Error, load_task
from icl_engine.cli.main import main

ROWS = [
    ("1", "Card declined, twice; why?", "None"),
    ("2", 'The "export" button is gone', "NA"),
    ("3", "First line\nsecond line", "007"),
    ("4", "Caf\u00e9 bill is wrong", "None"),
    ("5", "It's {broken} \\ again", "NA"),
    ("6", "Where is my parcel", "007"),
]
HEADER = ("id", "text", "label")


def table(rows=(HEADER, *ROWS), **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n", **dialect}).writerows(rows)
    return text.getvalue()


def load(path, **options):
    return load_task(path, **{"input": "text", "answer": "label", **options})


def test_text_and_labels_stay_as_typed(write):
    task = load(write("tickets.csv", table()))
    assert (task.name, task.kind, task.labels) == ("tickets", "labels", ("007", "NA", "None"))
    assert sorted((x.text, *x.answers) for x in task.train + task.test) == sorted(row[1:] for row in ROWS)


SAVED = {
    "bom.csv": "\ufeff" + table([row[1:] for row in (HEADER, *ROWS)]),
    "semicolons.csv": table(delimiter=";"),
    "tabs.tsv": table(delimiter="\t"),
    "unicode-text.txt": table(delimiter="\t", lineterminator="\r\n").encode("utf-16"),
    "big-endian.csv": ("\ufeff" + table()).encode("utf-16-be"),
    "bars.csv": table(delimiter="|"),
    "crlf.CSV": table().replace("\n", "\r\n"),
    "quoted.csv": table(quoting=csv.QUOTE_ALL),
    "header.csv": table([("ID", " Text ", "LABEL"), *ROWS]),
    "empty-rows.csv": table([(), HEADER, *ROWS[:2], (), ("", "", ""), *ROWS[2:], ()]),
    "title.csv": table([("Tickets, by label",), ("Exported", "May"), (), HEADER, *ROWS], delimiter=";"),
    "separator-line.csv": "sep=;\n" + table(delimiter=";"),
    "trailing.csv": table([(*row, "") for row in (HEADER, *ROWS)]),
    "joined.csv": table([HEADER, *ROWS[:3], HEADER, *ROWS[3:]]),
    "padded.csv": table([HEADER, *((n, text, f" {label} ") for n, text, label in ROWS)]),
    "lines.jsonl": "\r\n\n".join(json.dumps({"Text": text, "label": label}) for _, text, label in ROWS),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_file_as_people_save_it_gives_the_same_examples(write, name):
    clean, saved = load(write("clean.csv", table())), load(write(name, SAVED[name]))
    assert (saved.train, saved.test, saved.labels) == (clean.train, clean.test, clean.labels)


def test_parquet_gives_the_same_examples(write, tmp_path):
    parquet.write_table(pyarrow.table(list(zip(*ROWS, strict=True)), names=HEADER), tmp_path / "t.parquet")
    assert load(tmp_path / "t.parquet").test == load(write("t.csv", table())).test


@pytest.mark.parametrize("encoding", ["cp1252", "mac-roman"])
def test_another_encoding_is_asked_for_and_then_read(write, encoding):
    path = write("t.csv", table().encode(encoding))
    with pytest.raises(Error, match=r"t.csv, line [16]: byte 0x.. is not UTF-8.*--encoding"):
        load(path)
    assert load(path, encoding=encoding).test == load(write("clean.csv", table())).test


@pytest.mark.parametrize("last", ['"Hi" she said', "plain too"])
def test_quotes_are_text_in_a_tsv_file_that_does_not_quote(write, last):
    texts = ['" Stop , he said', "plain", 'then it ended "', last]
    task = load(write("t.tsv", "text\tlabel\n" + "".join(f"{t}\t{i % 2}\n" for i, t in enumerate(texts))))
    assert sorted(x.text for x in task.train + task.test) == sorted(texts)


def test_json_numbers_and_truth_values_stay_as_typed(write):
    lines = [f'{{"text": "t{i}", "label": {label}}}' for i, label in enumerate(["1.10", "1.1", "true"] * 2)]
    assert load(write("t.jsonl", "\n".join(lines))).labels == ("1.1", "1.10", "true")


def test_several_inputs_are_named_in_the_text(write):
    task = load(write("t.csv", table()), input=["text", "id"], instruction="Route it.")
    assert "Text: Where is my parcel\nId: 6" in [x.text for x in task.train + task.test]
    assert task.instruction == "Route it."


def test_the_split_is_seeded_and_stratified(write):
    labels = ["a"] * 60 + ["b"] * 30 + ["c"] * 10 + ["once"]
    path = write("t.csv", table([HEADER, *((i, f"text {i}", label) for i, label in enumerate(labels))]))
    task = load(path, seed=1)
    assert Counter(x.answers[0] for x in task.test) == {"a": 30, "b": 15, "c": 5}
    assert len({x.text for x in task.train + task.test}) == 101
    assert load(path, seed=1).test == task.test != load(path, seed=2).test


def test_answers_that_seldom_repeat_are_open(write):
    task = load(write("t.csv", table([HEADER, *((i, f"{i} + 1", i + 1) for i in range(30))])))
    assert (task.kind, task.labels) == ("open", ())


REFUSED = {
    "column.csv": (
        "Title\nid,body,label\n1,a,x\n",
        "line 2: there is no column 'text'.*'id', 'body', 'label'",
    ),
    "twice.csv": ("text,label,label\na,x,y\n", "line 1: 2 columns are named 'label'"),
    "answer.csv": ('text,label\n"a\nb",x\nc,\n', "line 4: the answer in 'label' is empty"),
    "input.csv": ("text,label\na,x\n,y\n", "line 3: .* input is empty"),
    "case.csv": (
        "text,label\na,Spam\nb,ham\nc,spam\nd,ham\n",
        "line 4: .*'spam' differs from 'Spam'.*line 2",
    ),
    "stop.csv": ("text,label\na,C\nb,C.\nc,C\nd,C.\n", "line 3: .*'C.' differs from 'C'"),
    "accent.csv": ("text,label\na,caf\u00e9\nb,cafe\u0301\nc,bar\nd,bar\n", "line 3: .*Unicode form"),
    "comma.csv": ("text,label\na,x\nwell, no,y\nb,y\n", "line 3: the row has 3 cells"),
    "quote.csv": ('text,label\na,x\n"open,y\nb,y\n', "line 3: a quote is left open"),
    "error.csv": ("text,label\na,x\nb,#N/A\n", "line 3: the answer .* is empty .*#N/A"),
    "multi-hot.jsonl": ('{"text": "a", "label": [0, 1, 0]}\n' * 4, "line 1: .* ambiguous.*--kind"),
    "one-label.csv": ("text,label\na,x\nb,x\n", "two labels"),
    "one-row.csv": ("text,label\na,x\n", "too few examples"),
    "header.csv": ("text,label\n", "no examples"),
    "empty.csv": ("", "is empty"),
    "long.csv": ("text,label\n" + "x" * 1_000_001 + ",a\n", "line 2: a row may hold 1,000,000"),
    "broken.jsonl": ('{"text": "a", "label": "x"}\n{"text": \n', "line 2: not JSON"),
    "null.jsonl": ('{"text": "a", "label": null}', "line 1: the answer .* is empty"),
    "nested.jsonl": ('{"text": {"a": 1}, "label": "x"}', "line 1: 'text' holds a dict"),
    "deep.jsonl": ("[" * 100_000, "nested too deeply"),
    "surrogate.jsonl": ('{"text": "\\ud83d", "label": "x"}', "line 1: .* lone surrogate"),
    "false.parquet": ("text,label\n", "as Parquet"),
    "book.ods": ("PK", "must end in"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_is_ambiguous_names_the_file_the_line_and_the_cause(write, name):
    content, cause = REFUSED[name]
    with pytest.raises(Error, match=f"{name}.*{cause}"):
        load(write(name, content))


def test_columns_must_be_named_and_distinct(write):
    path = write("t.csv", table())
    with pytest.raises(Error, match="--input and --answer; there are 'id', 'text', 'label'"):
        load_task(path)
    with pytest.raises(Error, match="both an input and the answer"):
        load(path, input=["text", "Label"])
    with pytest.raises(Error, match="not a known text encoding"):
        load(path, encoding="utf-9")


def test_a_file_beyond_the_limit_is_refused_unread(tmp_path):
    with (tmp_path / "big.csv").open("wb") as file:
        file.truncate(2**32)
    with pytest.raises(Error, match="limit is 256 MiB"):
        load(tmp_path / "big.csv")


def rows_in(task):
    return sorted((x.text, *x.answers) for x in task.train + task.test)


@pytest.mark.parametrize("inner", [";", "|", "\t"])
def test_what_the_cells_hold_is_no_delimiter(write, inner):
    lines = [f"{inner.join(['red', 'green', str(i)])},{('kept', 'lost')[i % 2]}\n" for i in range(8)]
    path = write("t.csv", "text,label\n" + "".join(lines))
    assert rows_in(load(path)) == sorted(pd.read_csv(path).itertuples(index=False, name=None))


def test_a_delimiter_is_named_and_written_down(write, tmp_path):
    path, clean = write("t.csv", table(delimiter="~")), load(write("clean.csv", table()))
    flags = ["--input", "text", "--answer", "label", "--delimiter", "~", "--write", str(tmp_path / "t.yaml")]
    assert main(["tasks", str(path), *flags]) == 0
    tabs = write("tabs.csv", table(delimiter="\t"))
    for task in (load(path, delimiter="~"), load_task(tmp_path / "t.yaml"), load(tabs, delimiter="tab")):
        assert rows_in(task) == rows_in(clean)
    with pytest.raises(Error, match="one character"):
        load(path, delimiter="::")


@pytest.mark.parametrize("count", [101, 150, 600])
def test_many_labels_with_ten_rows_each_are_labels(write, count):
    path = write(
        "t.csv", table([HEADER, *((i, f"text {i}", f"intent {i % count}") for i in range(10 * count))])
    )
    assert len(load(path).labels) == count and load(path, kind="open").labels == ()


def test_answers_of_which_most_occur_once_are_open_unless_the_kind_is_given(write):
    answers = [*["the US"] * 500, *(f"place {i}" for i in range(120))]
    path = write("t.csv", table([HEADER, *((i, f"where {i}", x) for i, x in enumerate(answers))]))
    assert load(path).kind == "open" and len(load(path, kind="labels").labels) == 121
    for kind, cause in (("label", "kind must be one of"), ("spans", "needs `labels`")):
        with pytest.raises(Error, match=cause):
            load(path, kind=kind)


def test_lists_of_labels_need_the_kind_and_lists_of_open_answers_do_not(write):
    def lists(answers):
        return write(
            "t.jsonl",
            "".join(json.dumps({"text": f"t{i}", "label": x}) + "\n" for i, x in enumerate(answers)),
        )

    intents = lists([["refund"], ["refund", "cancel"], ["track", "cancel"]] * 4)
    with pytest.raises(Error, match=r"line 2: the answer is a list, which is ambiguous"):
        load(intents)
    assert ("t1", "refund", "cancel") in rows_in(load(intents, kind="labels"))
    assert load(lists([["refund"], ["cancel"]] * 4)).labels == ("cancel", "refund")
    assert load(lists([[f"name {i}", f"alias {i}"] for i in range(12)])).kind == "open"


@pytest.mark.parametrize(
    ("train", "test", "labels"),
    [
        (["0", "1"], ["0.0", "1.0"], ("0", "1")),
        (["0.0", "1.0"], ["0", "1"], ("0", "1")),
        (["0", "1", "1.0"], ["0", "1"], ("0", "1")),
        (["007", "0.50"], ["7", "0.5"], ("0.50", "007")),
        (["3.1", "3.10"], ["3.1", "3.10"], ("3.1", "3.10")),
    ],
)
def test_a_number_is_one_label_however_each_file_spells_it(write, tmp_path, train, test, labels):
    first, second = (
        write(name, table([HEADER, *((i, f"{name} {i}", x) for i, x in enumerate(answers * 3))]))
        for name, answers in (("train.csv", train), ("test.csv", test))
    )
    flags = ["--input", "text", "--answer", "label", "--test-file", str(second)]
    assert main(["tasks", str(first), *flags, "--write", str(tmp_path / "t.yaml")]) == 0
    for task in (load(first, test_file=second), load_task(tmp_path / "t.yaml")):
        assert task.labels == labels == tuple(sorted({x.answers[0] for x in task.test}))


def test_a_text_under_two_labels_is_counted_with_its_rows(write, capsys):
    path = write("t.csv", "text,label\nlate again,a\nb,b\nc,a\nLate  again,b\nb,b\nd,b\ne,a\n")
    arguments = ["tasks", str(path), "--input", "text", "--answer", "label"]
    assert main([*arguments, "--json"]) == 0
    (conflict,) = json.loads(capsys.readouterr().out)["conflicts"]
    assert conflict["rows"] == [
        {"place": "t.csv, line 2", "label": "a"},
        {"place": "t.csv, line 5", "label": "b"},
    ]
    assert main(arguments) == 0 and "more than one label: 1" in capsys.readouterr().out
