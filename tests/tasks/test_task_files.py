import json
import pickle

import pytest
from pydantic import BaseModel

from icl_engine import Error, load_task
from icl_engine.tasks.documents import read_document
from icl_engine.tasks.task import MissingDataError

BASE = "files: {train: t.csv}\ninput: text\nanswer: label\n"


@pytest.fixture(autouse=True)
def _table(write):
    write("t.csv", "text,label\na,0\nb,1\nc,0\nd,1\ne,?\n")


def test_a_task_file_renames_labels_and_drives_the_reader(write):
    labels = "labels:\n  no: {values: 0, formats: nope}\n  007: {values: [1], synonyms: [bond]}\n"
    task = load_task(write("spy.yaml", f"{BASE}skip: '?'\ninstruction: Is it him?\n{labels}"))
    assert (task.name, task.labels, task.instruction) == ("spy", ("no", "007"), "Is it him?")
    assert {x.text: x.answers[0] for x in task.train + task.test} == {
        "a": "no",
        "b": "007",
        "c": "no",
        "d": "007",
    }
    assert [task.read("Nope!"), task.read("Bond")] == [("isif", "no"), ("isoof", "007")]
    assert pickle.loads(pickle.dumps(task)) == task


def test_files_beside_the_task_file_come_before_the_data_folder(write, tmp_path):
    write("data/t.csv", "text,label\nw,0\nx,1\ny,0\nz,1\n")
    assert load_task(write("a.yaml", BASE), tmp_path / "data").train[0].text in "abcde"
    assert load_task(write("elsewhere/a.yaml", BASE), tmp_path / "data").train[0].text in "wxyz"
    with pytest.raises(MissingDataError, match=r"elsewhere.t\.csv"):
        load_task(tmp_path / "elsewhere/a.yaml")


def test_a_users_span_task(write):
    rows = [
        {"text": "Ada in Rome", "found": [["Ada", "who"], ["Rome", "where"]]},
        {"text": "Rain", "found": []},
    ]
    write("s.jsonl", "\n".join(map(json.dumps, rows)))
    text = "kind: spans\nfiles: {train: s.jsonl}\ninput: text\nanswer: found\nsplit: halves\n"
    task = load_task(write("s.yaml", text + "labels: [who, where]"))
    assert task.train[0].pairs == (("Ada", "who"), ("Rome", "where"))
    assert [task.train[0].answers[0], task.test[0].answers[0]] == [
        "Who: Ada\nWhere: Rome",
        "Who: None\nWhere: None",
    ]


ALIASES = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}, *a{n}]\n" for n in range(40))
REFUSED = {
    "key": (BASE + "instrution: Hi", "line 4: unknown key 'instrution'; did you mean 'instruction'"),
    "inner-key": (
        BASE + "labels:\n  a:\n    synonym: b",
        "line 6: unknown key 'synonym'; did you mean 'synonyms'",
    ),
    "misspelt": (BASE.replace("answer", "anwser"), "line 3: unknown key 'anwser'; did you mean 'answer'"),
    "missing": ("files: {train: t.csv}\ninput: text", "the key 'answer' is missing"),
    "no-source": ("input: text\nanswer: label", "needs `files` or `hub`"),
    "newer": (BASE + "version: 2\nnovelty: 1", "format version 2.*upgrade"),
    "value": (BASE + "test_size: many", "line 4: test_size: .*integer"),
    "twice": (BASE + "input: other", "line 4: 'input' is given twice"),
    "syntax": (BASE + "labels: [a", r"line \d: .*expected"),
    "list": ("- a", "expected keys with values"),
    "empty": ("# nothing", "is empty"),
    "code": ("input: !!python/object/apply:os.getcwd []", "line 1: the tag .* is not allowed"),
    "loader": ("hub: {path: pandas}\ninput: a\nanswer: b", "line 1: hub.path"),
    "deep": ("[" * 30 + "]" * 30, "more than 20 levels"),
    "aliases": (ALIASES, "more than 100,000 values"),
    "cycle": ("a: &a [*a]", "holds itself"),
    "large": ("#" * 5 * 2**20, "limit is 4 MiB"),
    "alike": (BASE + "labels: [Yes, yes.]", "'Yes' and 'yes.' are both 'yes' to exact match"),
    "shared-form": (BASE + "labels: {a: {formats: x}, b: {synonyms: X}}", "both 'x' in a response"),
    "shared-value": (BASE + "labels: {a: {values: 0}, b: {values: 0}}", "both '0' in the data"),
    "metric": (BASE + "metric: f1", "does not suit"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_bad_task_file_is_refused_with_the_cause(write, name):
    text, cause = REFUSED[name]
    with pytest.raises(Error, match=f"bad.yaml.*{cause}"):
        load_task(write("bad.yaml", text))


def test_an_answer_outside_the_listed_labels_is_refused(write):
    with pytest.raises(Error, match=r"t.csv, line 6: '\?' is none of the task's labels"):
        load_task(write("a.yaml", BASE + "labels: [0, 1]"))


def test_any_schema_gets_typed_values_and_suggestions(write):
    class Step(BaseModel):
        shots: list[int]
        heat: float = 0.0
        greedy: bool = True

    class Plan(BaseModel):
        steps: list[Step]
        limit: int | None = 3

    text = "limit: null\nsteps:\n- &first {shots: [1, 3], heat: 1e-2, greedy: no}\n- {<<: *first, heat: 0.50}"
    steps = [Step(shots=[1, 3], heat=heat, greedy=False) for heat in (0.01, 0.5)]
    assert read_document(write("p.yaml", text), Plan) == Plan(steps=steps, limit=None)
    with pytest.raises(Error, match="line 2: unknown key 'shot'; did you mean 'shots'"):
        read_document(write("p.yaml", "steps:\n- shot: [1]"), Plan)


def superni(outputs):
    instances = [{"id": n, "input": f"input {n}", "output": output} for n, output in enumerate(outputs)]
    return json.dumps({"Definition": ["Say it."], "Instances": instances})


def test_a_superni_file_trains_on_its_first_half(write):
    task = load_task(write("task1.json", superni([["yes"], ["no"], ["no"], ["yes"], ["no"]])))
    assert (task.kind, task.labels, task.instruction) == ("labels", ("no", "yes"), "Say it.")
    assert [[x.text[-1] for x in split] for split in (task.train, task.test)] == [["0", "1"], ["2", "3", "4"]]


def test_a_superni_file_may_accept_several_open_answers(write):
    task = load_task(write("task2.json", superni([["a", "b"], ["c"], ["d"]])))
    assert (task.kind, task.labels, task.train[0].answers) == ("open", (), ("a", "b"))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (superni([]), "no examples"),
        (superni([["a"], []]), "instance 2: .*empty"),
        ("{}", "no list of `Instances`"),
    ],
)
def test_a_bad_superni_file_is_refused(write, text, cause):
    with pytest.raises(Error, match=cause):
        load_task(write("task3.json", text))


def test_an_unknown_task_is_an_error_and_not_missing_data():
    for name, cause in [("sst-2", "did you mean 'sst2'"), ("absent.csv", "there is no file")]:
        with pytest.raises(Error, match=cause) as caught:
            load_task(name)
        assert not isinstance(caught.value, MissingDataError)
