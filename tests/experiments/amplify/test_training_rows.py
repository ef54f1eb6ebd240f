"""Which rows a mask is found on."""

import json
from dataclasses import replace

import pytest
from scripted import numbered_task

import icl_engine as icl
from icl_engine.errors import TaskError
from icl_engine.experiments.amplify.amplification import Amplification
from icl_engine.experiments.study.file import read_study
from icl_engine.experiments.study.plan import Plan
from icl_engine.methods import tuning
from icl_engine.methods.options import AmplifyOptions

MANY = numbered_task([f"label{i}" for i in range(77)], 770, 77)
TWO = numbered_task(["yes", "no"], 12, 6)


def rows_of(task, **options):
    return Amplification(task, AmplifyOptions(**options)).training[""].rows


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("options", "count"), [({"method": "lape"}, 154), ({"train": 77}, 77), ({"train": None}, 770)]
)
def test_the_rows_cover_every_label(options, count):
    rows = rows_of(MANY, **options)
    assert len(set(rows)) == count and len({row.answers for row in rows}) == 77


def test_few_labels_get_48_rows_for_a_search_and_240_for_tuning():
    task = numbered_task(["yes", "no"], 300, 2)
    assert (len(rows_of(task, method="final-word")), len(rows_of(task))) == (48, 240)


@pytest.mark.parametrize(("rare", "train", "taken"), [(9, "auto", 9), (40, "auto", 32), (40, 108, 10)])
def test_a_rare_label_gets_its_share_of_the_rows_beyond_48(rare, train, taken):
    task = numbered_task(["a", "b", "c"], 3000, 3)
    thinned = [x for i, x in enumerate(task.train) if x.answers != ("c",) or i < 3 * rare]
    rows = rows_of(replace(task, train=thinned), train=train)
    assert sum(x.answers == ("c",) for x in rows) == taken and len(set(rows)) == len(rows)


def test_rows_that_cannot_cover_the_labels_warn():
    with pytest.warns(UserWarning, match="48 training rows cover 48 of the 77 labels.*Raise --train"):
        rows_of(MANY, train=48)
    with pytest.warns(UserWarning, match=r"cover 76 of the 77 labels \(none has label76\). The task has no"):
        rows_of(replace(MANY, train=MANY.train[:76]))


def test_tuning_learns_from_every_label(engine, monkeypatch):
    task, learned, steps = numbered_task(list("abcdefghij"), 11, 2), set(), tuning.tune_steps

    def spy(engine, state, updates, *rest):
        learned.update(
            engine.tokenizer.decode(x.tokens[x.predicted].tolist()) for each in updates for x in each.batch
        )
        return steps(engine, state, updates, *rest)

    monkeypatch.setattr(tuning, "tune_steps", spy)
    with pytest.warns(UserWarning, match="hold no label"):
        icl.amplify(engine, task, shots=1)
    assert learned == set(task.labels)


def test_test_texts_in_a_users_training_rows_are_not_trained_on(engine):
    copies = tuple(replace(x, text=f" {x.text.upper()}") for x in TWO.test)
    with pytest.warns(UserWarning, match="6 training rows repeat a test text"):
        leaky = icl.amplify(engine, replace(TWO, train=copies + TWO.train), shots=2, test=3)
    clean = icl.amplify(engine, TWO, shots=2, test=3)
    assert leaky.mask.gains.equal(clean.mask.gains) and leaky.responses == clean.responses
    assert (leaky.repeated_rows, clean.repeated_rows) == (6, 0) and "repeat a test text" in repr(leaky)
    with pytest.raises(TaskError, match="every training row"):
        icl.amplify(engine, replace(TWO, train=copies))


def test_test_rows_that_repeat_each_other_warn():
    with pytest.warns(UserWarning, match="48 test rows hold only 6 different texts"):
        rows_of(replace(TWO, test=TWO.test * 8))


@pytest.mark.parametrize("experiment", [icl.amplify, icl.compare])
def test_a_text_under_two_labels_is_counted_in_the_run(engine, experiment):
    rows = [
        icl.Example(text, label) for text, label in zip("abcdefa", ["yes", "no"] * 3 + ["no"], strict=True)
    ]
    task = icl.Task("rows", "labels", ("yes", "no"), tuple(rows), (icl.Example("g", "no"),), "it is a film")
    with pytest.warns(UserWarning, match="1 text has more than one label, in 2 rows") as said:
        run = experiment(engine, task, shots=1)
    assert str(said[0].message) in run.notes
    assert [row["place"] for row in run.conflicts[0]["rows"]] == ["training example 0", "training example 6"]


@pytest.mark.parametrize(("methods", "rows"), [(["tuned"], [100]), (["tuned", "lape"], [48, 48])])
def test_the_methods_of_a_study_have_the_same_rows(engine, tmp_path, methods, rows):
    study = {"tasks": ["sample"], "models": [engine.name], "amplify": {"methods": methods}}
    (tmp_path / "study.yaml").write_text(json.dumps(study))
    (runs,) = Plan(read_study(str(tmp_path / "study.yaml"))).models[0].runs.values()
    assert [len(run.fitted) for run in runs.amplify] == rows
