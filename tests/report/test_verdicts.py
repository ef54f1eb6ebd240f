"""A verdict rests on the figures that are shown, and claims no more than they do."""

import json
import zlib
from dataclasses import replace
from pathlib import Path

import pytest
from scripted import Scripted, gold, numbered_task, script_engines

import icl_engine as icl
from icl_engine.cli.main import main
from icl_engine.report.charts import shots
from icl_engine.report.figures import in_words, points, verdict
from icl_engine.report.findings.run import finding
from icl_engine.report.runs import read_run
from icl_engine.results.folder import read_results
from icl_engine.scoring.summary import Gain
from icl_engine.tasks.task import Example, Task

pytestmark = pytest.mark.filterwarnings("ignore")
ICL = ("icl", "random", 5)


def right(count):
    return "r" * count + "o" * (100 - count)


@pytest.fixture
def compared(drawn, tmp_path, capsys):
    """The first pairing of some folders, and what the terminal says of them."""

    def compared(*folders):
        line = ["report", *map(str, folders), "--out", str(tmp_path / "both.html")]
        assert main([*line, "--json"]) == 0
        pairing = json.loads(capsys.readouterr().out)["paired"][0]
        assert main(line) == 0
        return pairing, " ".join(capsys.readouterr().out.split())

    return compared


def test_sets_of_seeds_do_not_contradict_each_other():
    """Each draw of demonstrations is worth anything from 0 to 100%, and zero-shot is worth their mean."""
    task = numbered_task(["yes", "no"], 40, 100)

    def answer(prompt):
        shown, _, query = prompt.rpartition("row ")
        worth = zlib.crc32(shown.encode()) % 100 if "row " in shown else 50
        return gold(task, prompt) if int(query.partition(".")[0]) * 37 % 100 < worth else "Hm."

    runs = [icl.compare(Scripted(answer), task, shots=2, seeds=range(x, x + 5)) for x in range(0, 30, 5)]
    gains = [run.results[1]["gain"] for run in runs]
    assert min(gains) < -0.05 and max(gains) > 0.25
    assert all("made no clear difference" in finding(run.record)[0] for run in runs)
    assert "draw" not in finding(runs[0].record)[0]


def test_a_finding_on_one_draw_says_so():
    task = numbered_task(["yes", "no"], 8, 4)
    said = {
        name: finding(icl.compare(Scripted(), task, **options).record)[0].partition(
            ", for this one draw of "
        )[2]
        for name, options in {
            "one seed": {"seeds": 0},
            "orders": {"seeds": 0, "orders": 3},
            "one pool": {"train": 6},
            "nothing drawn": {"demos": "bm25"},
            "sampled": {"seeds": 0, "settings": "di", "temperature": 1},
        }.items()
    }
    assert said == {
        "one seed": "demonstrations.",
        "orders": "demonstrations.",
        "one pool": "training rows.",
        "nothing drawn": "",
        "sampled": "samples.",
    }


def test_an_earlier_releases_intervals_are_widened_for_its_report_alone(script):
    folder = script.decompose(right(50), {ICL: list(map(right, (34, 99, 60, 90, 82)))})
    fresh, stored = read_results(folder).rows[1], json.loads((folder / "results.json").read_text())
    for row in (stored["baseline"], *stored["results"]):
        del row["draws"]
    stored["results"][0] |= {"interval": [0.67, 0.79], "gain_interval": [0.16, 0.3]}
    (folder / "results.json").write_text(json.dumps(stored))
    run = icl.load_run(folder)
    assert (
        run.data == stored and "made no clear difference" in repr(run) and "before release 0.9" in repr(run)
    )
    assert run.record.rows[1].interval == pytest.approx(fresh.interval, abs=0.01)


@pytest.mark.parametrize("order", [(1, 4), (4, 1)])
def test_two_sweeps_are_compared_by_their_bests(script, compared, order):
    folders = [
        script.decompose(right(0), {("icl", "random", k): [right(scores[k])] for k in order}, name=name)
        for name, scores in (("a", {1: 65, 4: 50}), ("b", {1: 30, 4: 99}))
    ]
    for each in (folders, folders[::-1]):
        pairing, text = compared(*each)
        assert text.startswith(
            "b (icl random 4-shot) is better than a (icl random 1-shot), by more than chance: +34.0"
        )
        assert "99.0% against 65.0%" in text and "the best of 2 conditions" in pairing["finding"]


def test_the_best_of_many_has_to_lead_by_more(script, compared):
    alone = script.decompose(right(0), {ICL: [right(50)]}, name="alone")
    one = script.decompose(right(0), {ICL: [right(57)]}, name="one")
    many = script.decompose(
        right(0), {("icl", "random", k): [right(49 + k)] for k in range(1, 9)}, name="many"
    )
    assert (
        "is better than" in compared(alone, one)[1]
        and "that could be chance: +7.0" in compared(alone, many)[1]
    )


def test_beside_a_mask_everything_is_scored_by_exact_match(script, compared, drawn, visit):
    wordy = ["It is good", "It is bad", "good", "bad", "good", "It is bad"]
    shown = script.decompose("o" * 6, {ICL: [wordy]}, config={"placement": "system"})
    masked = script.amplify("o" * 6, wordy, "r" * 6, "o" * 6, config={"shots": 5, "placement": "turns"})
    assert read_results(shown).rows[1].accuracy == 1
    pairing, text = compared(shown, masked)
    assert "+50.0 points" in text and "100.0% against 50.0%" in text and "icl random 5-shot 50.0 [" in text
    assert (
        "method (attribution against demonstrations)" in text and "placement (turns against system)" in text
    )
    for each in pairing["differences"]:
        assert each["difference"] == pytest.approx(each["accuracy"] - each["against_accuracy"])
    assert sorted(drawn[0].containers[-1].datavalues) == [0, 0, 0, 50, 50, 100]

    page = visit(shown, masked)
    assert page.locator("#change option", has_text="Wrong → right (3)").count() == 1
    assert (
        page.locator("table", has_text="Each run's scores")
        .locator("tr", has_text="icl")
        .inner_text()
        .split()[3]
        == "50.0"
    )
    page.select_option("#after", label="amplify: few-shot")
    assert page.locator("#change option", has_text="Wrong → right (0)").count() == 1


def test_a_difference_in_f1_is_that_of_the_bars(script, compared, drawn):
    pairs = (("Ada", "person"), ("Bo", "person"), ("Cy", "person"))
    test = tuple(Example(f"Ada, Bo, Cy {count}", "x", pairs=pairs[:count]) for count in (1, 3))
    task = Task("t", "spans", ("person",), (), test, "Do it.", metric="f1")
    said = {"a": ["Hm.", "Person: Ada, Bo, Cy"], "b": ["Person: Ada", "Hm."]}
    folders = [script.decompose(["Hm."] * 2, {ICL: [each]}, task, name) for name, each in said.items()]
    assert len({read_results(folder).rows[1].accuracy for folder in folders}) == 2
    assert compared(*folders)[0]["differences"][1]["difference"] == 0
    assert list(drawn[0].containers[-1].datavalues) == [0, 0, 50, 50]


def test_each_line_of_a_sweep_has_the_baseline_of_its_reading(tiny_engine, monkeypatch, tmp_path, drawn):
    task = numbered_task(["yes", "no"], 8, 4)
    script_engines(monkeypatch, lambda ask: gold(task, ask.prompt))
    icl.compare(
        tiny_engine, task, shots=[1, 2], seeds=0, reading=["free", "ranked"], placement="turns", out=tmp_path
    )
    run = read_run(tmp_path, read_results(tmp_path), "run")
    rows = [
        row.model_copy(update={"accuracy": 0.25}) if row.name == "zero-shot" else row for row in run.data.rows
    ]
    drawn.clear()
    shots.run_charts([replace(run, data=run.data.model_copy(update={"rows": rows}))])
    free, ranked, *baselines = drawn[0].lines
    assert [(x.get_ydata()[0], x.get_color()) for x in baselines] == [
        (25, free.get_color()),
        (100, ranked.get_color()),
    ]


@pytest.mark.parametrize(("few_shot", "gap"), [(52, None), (70, 2.5)])
def test_gap_closed_needs_a_clear_gap(tiny_engine, monkeypatch, tmp_path, drawn, few_shot, gap):
    rows = [f"row {i}.,{('yes', 'no')[i % 2]}\n" for i in range(110)]
    for name, some in (("test", rows[:100]), ("train", rows[100:])):
        (tmp_path / f"{name}.csv").write_text("text,label\n" + "".join(some))
    entry = {"task": "train.csv", "test_file": "test.csv", "input": "text", "answer": "label", "kind": "open"}
    study = {
        "tasks": [entry],
        "models": [tiny_engine.name],
        "amplify": {"methods": "random-fixed", "shots": 1},
    }
    (tmp_path / "study.yaml").write_text(json.dumps(study))

    def answer(ask):
        row = int(ask.prompt[-1]["content"][4:-1])
        return (
            ("yes", "no")[row % 2]
            if row < (100 if ask.intervention else 50 if len(ask.prompt) < 3 else few_shot)
            else "?"
        )

    script_engines(monkeypatch, answer)
    assert main(["run", str(tmp_path / "study.yaml"), "--out", str(tmp_path / "out"), "--device", "cpu"]) == 0
    found = icl.load_run(tmp_path / "out")
    run = icl.load_run(Path(tmp_path, "out", found.runs[0]["folder"]))
    assert [run.gap_closed, found.results[2]["gap_closed"], found.summary[2]["gap_closed"]] == [
        pytest.approx(gap)
    ] * 3
    assert ("undefined" in repr(run)) == (gap is None)


@pytest.mark.parametrize(
    ("interval", "shown"),
    [
        ((0.0003, 1), "+0.03 to +100.0"),
        ((-1, -0.0003), "-100.0 to -0.03"),
        ((-0.00002, 0.5), "-0.002 to +50.0"),
        ((0, 0.5), "0.0 to +50.0"),
    ],
)
def test_an_interval_has_the_digits_that_its_verdict_needs(interval, shown):
    assert f"interval {shown})" in in_words(Gain(gain=0.1, gain_interval=interval))
    assert points(0.1, interval).endswith(f"[{shown.replace(' to', ',')}]")
    assert verdict([float(limit) for limit in shown.split(" to ")]) == verdict(interval)


def test_a_runs_best_may_be_its_baseline(script, compared):
    first = script.decompose(right(95), {ICL: [right(40)]}, name="a")
    second = script.decompose(right(10), {ICL: [right(60)]}, name="b")
    assert compared(first, second)[1].startswith("a (zero-shot) is better than b (icl random 5-shot)")


def test_a_condition_that_lost_most_responses_is_no_runs_best(script, compared):
    first = script.decompose(right(0), {ICL: [right(49)]}, name="a")
    said = {("icl", "random", 1): ["r" * 8 + "-" * 92], ("icl", "random", 4): [right(92)]}
    pairing, text = compared(first, script.decompose(right(0), said, name="b"))
    assert text.startswith(
        "b (icl random 4-shot) is better than a (icl random 5-shot), by more than chance: +43.0"
    )
    assert all(x["interval"][0] <= x["difference"] <= x["interval"][1] for x in pairing["differences"])
