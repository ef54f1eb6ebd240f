"""`icl-engine run`: study files, the dry run and the built-in studies."""

import json
import os
import sqlite3
import tracemalloc
from contextlib import closing
from pathlib import Path

import pytest
from checkpoints import SMOL
from speakers import chat_tokens, make_speaker, skip_charts, write_task

import icl_engine as icl
from icl_engine.cli.main import main
from icl_engine.experiments.compare.design import Design
from icl_engine.experiments.study.file import builtin_studies, read_study
from icl_engine.runtime.runner import Job
from icl_engine.scoring.intervals import draw_margin
from icl_engine.tasks.loading import builtin_names

DATA = os.environ.get("ICL_ENGINE_DATA")
AMPLIFY = {"methods": ["tuned", "attribution"], "seeds": [0, 1], "shots": 2, "ps": [0.2], "alphas": [1.2, 2]}
DECOMPOSE = {"settings": ["icl", "di"], "shots": [1, 2], "seeds": [0, 1]}


@pytest.fixture(scope="module")
def speaker(tmp_path_factory):
    return make_speaker(tmp_path_factory.mktemp("speaker"))


@pytest.fixture
def run(speaker, tmp_path, monkeypatch, capsys):
    """Run a study of these keys. Gives the status, and the results or the error."""
    monkeypatch.chdir(write_task(tmp_path).parent)

    def run(*flags, charts=False, **keys):
        Path("study.yaml").write_text(json.dumps({"tasks": ["films.yaml"], "models": [str(speaker)]} | keys))
        with monkeypatch.context() as patch:
            if not charts:
                skip_charts(patch)
            status = main(["run", "study.yaml", "--out", "out", "--device", "cpu", "--json", *flags])
        out, err = capsys.readouterr()
        return status, err if status else json.loads(out)

    return run


def by_condition(rows, experiment):
    return {row["condition"]: row for row in rows if row["experiment"] == experiment}


def forbid(monkeypatch, owner, name):
    monkeypatch.setattr(owner, name, lambda *_: pytest.fail(f"{name} was called"))


def test_a_study_gives_what_its_runs_give_alone(run, speaker, monkeypatch):
    status, data = run(amplify=AMPLIFY, decompose=DECOMPOSE)
    assert status == 0 and data == json.loads(Path("out/results.json").read_text())
    assert len(data["runs"]) == 5 and all(
        Path("out", r["folder"], "results.json").is_file() for r in data["runs"]
    )

    engine, rows = icl.Engine.load(speaker, "cpu"), by_condition(data["results"], "amplify")
    alone = [icl.amplify(engine, "films.yaml", shots=2, seed=seed).accuracy for seed in (0, 1)]
    names = {"zero-shot": "zero-shot", "few-shot k=2": "few-shot", "tuned k=2": "amplified"}
    for condition, row in (names | {"tuned k=2 control": "random"}).items():
        assert rows[condition]["accuracy"] == pytest.approx((alone[0][row] + alone[1][row]) / 2)
    assert len({row["accuracy"] for row in rows.values()}) > 1
    rows = by_condition(data["results"], "decompose")
    for row in icl.compare(engine, "films.yaml", **DECOMPOSE).results:
        assert row.items() <= rows[row["condition"]].items()

    forbid(monkeypatch, Job, "__call__")
    assert run(amplify=AMPLIFY, decompose=DECOMPOSE) == (0, data)


def test_a_study_pools_its_controls_draws_and_shows_placements_and_cuts(run):
    amplify = {"methods": "random-fixed", "shots": 2, "seeds": [0, 1], "train": "auto", "max_new_tokens": 3}
    _, data = run(amplify=amplify, decompose={"shots": 1, "seeds": 0, "placement": "user"}, charts=True)
    rows, runs = (
        by_condition(data["results"], "amplify"),
        [icl.load_run(Path("out", x["folder"])) for x in data["runs"]],
    )
    control, draws = (
        rows["random-fixed k=2 control"],
        [x for each in runs[:2] for x in each.results[3]["seed_accuracies"]],
    )
    assert control["seed_accuracies"] == draws and len(draws) == 10
    gain = rows["random-fixed k=2"]["versus_random"]
    assert gain["gain"] - gain["gain_interval"][0] > draw_margin(draws, 16, rivals=2) > 0
    assert control["cut"] == sum(each.results[3]["cut"] for each in runs[:2]) > 0
    for shown in (" ".join(repr(icl.load_run("out")).split()), Path("out/report.html").read_text()):
        assert all(
            text in shown for text in (f"{control['cut']} of 160", "Placement: turns", "Placement: user")
        )


def test_total_diff_and_means_over_tasks(run):
    Path("other").mkdir()
    tasks = ["films.yaml", {"task": str(write_task(Path("other"), test=7)), "name": "few"}]
    _, data = run(tasks=tasks, amplify={"methods": ["lape", "tuned"], "shots": 2, "ps": 0.2, "alphas": 2})
    for condition, mean in by_condition(data["summary"], "amplify").items():
        gains = [row["gain"] for row in data["results"] if row["condition"] == condition]
        assert mean["tasks"] == ["films", "few"] and mean["n"] == 23
        assert (mean["total_diff"], mean["gain"]) == pytest.approx((sum(gains), sum(gains) / 2))
    assert any(row["total_diff"] for row in data["summary"])
    lape = json.loads(Path("out", data["runs"][0]["folder"], "results.json").read_text())
    assert lape["config"]["others"] == ["few"]


def test_a_dry_run_counts_without_weights(run, speaker, monkeypatch):
    _, data = run(decompose={"seeds": [0], "shots": 2, "placement": "system"})
    forbid(monkeypatch, icl.Engine, "computing")
    _, counted = run("--dry-run", decompose={"seeds": [0], "shots": 2})
    assert counted["total"]["prompts"] == 32 and counted["total"]["new_tokens"] == 32 * 20
    assert counted["total"]["prompt_tokens"] == sum(row["prompt_tokens"] for row in data["results"])
    assert run("--dry-run", amplify=AMPLIFY)[1]["total"]["grid_trials"] == 2 * 2 * 14


def test_missing_data_is_named_and_the_papers_figures_are_shown(run):
    table = {"source": "Table 9", "measure": "accuracy", "columns": ["films"]}
    paper = {"title": "A paper", "tables": [table | {"percent": {"Big": {"zero-shot": [12.3]}}}]}
    keys = {"tasks": ["films.yaml", "rte"], "decompose": {"seeds": [0], "shots": 1}, "paper": paper}
    status, data = run("--data-dir", ".", charts=True, **keys)
    assert status == 0 and [each["task"] for each in data["skipped"]] == ["rte"]
    assert {row["task"] for row in data["results"]} == {"films"}
    assert data["paper"]["figures"][0]["value"] == 0.123
    assert all(text in Path("out/report.html").read_text() for text in ("A paper", "Table 9", "12.3", "rte"))


def test_flags_take_the_place_of_the_studys_values(run, speaker):
    flags = ["--model", str(speaker), "--test", "3", "--seeds", "4", "--shots", "1"]
    _, data = run(*flags, models=["./absent"], decompose=DECOMPOSE)
    row = by_condition(data["results"], "decompose")["icl random 1-shot"]
    assert (row["n"], row["seeds"], len(data["results"])) == (3, [4], 3)


@pytest.mark.parametrize(
    ("keys", "named"),
    [
        ({"decompose": {"shot": 2}}, ["shot", "shots"]),
        ({"amplfy": {}}, ["amplfy", "amplify"]),
        ({}, ["amplify", "decompose"]),
        ({"version": 2, "decompose": {}}, ["version"]),
        ({"amplify": {"methods": ["tuned", "final"]}}, ["final", "final-word"]),
        ({"amplify": {"alphas": [2]}}, ["alphas"]),
        ({"decompose": {"shots": [1, 99]}}, ["99"]),
        ({"decompose": {}, "tasks": ["films.yaml", "sst-2"]}, ["sst-2", "sst2"]),
        ({"decompose": {}, "tasks": ["films.yaml", "films.yaml"]}, ["2 tasks", "films"]),
        ({"decompose": {}, "tasks": ["films.yaml", {"task": "sample", "instruction": "z" * 3000}]}, ["2048"]),
        ({"decompose": {}, "models": ["./absent"]}, ["absent"]),
        ({"amplify": {}, "models": [{"model": "far", "api_base": "http://127.0.0.1:9"}]}, ["far", "remote"]),
    ],
)
def test_a_bad_study_is_refused_before_any_model_loads(run, monkeypatch, keys, named):
    forbid(monkeypatch, icl.Engine, "computing")
    status, error = run(**keys)
    assert status == 2 and all(word in error for word in named), error
    assert not Path("out/results.json").exists()


def test_a_store_of_a_newer_format_is_refused_and_kept(run):
    Path("out").mkdir()
    with closing(sqlite3.connect("out/store.sqlite")) as database:
        database.execute("PRAGMA user_version = 2")
    before = Path("out/store.sqlite").read_bytes()
    status, error = run(decompose={})
    assert status == 2 and "version 2" in error and Path("out/store.sqlite").read_bytes() == before


def test_ten_times_the_examples_hold_no_more_prompts(speaker, tmp_path):
    engine, instruction = icl.Engine.load(speaker, "cpu"), "z" * 1500

    def peak(count):
        task = icl.load_task(write_task(tmp_path, test=count), instruction=instruction)
        tracemalloc.start()
        icl.compare(engine, task, settings="zero-shot", max_new_tokens=1)
        held = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return held

    peak(2)
    prompt_bytes = 4 * len(chat_tokens(engine.tokenizer.source, [{"role": "user", "content": instruction}]))
    assert peak(1500) - peak(150) < 1350 * prompt_bytes / 2


@pytest.mark.parametrize("name", builtin_studies())
def test_a_papers_figures_are_for_tasks_and_conditions_of_its_study(name):
    study = read_study(name)
    tasks, conditions = {entry.task for entry in study.tasks}, {"zero-shot"}
    if study.decompose:
        conditions |= {
            condition.name for condition in Design(icl.load_task("sample"), study.decompose.options(0)).asked
        }
    for run in study.amplify.options(0) if study.amplify else ():
        conditions |= {f"few-shot k={run.shots}", f"{run.method} k={run.shots}"}
    assert (
        tasks <= set(builtin_names())
        and name in Path(__file__).parents[2].joinpath("docs/studies.md").read_text()
    )
    for table in study.paper.tables if study.paper else ():
        assert set(table.columns) <= tasks | {"mean", "total"}
        assert all(set(rows) <= conditions for rows in table.percent.values())


@pytest.mark.skipif(not DATA, reason="needs ICL_ENGINE_DATA")
@pytest.mark.parametrize("name", builtin_studies())
def test_a_built_in_study_is_counted(name, capsys):
    flags = ["--data-dir", DATA, "--model", SMOL, "--test", "2", "--seeds", "0", "--dry-run", "--json"]
    assert main(["run", name, "--tasks", read_study(name).tasks[0].task, "--train", "200", *flags]) == 0
    assert json.loads(capsys.readouterr().out)["total"]["prompts"] >= 4


def test_a_retired_model_runs_only_where_it_is_named(run, speaker):
    retired = {"model": "far", "api_base": "http://127.0.0.1:9", "retired": True}
    keys = {"models": [retired, str(speaker)], "decompose": {"seeds": 0}}
    _, data = run("--dry-run", **keys)
    assert [row["model"] for row in data["counts"]] == [str(speaker)] and "far is retired" in data["notes"][0]
    _, data = run("--dry-run", "--model", "far", **keys)
    assert [(row["model"], row["api_base"]) for row in data["counts"]] == [("far", retired["api_base"])]
    status, error = run(models=[retired], decompose={})
    assert status == 2 and "retired" in error


@pytest.mark.parametrize("name", builtin_studies())
def test_a_built_in_study_calls_no_server_unasked(name):
    study = read_study(name)
    assert all(entry.retired == bool(entry.remote()) for entry in study.models)
    assert not (study.decompose and study.decompose.rewriter)
