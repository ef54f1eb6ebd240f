"""A study's page in a real browser."""

import json

import pytest
from browsing import assert_fits, assert_links_lead_to_the_sections
from speakers import make_speaker, write_task

from icl_engine.cli.main import main
from icl_engine.report.findings.study import study_finding
from icl_engine.results.folder import read_results
from icl_engine.results.row import VersusBaseline

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ICL = ("icl", "random", 5)
ONE_DRAW = ", for this one draw of demonstrations"


def test_it_leads_with_a_finding_and_explains_its_terms(visit, study):
    said = {ICL: ["rrrw" * 10], ("icl", "random", 1): ["rooo" * 10]}
    page = visit(study({MODEL: {f"a-long-name-of-task-{n}": ("ooor" * 10, said) for n in range(9)}}))
    assert page.inner_text("h1") == f"On {MODEL}, icl random 5-shot raised mean accuracy{ONE_DRAW}."
    finding = page.inner_text(".finding")
    assert "+50.0 points" in finding and "over 9 tasks of 40 examples" in finding
    assert "Its largest part, +75.0 points, is label space" in finding
    assert {"zero-shot", "icl", "Mean", "95% interval", "Discrimination"} <= set(
        page.locator("aside dt").all_text_contents()
    )
    assert page.locator("[data-save^='trial-'][data-save*='shot-factors']").count() == 1
    settings = page.text_content("footer")
    assert "40 rows (at most 200 were asked for)" in settings and not set("{[") & set(settings)
    assert page.locator("#runs a").count() == 9
    assert_fits(page)


def test_a_mean_says_how_many_examples_it_rests_on(visit, study):
    tasks = {"none": ("o" * 30, {ICL: ["r" * 30]}), "one": ("wr", {ICL: ["r-"]})}
    page = visit(study({"m": tasks}, ["gain", "w2r"]))
    beside = page.locator("table", has_text="Over the tasks, beside").locator("tbody tr").all_text_contents()
    assert beside[1:3] == ["- m (2 tasks of 1 to 30 examples)+100.0-", "- m (1 task of 1 example)-100.0"]
    assert "100.0 of 1" in page.locator("table", has_text="W2R by task").inner_text()
    assert "one rests on as few as 1 example" in page.inner_text("header")


def test_the_finding_of_several_models_claims_only_what_is_clear(study):
    said = {"wins": "rrrr", "loses": "wwww", "ties": "wwrr"}
    folder = study({name: {"t": ("rrww" * 10, {ICL: [letters * 10]})} for name, letters in said.items()})
    headline, paragraphs = study_finding(read_results(folder))
    assert (
        headline
        == "The best condition clearly beats zero-shot on 1 of the 3 models, for this one draw of demonstrations."
    )
    assert [sentences[0].partition("5-shot ")[2] for sentences in paragraphs] == [
        f"{verb} mean accuracy{ONE_DRAW}." for verb in ("raised", "lowered", "made no clear difference to")
    ]


def right(count, size=100):
    return "r" * count + "w" * (size - count)


def test_conditions_are_ranked_on_the_tasks_that_they_share(study):
    one = ("icl", "random", 1)
    easy, hard = {ICL: [right(76)], one: [right(98)]}, {ICL: ["-" * 100], one: [right(12)]}
    headline, (rest,) = study_finding(
        read_results(study({"m": {"easy": (right(10), easy), "hard": (right(10), hard)}}))
    )
    assert headline.startswith("On m, icl random 1-shot raised") and "+88.0 points" in rest[0]
    assert "leaves out hard" in rest[1]


@pytest.mark.parametrize("models", [["m"], ["m", "n"]])
def test_the_commonest_answer_earns_no_praise(study, models):
    folder = study({name: {"t": ("o" * 100, {ICL: ["rw" * 50]})} for name in models}, majority=0.5)
    said = (
        "no better than always giving the commonest"
        if len(models) == 1
        else "commonest answer on none of the 2"
    )
    assert said in study_finding(read_results(folder)).headline


@pytest.mark.parametrize("models", [["m"], ["m", "n"]])
def test_a_task_that_fell_is_in_the_headline(study, models):
    tasks = {
        "small": (right(0, 30), {ICL: [right(30, 30)]}),
        "large": (right(180, 200), {ICL: [right(126, 200)]}),
    }
    headline = study_finding(read_results(study(dict.fromkeys(models, tasks)))).headline
    assert "lowered the score on large" + " by 27.0 points" * (len(models) == 1) in headline


def test_a_mask_that_loses_to_its_strongest_baseline_is_said_to(study):
    data = read_results(study({"m": {"t": (right(10), {ICL: [right(60)]})}}))
    versus = VersusBaseline(
        gain=-0.29, gain_interval=(-0.4, -0.2), condition="embeddings", reading="free", accuracy=0.89
    )
    rows = [data.rows[0], data.rows[1].model_copy(update={"versus_baseline": versus})]
    headline, (rest,) = study_finding(data.model_copy(update={"rows": rows}))
    assert "loses to the strongest baseline on average: -29.0 points" in headline and "raised" not in headline
    assert rest[0] == "It raised mean accuracy."


@pytest.mark.parametrize("damage", [{"task": "other"}, {"model": "other"}, {"metric": "other"}])
def test_a_study_whose_rows_are_damaged_is_refused(study, capsys, damage):
    path = study({"m": {"t": ("rw", {ICL: ["rr"]})}}) / "results.json"
    data = json.loads(path.read_text())
    data["results"][1] |= damage
    path.write_text(json.dumps(data))
    assert main(["report", str(path.parent)]) == 2 and "damaged" in capsys.readouterr().err


def test_a_study_and_its_runs_link_to_each_other(tab, drawn, tmp_path):
    out = tmp_path / "my #1 study"
    described = {"name": "<b>ours", "tasks": [str(write_task(tmp_path, test=4))]}
    described |= {"models": [str(make_speaker(tmp_path / "speaker"))], "amplify": {"shots": 1, "train": 4}}
    (tmp_path / "study.yaml").write_text(json.dumps(described))
    assert main(["run", str(tmp_path / "study.yaml"), "--out", str(out), "--device", "cpu"]) == 0
    tab.goto((out / "report.html").as_uri())
    assert "the strongest baseline on" in tab.inner_text(".finding")
    terms = set(tab.locator("aside dt").all_text_contents())
    assert {"Total Diff", "Placement", "free", "ranked", "calibrated"} <= terms
    assert not {"contextual", "channel", "Micro-F1", "ISIF"} & terms
    rivalry = (
        tab.locator("table", has_text="against the strongest baseline").locator("td").all_text_contents()
    )
    (mask,) = (row for row in read_results(out).rows if row.versus_baseline)
    assert rivalry[-1] == f"{100 * mask.accuracy:.1f} - {100 * mask.versus_baseline.accuracy:.1f}"
    assert_links_lead_to_the_sections(tab)
    assert_fits(tab)
    tab.click("#runs a")
    assert tab.inner_text("nav.study") == "← The study <b>ours"
    tab.click("nav.study a")
    assert tab.inner_text("header .about") == "icl-engine study · <b>ours"

    (page,) = out.glob("runs/*/report.html")
    written = page.read_bytes()
    assert main(["report", str(page.parent)]) == 0 and page.read_bytes() == written
