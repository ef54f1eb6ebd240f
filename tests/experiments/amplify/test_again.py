"""`amplify TABLE --from RUN`: training again on corrected predictions."""

import shutil
from dataclasses import replace
from pathlib import Path

import pandas as pd
import pytest
from speakers import sentences, skip_charts, write_task

import icl_engine as icl
from icl_engine.cli.main import main

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.usefixtures("no_charts", "own_calibrations")]
OTHER = {"yes": "no", "no": "yes"}
NEW = [*sentences(11, seed=8), "=1+1 is a film"]


@pytest.fixture(scope="module")
def folder(engine, tmp_path_factory):
    """Holds a run, `first`, and its predictions for the new texts."""
    folder = tmp_path_factory.mktemp("again")
    task = icl.load_task(write_task(folder, train=14, test=9))
    with pytest.MonkeyPatch.context() as patch:
        skip_charts(patch)
        icl.amplify(engine, task, train=8, test=6, shots=2, seed=3, placement="system", out=folder / "first")
    pd.DataFrame({"text": NEW}).to_csv(folder / "new.csv", index=False)
    assert main(["predict", str(folder / "first"), str(folder / "new.csv")]) == 0
    return folder


@pytest.fixture
def corrected(folder):
    """The predictions, of which the last three are corrected and the first is left empty."""
    table = pd.read_csv(folder / "new-predictions.csv", dtype=str)
    table.loc[9:, "prediction"] = table.prediction[9:].map(OTHER).str.capitalize()
    table.loc[0, "prediction"] = ""
    return table


def learned(run, row="amplified"):
    return {run.recipe.rows[i].text: run.recipe.rows[i].answers[0] for i in run.recipe.ways[row].fitted}


def asked(run):
    return [(x["text"], x["answers"]) for x in run.responses if x["condition"] == "zero-shot"]


def test_the_command_keeps_the_settings_and_the_test_and_learns_the_corrections_first(
    folder, corrected, tmp_path, capsys
):
    corrected.to_csv(tmp_path / "corrected.csv", index=False)
    earlier, out = icl.load_run(folder / "first"), tmp_path / "second"
    assert (
        main(["amplify", str(tmp_path / "corrected.csv"), "--from", str(folder / "first"), "--out", str(out)])
        == 0
    )
    run, said = icl.load_run(out), " ".join(capsys.readouterr().out.split())
    assert (
        run.config == earlier.config | {"test": None}
        and run.task == earlier.task
        and asked(run) == asked(earlier)
    )
    fixes = dict(zip(NEW[9:], corrected.prediction[9:].str.lower(), strict=True))
    for row in ("amplified", "embeddings"):
        assert (
            learned(run, row).items() >= fixes.items()
            and len(learned(run, row).keys() & learned(earlier)) == 5
        )
    before, after = (
        sum(
            each.label in gold
            for each, (_, gold) in zip(x.predict([text for text, _ in asked(x)]), asked(x), strict=True)
        )
        / 6
        for x in (earlier, run)
    )
    assert (run.versus_earlier["accuracy"], run.versus_earlier["gain"]) == pytest.approx(
        (before, after - before)
    )
    assert (
        f"predictions of first ({earlier.held_out['best']}), at {100 * before:.1f}% on the same rows" in said
    )
    assert "'prediction': 11. Corrected: 3. Left out for having no answer: 1." in said


def test_no_test_text_is_trained_on_and_a_changed_label_replaces_the_old_one(folder, engine):
    earlier = icl.load_run(folder / "first")
    (text, label), *_ = learned(earlier).items()
    leaked = [(f" {x.upper()}", OTHER[gold[0]]) for x, gold in asked(earlier)]
    table = pd.DataFrame([(text, OTHER[label]), *leaked], columns=["text", "label"])
    run = icl.amplify_from(earlier, table, model=engine, train=None)
    assert (
        run.repeated_rows == 6 and run.versus_earlier["corrected_rows"] == 1 and asked(run) == asked(earlier)
    )
    assert [x.answers for x in run.recipe.rows if x.text == text] == [[OTHER[label]]]
    assert not {x.text.casefold() for x in run.recipe.rows} & {x for x, _ in asked(earlier)}


def test_corrections_beyond_a_given_number_of_rows_warn_and_the_default_grows(
    folder, engine, corrected, monkeypatch
):
    earlier = icl.load_run(folder / "first")
    with pytest.warns(match="2 training rows have room for . of the corrected ones. Raise --train"):
        icl.amplify_from(earlier, corrected, model=engine, train=2, shots=1)
    monkeypatch.setattr("icl_engine.methods.options.QUICK_AUTO_ROWS", icl.methods.options.RowCount(8, 1))
    by_default = replace(earlier, record=earlier.run.model_copy(update={"train_is_auto": True}))
    assert learned(icl.amplify_from(by_default, corrected, model=engine)).keys() == {
        *learned(earlier),
        *NEW[9:],
    }


def test_a_new_label_is_learned_and_named(folder, engine, corrected):
    corrected["verdict"] = ["maybe", "maybe", "É"] + [None] * 9
    with pytest.warns(match="the earlier run did not have: 'maybe'"):
        run = icl.amplify_from(
            folder / "first", corrected, model=engine, answer="verdict", method="random-fixed"
        )
    assert run.task["labels"] == ["yes", "no", "maybe"] and learned(run, "embeddings")[NEW[0]] == "maybe"
    assert {tuple(x.answers) for x in run.recipe.rows} == {("yes",), ("no",), ("maybe",)}


def test_the_answers_are_read_from_the_column_that_the_run_had(engine):
    first = pd.DataFrame({"body": sentences(8), "team": ["yes", "no"] * 4})
    earlier = icl.amplify(
        engine, icl.load_task(first, input="body", answer="team"), method="random-fixed", shots=1
    )
    table = pd.DataFrame({"body": NEW[:2], "prediction": ["yes", "yes"], "team": ["no", None]})
    with pytest.warns(match="read from 'team'"):
        rows = icl.amplify_from(earlier, table, model=engine).recipe.rows
    assert {x.text: x.answers for x in rows if x.text in NEW} == {NEW[0]: ["no"]}


@pytest.mark.parametrize("first", [None, "no"])
def test_beside_predictions_an_empty_cell_is_no_empty_set(folder, engine, first):
    task = replace(icl.load_task(folder / "films.yaml"), kind="multi-label", synonyms={})
    earlier = icl.amplify(engine, task, method="random-fixed", shots=1, test=2)
    table = pd.DataFrame(
        {"text": NEW[:3], "label": [first, None, None], "prediction": ["yes, no", "none", None]}
    )
    rows = icl.amplify_from(earlier, table, model=engine).recipe.rows
    expected = {NEW[0]: ["no"]} if first else {NEW[0]: ["yes, no"], NEW[1]: ["none"]}
    assert {x.text: x.answers for x in rows if x.text in NEW} == expected


@pytest.mark.parametrize(
    ("content", "flags", "cause"),
    [
        ("text,label\na,yes\n", ["--test", "3"], "those of the earlier run"),
        ("text,label\na,yes\n", ["--test-file", "x.csv"], "takes no --test-file"),
        ("text,team\na,yes\n", [], "no answers in a column 'label' or 'prediction'"),
        ("text,label\na,\n", ["--answer", "label"], "has an answer in 'label'"),
        ("text,label\na,0\nb,1\n", [], "none of the run's labels"),
        ("words,label\na,yes\n", [], "'text'"),
    ],
)
def test_bad_input_is_named_and_leaves_no_folder(folder, tmp_path, capsys, content, flags, cause):
    (table := tmp_path / "table.csv").write_text(content)
    assert (
        main(["amplify", str(table), "--from", str(folder / "first"), "--out", str(tmp_path / "run"), *flags])
        == 2
    )
    assert cause in capsys.readouterr().err and not (tmp_path / "run").exists()


def test_only_a_run_of_amplify_with_a_recipe_is_trained_again(folder, tmp_path, capsys):
    (shutil.copytree(folder / "first", tmp_path / "old") / "recipe.json").unlink()
    released = Path(__file__).parents[2] / "release/0.1.0/decompose"
    for run in (tmp_path / "old", released):
        assert main(["amplify", str(folder / "new.csv"), "--from", str(run)]) == 2
        assert "only a run of amplify" in capsys.readouterr().err
    assert (
        main(["amplify", "--from", str(folder / "first")]) == 2 and "needs a table" in capsys.readouterr().err
    )
