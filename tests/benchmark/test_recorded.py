"""The recorded studies, and the tables that are made of them."""

import json
from pathlib import Path

import numpy as np
import pytest
import record
import tables
from claims import AMPLIFICATION, DECOMPOSITION, Claim
from estimates import Answers, Estimate, mean_difference
from outcomes import file_of, read_runs
from speakers import make_speaker, skip_charts, write_task

import icl_engine as icl
from icl_engine.experiments.study.file import read_study
from icl_engine.scoring.scorers.labels import FACTORS

STUDY_FILES = Path(record.__file__).with_name("files")


def test_the_manuals_tables_are_those_of_the_recorded_files():
    page = tables.PAGE.read_text("utf-8")
    assert tables.with_tables(page) == page and all(
        f"<!-- table: {name} -->" in page for name in tables.TABLES
    )


@pytest.mark.parametrize("path", sorted(STUDY_FILES.iterdir()), ids=lambda path: path.stem)
def test_a_study_is_recorded_whole(path):
    study, runs = read_study(str(path)), read_runs(file_of(path.stem))
    assert {(run.model, run.task) for run in runs} == {
        (x.label, y.task) for x in study.models for y in study.tasks
    }
    rows = {len(letters) for run in runs for each in run.outcomes.values() for letters in each}
    assert rows == {(study.amplify or study.decompose).test}


def test_recorded_letters_give_the_products_own_figures(tmp_path, monkeypatch):
    monkeypatch.chdir(write_task(tmp_path).parent)
    skip_charts(monkeypatch)
    study = {"tasks": ["films.yaml"], "models": [str(make_speaker(tmp_path / "speaker"))]}
    study |= {"amplify": {"shots": 2, "train": 4}, "decompose": {"shots": 2, "seeds": [0, 1]}}
    (tmp_path / "study.yaml").write_text(json.dumps(study))
    flags = ["--dtype", "float32", "--out", "out", "--save", "runs.jsonl"]
    monkeypatch.setattr("sys.argv", ["record", "study.yaml", *flags])
    record.main()
    monkeypatch.setattr(record, "run_study", lambda *_, **__: pytest.fail("a piece was run again"))
    record.main()

    amplify, decompose = (icl.load_run(f"out/{run['folder']}").record for run in icl.load_run("out").runs)
    masks, prompts = Answers(), Answers()
    for answers, run in zip((masks, prompts), read_runs(tmp_path / "runs.jsonl"), strict=True):
        answers.add(run, run.method)
    for answers, name, row in (
        (masks, "tuned", amplify.row("amplified")),
        (masks, "tuned control", amplify.row("random")),
        (prompts, "icl random 2-shot", decompose.rows[1]),
    ):
        ours = [answers.gain(name), answers.new_isif(name), *(answers.factor(x, name) for x in FACTORS)]
        theirs = [row.gain, row.new_isif, *(getattr(row, x) for x in FACTORS)]
        assert [x.mean() for x in ours] == pytest.approx(theirs) and any(theirs)
    over_control = mean_difference([masks.gain("tuned", "tuned control")], from_one_draw=True)
    amplified = amplify.row("amplified")
    assert over_control.interval == pytest.approx(amplified.versus_random.gain_interval, abs=1e-3)
    assert masks.strongest_baseline == amplified.versus_baseline.name


def test_draws_that_differ_widen_an_interval():
    alike, apart = np.full((3, 400), 0.1), np.array([[-0.1], [0.1], [0.3]]).repeat(400, axis=1)
    assert mean_difference([alike] * 2).interval[0] > 0.09
    assert mean_difference([apart] * 2).interval[1] == pytest.approx(0.1 + 2.776 * 0.2 / 6**0.5, abs=1e-3)


@pytest.mark.parametrize(
    ("expects", "paper", "limits", "verdict"),
    [
        ("above 0", 0.2, (0.01, 0.05), "holds"),
        ("above 0", 0.2, (-0.05, 0.09), "fails"),
        ("above 0", 0.2, (-0.05, 0.11), "undecided"),
        ("above 0", 0, (-0.05, 0.01), "undecided"),
        ("below 0", -0.2, (-0.05, -0.01), "holds"),
        ("below 0", -0.2, (-0.09, 0.3), "fails"),
        ("small", 0, (-0.04, 0.04), "holds"),
        ("small", 0, (-0.3, -0.06), "fails"),
        ("small", 0, (0.01, 0.06), "undecided"),
        ("at most small", 0, (-0.3, -0.06), "holds"),
        ("at most small", 0, (0.06, 0.1), "fails"),
    ],
)
def test_a_verdict(expects, paper, limits, verdict):
    assert Claim("", expects, papers=lambda _: paper).verdict(Estimate(sum(limits) / 2, limits)) == verdict


def test_a_papers_figure_is_the_mean_of_what_it_prints():
    assert DECOMPOSITION[1].papers_figure == pytest.approx((8.76 + 6.28 + 8.67 + 10.81) / 400, abs=1e-4)
    assert AMPLIFICATION[0].papers_figure == pytest.approx((27.1 + 13.8 + 41.9) / 300)
