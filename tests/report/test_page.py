"""The page in a real browser."""

import re
from dataclasses import replace
from xml.etree import ElementTree

import pytest
from browsing import assert_fits
from speakers import write_task

import icl_engine as icl
from icl_engine.cli.main import main
from icl_engine.methods.catalog import PAPER_GRID
from icl_engine.report.page import write_report
from icl_engine.tasks.task import Example, Task

ICL = ("icl", "random", 5)


def column(page, number):
    return page.locator(f"#rows td:nth-child({number})").all_text_contents()


def test_the_page_leads_with_the_finding_and_saves_its_charts(visit, clear_win):
    page = visit(clear_win)
    assert (
        page.inner_text("h1")
        == "On reviews, the attribution mask raised accuracy from 20.0% to 80.0%, for this one draw of training rows."
    )
    charts = page.eval_on_selector_all("[data-save]", "buttons => buttons.map(button => button.dataset.save)")
    assert [re.sub(r"reviews-model-attribution-\w{6}-", "", name) for name in charts] == [
        f"{name}.svg" for name in ("accuracy", "factors", "flow-amplified", "flow-few-shot", "grid", "layers")
    ]
    with page.expect_download() as download:
        page.click("[data-save$='factors.svg']")
    assert download.value.suggested_filename == charts[1] != "factors.svg"
    saved = " ".join(x.text for x in ElementTree.parse(download.value.path()).iterfind(".//{*}text"))
    assert "Discrimination" in saved and "The three factors." in saved
    assert "Task reviews, 100 test examples; model a/model; attribution." in saved

    assert page.inner_text("#after-name") == "amplified"
    kinds = set(page.locator("#change option").all_text_contents())
    assert {
        "Wrong → right (70)",
        "Right → wrong (10)",
        "Factor: format (20)",
        "Form: OOS → ISIF (50)",
    } <= kinds
    page.select_option("#change", "Right → wrong")
    assert column(page, 1) == [str(index) for index in range(8, 100, 10)]
    page.select_option("#after", label="random")
    assert page.inner_text("#count") == "No example matches"
    assert_fits(page)


def test_data_and_responses_stay_text(visit, script):
    text = "</script><!--<script><img src=x><b>$x$ &amp; {{ 1 }}"
    task = script.task(2, text, text="<i>{}\u2028\ud800", groups=(text,))
    page = visit(script.decompose([text, None], {("di",): ["rw"]}, task))
    assert text in page.inner_text("h1") and text in page.title()
    assert column(page, 4) == [f"wrong · OOS{text}", "no response"]
    assert page.locator("img, b, i").count() == 0


def test_ten_thousand_examples_are_searched_and_paged(visit, script):
    page = visit(script.decompose("orwf" * 2500, {ICL: ["rwwr" * 2500]}))
    assert page.inner_text("#count") == "1 to 25 of 10,000" and len(column(page, 1)) == 25
    page.select_option("#change", "Wrong → right")
    page.click("#next")
    assert page.inner_text("#count") == "26 to 50 of 5,000" and column(page, 1)[0] == "51"
    page.fill("#search", '"REVIEW 999"')
    assert column(page, 1) == ["999", "9991", "9992", "9995", "9996", "9999"]


def test_responses_are_compared_across_runs_on_the_same_examples_only(visit, script):
    task = script.task(3, kind="open")
    backwards = replace(task, test=task.test[::-1])
    page = visit(
        script.decompose(["a0", "a1", "a2"], {}, task, "a"),
        script.decompose(["b2", "b1", "b0"], {}, backwards, "b"),
        script.decompose(["c0"], {}, script.task(1, kind="open"), "c"),
    )
    assert "c is not paired with a" in page.inner_text("main")
    assert page.locator("#after option[disabled]").all_text_contents() == ["c: zero-shot"]
    page.select_option("#after", label="b: zero-shot")
    assert column(page, 5) == ["wrongb0", "wrongb1", "wrongb2"]
    page.select_option("#before", label="c: zero-shot")
    assert column(page, 5) == ["wrongc0"]


@pytest.mark.filterwarnings("ignore:.*hold no label")
def test_readings_and_baselines_are_on_the_page(visit, tiny_engine, tmp_path):
    task = icl.load_task(write_task(tmp_path, test=6))
    run = icl.amplify(
        tiny_engine, task, method="random-fixed", shots=1, max_new_tokens=3, out=tmp_path / "run"
    )
    page = visit(tmp_path / "run")
    assert "the strongest baseline" in page.inner_text("h1")
    assert page.locator("[data-save$='readings.svg']").count() == 1
    table = page.locator("table", has_text="in each reading").locator("tbody td:last-child")
    assert [cell.split()[0] for cell in table.all_text_contents()] == [
        f"{100 * x:.1f}" for x in run.calibrated.values()
    ]
    page.select_option("#before", label="embeddings")
    page.select_option("#after", label="retrieval, calibrated")
    expected = [x["calibrated"]["label"] for x in run.responses if x["condition"] == "retrieval"]
    assert page.locator("#rows td:nth-child(5) div").all_text_contents() == expected
    assert not page.locator("#rows td:nth-child(5) .cut").count()
    assert_fits(page)


def test_the_page_of_a_function_vector(visit, tiny_engine, tmp_path):
    icl.amplify(
        tiny_engine,
        write_task(tmp_path),
        method="function-vector",
        train=4,
        test=2,
        shots=2,
        out=tmp_path / "run",
    )
    page = visit(tmp_path / "run")
    assert "the function vector" in page.locator("h1").inner_text()
    section = page.locator("section", has=page.locator("h2", has_text="The vector"))
    charts = [each.text_content() for each in section.locator("svg.wide").all()]
    assert "Training accuracy" in charts[0] and "Head" in charts[1] and "In the vector" in charts[1]
    assert "mask" not in " ".join(page.locator("header, section").all_inner_texts()).lower()
    assert_fits(page)


def test_the_page_of_orders_and_templates(visit, tiny_engine, tmp_path):
    templates = {"<b>$x$": "<i>{input}</i> {answer}", "plain": "{input} {answer}"}
    options = {"shots": 2, "seeds": [0, 1], "orders": 2, "test": 2, "placement": "user", "max_new_tokens": 3}
    icl.compare(tiny_engine, write_task(tmp_path), template=templates, out=tmp_path / "run", **options)
    page = visit(tmp_path / "run")
    section = page.locator("section", has=page.locator("h2", has_text="The spread"))
    assert section.locator("thead th").all_text_contents() == ["Condition", "Orders", "Seeds", "Templates"]
    assert "Seed 1" in section.locator("svg.wide").text_content()
    assert "icl random 2-shot (<b>$x$), seed 1, order 1" in page.locator("#after option").all_text_contents()
    before, after = (page.inner_text(f"#{side}-name") for side in ("before", "after"))
    assert before.startswith("zero-shot " + re.search(r"\(.*\)", after)[0])
    assert (
        "<i>{input}</i> {answer}" in page.locator(".facts").inner_text()
        and not page.locator("main i, main b").count()
    )
    assert_fits(page)


def test_back_forward_and_reloading_keep_the_filters_and_their_rows(visit, script, tmp_path):
    page = visit(script.decompose("orwf" * 100, {ICL: ["rrrr" * 100], ("di",): ["rwwr" * 100]}))
    (tmp_path / "other.html").write_text("another page")
    page.select_option("#after", label="di")
    page.select_option("#change", "Right → wrong")
    page.fill("#search", "1")
    page.click("#next")

    def state():
        values = [page.input_value(f"#{name}") for name in ("before", "after", "change", "search")]
        return values, page.inner_text("#after-name"), page.inner_text("#count"), column(page, 1)

    left = state()
    assert left[:3] == (["0", "2", "Right → wrong", "1"], "di", "26 to 46 of 46")
    page.goto((tmp_path / "other.html").as_uri())
    for moves in ([page.go_back], [page.go_back, page.go_forward], [page.reload]):
        for move in moves:
            move()
        assert state() == left


def test_reloading_keeps_a_search_that_was_just_typed_even_after_a_link(visit, script):
    page = visit(script.decompose("orwf" * 5, {}))
    page.locator("#search").press_sequentially("17")
    for _ in range(3):
        page.reload()
        assert page.input_value("#search") == "17" and column(page, 1) == ["17"]
        page.click("nav a[href='#examples']")


def test_the_focus_stays_in_view_as_pages_are_turned_by_keyboard(visit, script):
    page = visit(script.decompose("orwf" * 15, {}))
    for width in (320, 1280):
        page.set_viewport_size({"width": width, "height": 600})
        page.focus("#next")
        for count, focused in (("26", "next"), ("51", "previous"), ("26", "previous"), ("1", "next")):
            page.keyboard.press("Enter")
            assert page.inner_text("#count").split()[0] == count
            box = page.locator(f"#{focused}:focus").bounding_box()
            assert 0 <= box["y"] <= 600 - box["height"]


def test_turning_a_page_shows_its_first_row(visit, script):
    page = visit(script.decompose("orwf" * 20, {}))
    for button, first in (("#next", "25"), ("#previous", "0")):
        page.click(button)
        cell = page.locator("#rows td").first
        assert cell.inner_text() == first and 0 < cell.bounding_box()["y"] < page.viewport_size["height"] / 2


def test_search_finds_words_in_any_order(visit, script):
    page = visit(script.decompose("rrof", {}, script.task(4, text="The cafe\u0301  was\nfull {}")))
    for query, found in {
        "full CAFÉ": "0123",
        "hard the 2": "2",
        "café poor": "3",
        '"café was full 1"': "1",
        "“was café”": "",
        '"': "0123",
    }.items():
        page.fill("#search", query)
        assert "".join(column(page, 1)) == found, query


def test_search_ignores_accents_and_the_punctuation_around_words(visit, script):
    texts = ["A flimsy shelf, 1,000 cm", "Café Łódź isn’t open?", "C++ 1 and 000, Straße", "か cafeteria"]  # noqa: RUF001
    task = replace(script.task(4), test=tuple(Example(text, ("good",)) for text in texts))
    page = visit(script.decompose("rrrr", {}, task))
    for query, found in {
        "shelf, flimsy": "0",
        "(shelf,flimsy).": "0",
        "shelf , flimsy": "0",
        '"shelf, flimsy"': "",
        "1,000": "0",
        "cafe": "13",
        "café lodz isn't": "1",
        "c++ strasse": "2",
        "?": "1",
        "が": "",
    }.items():
        page.fill("#search", query)
        assert "".join(column(page, 1)) == found, query


@pytest.mark.parametrize("order", [1, -1])
def test_a_comparisons_table_and_examples_follow_its_headline(visit, script, drawn, capsys, order):
    one = ("icl", "random", 1)
    ahead = script.decompose("oooo" * 5, {one: ["rwww" * 5], ICL: ["rrrw" * 5]}, name="ahead")
    behind = script.decompose("rooo" * 5, {one: ["rrww" * 5], ICL: ["wwww" * 5]}, name="behind")
    folders = [ahead, behind][::order]
    page = visit(*folders)
    assert page.inner_text("h1").startswith(
        "ahead (icl random 5-shot) is ahead of behind (icl random 1-shot)"
    )
    interval = re.search(r"\+25.0 points \(95% interval (\S+) to (\S+)\)", page.inner_text("h1"))
    best = f"+25.0 [{interval[1]}, {interval[2]}]"
    assert page.inner_text("#paired-differences caption").startswith("ahead minus behind")
    rows = [row.split("\t") for row in page.locator("#paired-differences tbody tr").all_inner_texts()]
    assert rows[0][:2] == ["The best of each: icl random 5-shot minus icl random 1-shot", best]
    assert (rows[1][0], rows[1][1][:5], rows[1][-1]) == ("zero-shot", "-25.0", "0.0 - 25.0")
    names = [page.inner_text(f"#{side}-name") for side in ("before", "after")]
    assert names == ["behind: icl random 1-shot", "ahead: icl random 5-shot"]
    assert main(["report", *map(str, folders), "--out", str(script.root / "both.html")]) == 0
    assert best in capsys.readouterr().out


@pytest.mark.filterwarnings("ignore:Moved the earlier")
def test_a_page_that_is_written_anew_opens_on_its_own_headline(visit, script, drawn):
    one = ("icl", "random", 1)
    page = visit(script.decompose("oo", {one: ["rr"], ICL: ["rw"]}, name="a"))
    page.fill("#search", "review")
    write_report([script.decompose("oo", {one: ["rw"], ICL: ["rr"]}, name="b")], script.root / "page.html")
    page.reload()
    assert page.inner_text("#after-name") == "icl random 5-shot"


def test_cut_responses_are_marked_and_can_be_listed(visit, script):
    page = visit(script.decompose("ocoo", {ICL: ["rrrc"]}))
    marked = [["cut at the token limit" in cell for cell in column(page, number)] for number in (4, 5)]
    assert marked == [[False, True, False, False], [False, False, False, True]]
    page.select_option("#change", "Cut at the token limit")
    assert column(page, 1) == ["1", "3"]


@pytest.mark.parametrize(
    ("second", "said"),
    [
        (
            "rrrr",
            "b (icl random 5-shot) is better than a (icl random 5-shot), by more than chance: +50.0 points",
        ),
        (
            "wwww",
            "a (icl random 5-shot) is better than b (icl random 5-shot), by more than chance: +50.0 points",
        ),
        ("wwrr", "Neither b (icl random 5-shot) nor a (icl random 5-shot) is better: +0.0 points"),
        ("wwwr", "a (icl random 5-shot) is ahead of b (icl random 5-shot), but that could be chance: +25.0"),
    ],
)
def test_runs_side_by_side_say_which_is_better(visit, script, drawn, second, said):
    folders = [
        script.decompose("o" * 20, {ICL: [x * 5]}, name=name) for name, x in (("a", "rrww"), ("b", second))
    ]
    assert visit(*folders).inner_text("h1").startswith(said)


def test_many_runs_with_long_names_are_all_in_view(visit, script, drawn):
    model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    folders = [
        script.amplify(*["rw"] * 4, name=f"amplify-tickets-{n}a3f9c21e", model=model) for n in range(6)
    ]
    assert_fits(visit(*folders))


def test_a_sweep_under_several_seeds(visit, script):
    said = {("icl", "random", shots): ["rrwo" * 5, "rwww" * 5] for shots in (1, 4)}
    page = visit(script.decompose("ooof" * 5, said))
    assert "Seeds\n2, averaged" in page.inner_text(".facts") and "25.0 to 50.0" in page.inner_text("main")
    factors = page.locator("figure", has_text="The three factors of icl random by the number")
    assert all(x in factors.locator("svg.wide").text_content() for x in ("Label space", "Format", "Discrim"))
    page.select_option("#after", label="icl random 4-shot, seed 1")
    assert column(page, 5)[:2] == ["right · ISIFgood", "wrong · ISIFgood"]
    assert_fits(page)


def test_an_open_task_with_groups_and_its_settings(visit, script):
    task = script.task(4, kind="open", groups=("high_school_government_and_politics", "law"))
    config = {"shots": 5, "test": 200, "train": 48, "ps": [0.1, 0.2], "model_identity": {"dtype": "float32"}}
    page = visit(script.amplify(["so good", "no", "good", "no"], "rrrr", "rwrr", "wwww", task, config=config))
    law = page.locator("section", has_text="By group").locator("tr", has_text="law").locator("td")
    assert law.all_text_contents() == ["2", "0.0", "100.0 (+100.0)", "50.0 (+50.0)", "0.0 (+0.0)"]
    assert "Contains" in page.inner_text("main") and "Discrimination" not in page.inner_text("main")
    page.fill("#search", "law")
    assert column(page, 1) == ["1", "3"]
    settings = dict(
        zip(*(page.locator(f"footer {x}").all_text_contents() for x in ("dt", "dd")), strict=True)
    )
    assert {
        "test": "4 rows (at most 200 were asked for)",
        "train": "48 rows",
        "ps": "0.1, 0.2",
        "model_identity · dtype": "float32",
    }.items() <= settings.items()
    assert_fits(page)


def test_a_span_task(visit, script):
    test = (Example("Ada met Bo", ("person: Ada, Bo",), pairs=(("Ada", "person"), ("Bo", "person"))),) * 2
    task = Task(
        "names", "spans", ("person",), (), test, "Do it.", metric="f1", formats={"person": ("person",)}
    )
    page = visit(script.decompose(["Hm.", "city: Ada"], {ICL: [["person: Ada", "person: Ada, Bo"]]}, task))
    assert column(page, 4) == ["score 0.0 · OOFHm.", "score 0.0 · IFOOScity: Ada"]
    assert column(page, 5)[0] == "score 66.7 · ISIFperson: Ada"
    assert "Higher score (2)" in page.locator("#change option").all_text_contents()
    assert "Faults removed per 100 sentences" in page.inner_text("main")
    assert_fits(page)


def test_a_search_of_the_papers_grid_with_no_winner(visit, script):
    cells = [{"p": p, "alpha": alpha, "accuracy": 0} for p in PAPER_GRID.ps for alpha in PAPER_GRID.alphas]
    mask = {"category": "", "file": "mask.safetensors", "p": None, "alpha": None, "tuning": None}
    mask |= {"train_rows": 48, "neurons": 10, "amplified_by_layer": [0, 0], "change_by_layer": [0, 0]}
    mask["grid"] = {"search": "exact", "loss_bound": 0, "trials": 7200, "cells": cells}
    page = visit(script.amplify("oooo", "rrww", "oooo", "oooo", p=None, alpha=None, masks=[mask]))
    assert "the search found no mask that helps" in page.inner_text("h1")
    grid = page.locator("figure", has_text="Accuracy of each cell").locator("svg.wide").text_content()
    assert "Winner" not in grid and "no winner" in page.inner_text(".facts")
    assert not page.locator("[data-save$='layers.svg']").count()
    assert_fits(page)
