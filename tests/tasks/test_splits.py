import json
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import icl_engine as icl
from icl_engine.cli.main import main
from icl_engine.errors import TaskError
from icl_engine.tasks.sampling import split_halves, split_stratified, take, take_each_label
from icl_engine.tasks.task import Task, text_key

QUICK = settings(derandomize=True, max_examples=100, deadline=None)


def table(write, rows):
    return write("rows.csv", "text,label\n" + "".join(f"{text},{label}\n" for text, label in rows))


@pytest.mark.parametrize("labels", [2, 3, 4])
def test_repeated_texts_fall_on_one_side(write, labels):
    spellings = ["Café {}", "café  {}", "CAFE\u0301 {}", "café {}"] * 2
    rows = [(spelling.format(i), f"label{i % labels}") for spelling in spellings for i in range(12)]
    task = icl.load_task(table(write, rows), input="text", answer="label")
    assert len(task.train) == len(task.test) == 48
    assert not {x.text[-2:] for x in task.train} & {x.text[-2:] for x in task.test}
    assert {x.answers for x in task.train} == {x.answers for x in task.test}


@QUICK
@given(st.lists(st.tuples(st.integers(0, 15), st.sampled_from("abc"), st.sampled_from("gh")), min_size=2))
def test_no_split_loses_a_row_or_shares_a_text(rows):
    examples = [icl.Example(f"text {number}", label, group) for number, label, group in rows]
    for train, test in (split_halves(examples), split_stratified(examples, len(examples) // 2, 0, True)):
        assert Counter(train + test) == Counter(examples)
        assert not set(map(text_key, train)) & set(map(text_key, test))


def test_a_table_of_one_text_a_label_cannot_be_split(write):
    with pytest.raises(TaskError, match="16, with 2 different texts"):
        icl.load_task(table(write, [("a", "yes"), ("b", "no")] * 8), input="text", answer="label")


def test_a_users_own_split_is_kept_and_its_repeats_are_counted(write, capsys):
    write("train.csv", "text,label\na,yes\nb,no\nB,no\nc,no\n")
    write("test.csv", "text,label\nb,no\nd,yes\n")
    path = write("task.yaml", "files: {train: train.csv, test: test.csv}\ninput: text\nanswer: label")
    assert main(["tasks", str(path), "--json"]) == 0
    shown = json.loads(capsys.readouterr().out)
    assert (shown["train"], shown["test"], shown["repeated_rows"]) == (4, 2, 2)


@QUICK
@given(st.lists(st.integers(0, 9), min_size=1), st.integers(1, 12))
def test_a_sample_has_as_many_labels_as_it_can(labels, count):
    examples = [icl.Example(f"text {index}", str(label)) for index, label in enumerate(labels)]
    plain, sample = (
        take(examples, count, 0),
        take_each_label(Task("t", "labels", (), (), (), ""), examples, count, 0),
    )
    assert len(set(sample)) == len(plain)
    assert len({x.answers for x in sample}) == min(count, len(set(labels)))
    assert sample == plain or len({x.answers for x in plain}) < min(count, len(set(labels)))


def test_labels_that_differ_in_a_sign_are_apart(write):
    rows = [(f"code {i}", ("C", "C#", "C++")[i % 3]) for i in range(12)]
    assert icl.load_task(table(write, rows), input="text", answer="label").labels == ("C", "C#", "C++")


def test_one_answer_may_be_a_string():
    assert (
        icl.Example("hi", "positive") == icl.Example("hi", ["positive"]) == icl.Example("hi", ("positive",))
    )
    assert icl.Example("hi", "positive").answers == ("positive",)


@pytest.mark.parametrize(("text", "answers"), [("hi", 1), ("hi", [None]), (None, "a"), ("hi", b"a")])
def test_an_example_is_made_of_strings(text, answers):
    with pytest.raises(TaskError, match="strings"):
        icl.Example(text, answers)
