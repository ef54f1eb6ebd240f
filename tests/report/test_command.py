import json
import subprocess
import sys
from dataclasses import replace
from xml.etree import ElementTree

import pytest

import icl_engine as icl
from icl_engine.cli.main import main
from icl_engine.report.charts import conditions as charts
from icl_engine.report.charts import masks as mask_charts
from icl_engine.report.charts import shots as shot_charts
from icl_engine.report.findings.differences import paired_differences
from icl_engine.report.rescoring import scored_alike
from icl_engine.report.runs import read_run
from icl_engine.results.folder import read_results
from icl_engine.scoring.intervals import paired_interval
from icl_engine.tasks.task import Example, Task

ICL = ("icl", "random", 5)


def report(*arguments):
    return main(["report", *map(str, arguments)])


def runs(*folders):
    return scored_alike([read_run(folder, read_results(folder), folder.name) for folder in folders])


def texts(svg):
    return [element.text for element in ElementTree.fromstring(svg).iterfind(".//{*}text")]


def test_a_real_run_is_rebuilt_to_the_same_page_with_its_charts(tiny_engine, tmp_path, capsys):
    run, grid = tmp_path / "run", {"ps": [0.1, 0.2], "alphas": [1.5]}
    results = icl.amplify(tiny_engine, out=run, method="attribution", train=2, test=2, shots=1, **grid)
    page = (run / "report.html").read_bytes()
    (run / "report.html").unlink()
    assert report(run, "--svg", tmp_path / "svg", "--json") == 0
    assert (run / "report.html").read_bytes() == page
    assert json.loads(capsys.readouterr().out)["runs"] == [results.data]
    assert "Training accuracy (%)" in texts((tmp_path / "svg/grid.svg").read_text("utf-8"))
    assert {"accuracy", "factors", "flow-amplified"} <= {file.stem for file in (tmp_path / "svg").iterdir()}


def test_several_runs_get_a_page_of_their_own(script, tmp_path, monkeypatch, capsys, drawn):
    monkeypatch.chdir(tmp_path)
    folders = [script.decompose("oo" * 20, {ICL: [said * 20]}, name=f"{said}/run") for said in ("rw", "rr")]
    assert report(*folders, script.decompose("oo", {}, name="other")) == 0
    text = " ".join(capsys.readouterr().out.split())
    assert "icl random 5-shot +50.0 [+31.1, +64.1] higher 40" in text
    for shown in (text, (tmp_path / "comparison.html").read_text("utf-8")):
        assert "other (3) is not paired with run (1): they were not tested on the same examples" in shown
    assert report(*folders, "--out", folders[0]) == 0 and (folders[0] / "comparison.html").exists()
    assert not list(tmp_path.rglob("report.html"))


def test_pairing_follows_the_examples_and_leaves_out_missing_responses(script):
    task = script.task(4)
    first = script.decompose("oooo", {ICL: ["rww-", "rrww"]}, task, "first")
    second = script.decompose("oooo", {ICL: ["wrrr"]}, replace(task, test=task.test[::-1]), "second")
    (paired,) = paired_differences(runs(first, second))
    difference = paired.differences[1]
    assert (difference.n, difference.difference) == (3, 0.5)
    assert difference.interval == pytest.approx(paired_interval([1, 0.5, 0], [1, 1, 1]))


@pytest.mark.filterwarnings("ignore:The 32 test rows hold only 4 different texts")
def test_copies_of_the_test_rows_do_not_narrow_the_difference_between_runs(script):
    task = script.task(4)
    copied = replace(task, test=task.test * 8)
    folders = [script.decompose("o" * 32, {ICL: [said * 8]}, copied, said) for said in ("rwww", "rrrw")]
    difference = paired_differences(runs(*folders))[0].differences[1]
    assert (difference.n, difference.difference) == (32, 0.5)
    assert difference.interval == pytest.approx(paired_interval([1, 0, 0, 0], [1, 1, 1, 0]))


def test_two_controls_differ_only_by_more_than_their_draws_do(script):
    first, second = runs(*(script.amplify(*[said * 25] * 4, name=said) for said in ("rwww", "rrww")))
    assert paired_differences([first, second])[0].differences[3].interval[0] > 0
    (drawn,) = second.responses["random"].values()
    second.responses["random"] = {
        (draw, None): [replace(x, score=float(x.index < right)) for x in drawn]
        for draw, right in enumerate((10, 50, 90))
    }
    assert paired_differences([first, replace(second)])[0].differences[3].interval[0] < 0


def test_what_is_paired_and_what_is_not(script):
    first = script.decompose("oo", {ICL: ["rw"]}, name="first")
    retrieval = script.decompose("oo", {("icl", "retrieval", 5): ["rr"]}, name="retrieval")
    other = script.decompose("oo", {ICL: ["rw"]}, script.task(2, text="another {}"), "other")
    paired = paired_differences(runs(other, first, retrieval, script.amplify(*["rw"] * 4)))
    assert [bool(each.not_paired) for each in paired] == [True, False, False]
    last = paired[1].differences[-1]
    assert (last.condition, last.against, last.difference) == (
        "icl retrieval 5-shot",
        "icl random 5-shot",
        0.5,
    )


def test_a_mask_is_paired_with_demonstrations_by_exact_match(script):
    wordy = ["It is good", "bad.", "Good", "good"]  # three are right as decompose reads them
    shown = script.decompose("oooo", {ICL: [wordy]})
    masked = script.amplify("ooor", "rrww", "rrrr", "oooo")
    for first, second, sign in ((shown, masked, 1), (masked, shown, -1)):
        (pairing,) = paired_differences(runs(first, second))
        found = {frozenset([x.condition, x.against]): sign * x.difference for x in pairing.differences}
        assert pairing.measure == "accuracy by exact match" and found == {
            frozenset(["zero-shot"]): 0.25,
            frozenset(["amplified", "zero-shot"]): 1,
            frozenset(["amplified", "icl random 5-shot"]): 0.5,
        }


@pytest.mark.parametrize(
    ("file", "damage", "cause"),
    [
        ("results.json", None, "has no results.json"),
        ("results.json", lambda text: text[:100], "damaged"),
        ("results.json", lambda text: "[]", "no format_version"),
        (
            "results.json",
            lambda text: text.replace('"format_version": 1', '"format_version": 2'),
            "version 2",
        ),
        ("results.json", lambda text: text.replace('"amplify"', '"bench"'), "bench"),
        ("results.json", lambda text: text.replace('"gain"', '"gone"'), "gain"),
        ("results.json", lambda text: text.replace('"accuracy": 0.5', '"accuracy": NaN'), "finite"),
        ("responses.jsonl", None, "No such file"),
        ("responses.jsonl", lambda text: text[:-20], "line 8"),
        ("responses.jsonl", lambda text: "".join(text.splitlines(True)[:-1]), "does not hold the responses"),
    ],
)
def test_a_bad_folder_is_refused_and_keeps_its_page(script, capsys, file, damage, cause):
    folder = script.amplify(*["rw"] * 4)
    (folder / "report.html").write_text("earlier")
    (folder / file).write_text(damage((folder / file).read_text())) if damage else (folder / file).unlink()
    assert report(folder) == 2
    error = capsys.readouterr().err
    assert file in error and cause in error
    assert (folder / "report.html").read_text() == "earlier"


def test_out_never_replaces_a_file_that_is_no_page(clear_win):
    assert report(clear_win, "--out", clear_win / "results.json") == 2
    assert read_results(clear_win).kind == "amplify"


@pytest.mark.parametrize(
    ("kind", "metric", "shown"),
    [("spans", "f1", "IFOOS"), ("generation", "bleu-2", "BLEU-2"), ("open", "accuracy", "Contains")],
)
def test_every_kind_of_task_has_a_page_even_with_a_condition_lost(script, drawn, kind, metric, shown):
    test = (Example("Ada ran", ("person: Ada",), pairs=(("Ada", "person"),)),) * 2
    task = Task("t", kind, ("person",), (), test, "Do it.", metric=metric, formats={"person": ("person",)})
    folder = script.decompose(["Hm.", "city: Ada"], {ICL: [["person: Ada"] * 2], ("di",): [[None] * 2]}, task)
    assert report(folder) == 0
    page = (folder / "report.html").read_text("utf-8")
    assert shown in page and ("Where the gain comes from" in page) == (kind == "spans")


def test_a_run_with_no_response_at_all_has_a_page(script):
    folder = script.decompose("--", {ICL: ["--"]})
    assert report(folder) == 0 and "too many responses are missing" in (folder / "report.html").read_text(
        "utf-8"
    )


def test_each_category_has_its_own_grid_and_bars(clear_win, drawn):
    (mask,) = read_results(clear_win).masks
    masks = [mask.model_copy(update={"category": name}) for name in ("STEM", "social sciences")]
    assert [chart.name for chart in mask_charts.grid_charts(masks)] == ["grid-stem", "grid-social-sciences"]
    mask_charts.layer_chart(masks)
    assert [bars.datavalues.tolist() for bars in drawn[-1].containers] == [[10, 0, 50]] * 2


def test_losses_stack_left_of_zero(clear_win, drawn):
    charts.factor_chart(read_results(clear_win))
    amplified = [bars[1] for bars in drawn[0].containers]
    assert [(round(bar.get_x()), round(bar.get_width())) for bar in amplified] == [
        (0, 50),
        (50, 20),
        (0, -10),
    ]


def test_the_heat_map_tells_a_dropped_cell_from_a_zero(clear_win, drawn):
    mask_charts.grid_charts(read_results(clear_win).masks)
    assert {text.get_position(): text.get_text() for text in drawn[0].texts} == {
        (0, 0): "13",
        (0, 1): "87",
        (1, 1): "0",
    }
    assert drawn[0].lines[0].get_xydata().tolist() == [[1, 0]]
    assert drawn[0].patches[0].get_xy() == (-0.5, 0.5)


def test_shots_are_swept_within_a_run_and_across_runs(script, drawn):
    sweep = script.decompose("oooo", {("icl", "random", 7): ["rrrw"], ("icl", "random", 1): ["rwww"]})
    names = [chart.name for chart in shot_charts.run_charts(runs(sweep))]
    assert names == ["shots", "shot-factors-icl-random"]
    few = {1: "rwww", 7: "rrrw"}
    folders = [script.amplify("oooo", few[k], "rrrr", "oooo", name=str(k), shots=k) for k in few]
    shot_charts.run_charts(runs(*folders))
    assert [axes.lines[0].get_xydata().tolist() for axes in (drawn[0], drawn[2])] == [[[1, 25], [7, 75]]] * 2
    unlike = script.amplify(*["rrrr"] * 4, name="unlike", config={"shots": 3, "train": 9})
    assert shot_charts.run_charts(runs(folders[0], unlike)) == []


def test_a_sweep_draws_each_factor(script, drawn):
    said = {("icl", "random", 7): ["rrrrrw"], ("icl", "random", 1): ["rooffw"]}
    shot_charts.run_charts(runs(script.decompose("oooffr", said)))
    lines = [line.get_xydata() * [1, 6 / 100] for line in drawn[1].lines[1:]]
    assert [line.round().tolist() for line in lines] == [
        [[1, 1], [7, 3]],
        [[1, 0], [7, 2]],
        [[1, -1], [7, -1]],
    ]


def test_saved_charts_never_share_a_name(script, tmp_path, drawn):
    said = {("icl", "a+b", 5): ["rr"], ("icl", "a-b", 5): ["rw"]}
    for name, zero in (("first", "oo"), ("second", "ow")):
        assert report(script.decompose(zero, said, name=name), "--svg", tmp_path / "svg") == 0
    assert len(list((tmp_path / "svg").glob("reviews-model-decompose-*-flow-icl-a-b-5-shot*.svg"))) == 4


def test_names_in_a_chart_stay_text(script):
    names = [r"$\bad{$ <b>", "_日本\x01"]
    first, second = (
        replace(run, name=name)
        for name in names
        for run in runs(script.decompose("rw", {}, name=str(len(name))))
    )
    (chart,) = charts.accuracy_chart([first, second])
    assert {r"$\bad{$ <b>", r"_日本\x01"} <= set(texts(f'<svg xmlns:xlink="x">{chart.wide.marks}</svg>'))


def test_a_report_needs_neither_torch_nor_the_experiments():
    code = "import sys, icl_engine.report.page; print({'torch', 'icl_engine.experiments'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
