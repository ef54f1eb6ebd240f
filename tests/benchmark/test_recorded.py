"""The recorded studies, and the tables that are made of them."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
import record
import tables
from claims import AMPLIFICATION, DECOMPOSITION, Claim
from estimates import Answers, Estimate, difference_in_size, mean_difference, mean_difference_over_samples
from outcomes import STUDY_FILES, RecordedRun, file_of, read_runs
from speakers import make_speaker, skip_charts, write_task

import icl_engine as icl
from icl_engine.experiments.study.file import read_study
from icl_engine.scoring.scorers.labels import FACTORS
from icl_engine.scoring.scorers.spans import SpanScorer


def test_the_manuals_tables_are_those_of_the_recorded_files():
    page = tables.PAGE.read_text("utf-8")
    assert tables.with_tables(page) == page and all(
        f"<!-- table: {name} -->" in page for name in tables.TABLES
    )


@pytest.mark.parametrize("path", sorted(STUDY_FILES.rglob("*.yaml")), ids=lambda path: path.stem)
def test_a_study_is_recorded_whole(path):
    study, runs = read_study(str(path)), read_runs(file_of(path.stem))
    assert {(run.model, run.task) for run in runs} == {
        (x.label, y.task) for x in study.models for y in study.tasks
    }
    assert {run.test_rows for run in runs} == {(study.amplify or study.decompose).test}
    assert {run.dtype for run in runs} == {"int8" if path.parent.name == "int8" else "bfloat16"}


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


def test_noise_does_not_pass_for_the_size_of_a_factor(monkeypatch):
    monkeypatch.setattr("icl_engine.scoring.intervals.RESAMPLES", 50)
    rng, scales = np.random.default_rng(0), np.array([1, 0.1]).reshape(2, 1, 1)
    found = [difference_in_size([scales * rng.normal(size=(2, 1, 40)) for _ in range(4)]) for _ in range(40)]
    assert sum(x.interval[0] > 0 for x in found) <= 3
    harm = difference_in_size([np.stack([np.full((1, 9), -0.7), np.full((1, 9), 0.2)])])
    assert (harm.value, *harm.interval) == pytest.approx((0.5, 0.5, 0.5))


def test_draws_that_differ_widen_an_interval():
    alike, apart = np.full((3, 400), 0.1), np.array([[-0.1], [0.1], [0.3]]).repeat(400, axis=1)
    assert mean_difference([alike] * 2).interval[0] > 0.09
    assert mean_difference([apart] * 2).interval[1] == pytest.approx(0.1 + 2.776 * 0.2 / 6**0.5, abs=1e-3)
    assert mean_difference_over_samples([alike] * 2).interval[0] > 0.09
    assert mean_difference_over_samples([apart] * 2).interval == pytest.approx((-0.127, 0.327), abs=1e-3)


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
    claim = Claim("", expects, ["task"], lambda x: x.gain("row"), lambda _: paper)
    assert claim.verdict(Estimate(sum(limits) / 2, limits)) == verdict


def recorded(dtype="int8", **fields):
    known = {"model": "model", "task": "task", "method": None, "seed": 0, "outcomes": {}, "majority": None}
    answers = Answers()
    answers.add(RecordedRun(**known | fields, version="", machine="", dtype=dtype, seconds=0), None)
    return answers


def test_a_claim_is_judged_on_the_largest_sample_that_has_its_rows_whatever_the_verdict():
    def sample(rows, **letters):
        outcomes = {"zero-shot": ["w" * rows]} | {row: [letter * rows] for row, letter in letters.items()}
        return {("model", "task"): recorded(outcomes=outcomes)}

    claim = Claim("", "above 0", ["task"], lambda x: x.gain("row"))
    samples = [sample(20, row="R"), sample(40, row="w"), sample(80, other="R")]
    assert tables.claim_cell(samples[:1], "model", claim).startswith("**holds** +100.0")
    cell = tables.claim_cell(samples, "model", claim)
    assert cell.startswith("undecided +0.0") and "40&nbsp;rows,&nbsp;int8" in cell
    assert tables.claim_cell(samples[2:], "model", claim) == "not run"


def test_recorded_counts_give_the_products_span_factors():
    scorer, rng = SpanScorer.__new__(SpanScorer), np.random.default_rng(0)
    before, after = rng.integers(5, size=(1, 30, 5)), rng.integers(1, 3, size=(3, 30, 5))
    names = ("right", "wrong", "ifoos", "gold", "oof")
    counts = {"zero-shot": before, "row": after}
    answers = recorded(
        measures={
            row: dict(zip(names, np.moveaxis(x, -1, 0).tolist(), strict=True)) for row, x in counts.items()
        }
    )
    theirs = scorer.factors(SimpleNamespace(counts=before), SimpleNamespace(counts=after))
    ours = [answers.span_factor(name, "row").mean() for name in FACTORS]
    assert ours == pytest.approx([theirs[name].mean() for name in FACTORS]) and all(ours)


def test_a_papers_figure_is_the_mean_of_what_it_prints():
    assert DECOMPOSITION[1].papers_figure == pytest.approx((8.76 + 6.28 + 8.67 + 10.81) / 400, abs=1e-4)
    assert AMPLIFICATION[0].papers_figure == pytest.approx((27.1 + 13.8 + 41.9) / 300)
