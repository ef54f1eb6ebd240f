"""The page in a real browser."""

import os
import shutil
from dataclasses import replace
from xml.etree import ElementTree

import pytest
from playwright.sync_api import sync_playwright
from speakers import write_task

import icl_engine as icl
from icl_engine.report.page import write_report

ICL = ("icl", "random", 5)


@pytest.fixture(scope="module")
def browser():
    found = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if not found:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("no Chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=found)


@pytest.fixture
def visit(browser, tmp_path):
    """Opens the page of some folders. It must load nothing but itself, and raise no error."""
    page, path, events = browser.new_page(offline=True), tmp_path / "page.html", []
    page.on("request", lambda request: events.append(request.url))
    page.on("console", lambda message: events.append(message.text))
    page.on("pageerror", lambda error: events.append(error))

    def visit(*folders):
        write_report(folders, path)
        page.goto(path.as_uri())
        return page

    yield visit
    page.close()
    assert events == [path.as_uri()]


def column(page, number):
    return page.locator(f"#rows td:nth-child({number})").all_text_contents()


def test_the_page_leads_with_the_finding_and_saves_its_charts(visit, clear_win):
    page = visit(clear_win)
    assert page.inner_text("h1") == "On reviews, the attribution mask raised accuracy from 20.0% to 80.0%."
    charts = page.eval_on_selector_all("[data-save]", "buttons => buttons.map(button => button.dataset.save)")
    assert charts == [
        f"{name}.svg" for name in ("accuracy", "factors", "flow-amplified", "flow-few-shot", "grid", "layers")
    ]
    with page.expect_download() as download:
        page.click("[data-save='factors.svg']")
    assert download.value.suggested_filename == "factors.svg"
    assert "Discrimination" in ElementTree.parse(download.value.path()).getroot().itertext()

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

    page.set_viewport_size({"width": 380, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") == 380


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
    page.fill("#search", "REVIEW 999")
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
    assert page.locator("[data-save='readings.svg']").count() == 1
    table = page.locator("table", has_text="in each reading").locator("tbody td:last-child")
    assert [cell.split()[0] for cell in table.all_text_contents()] == [
        f"{100 * x:.1f}" for x in run.calibrated.values()
    ]
    page.select_option("#before", label="embeddings")
    page.select_option("#after", label="retrieval, calibrated")
    expected = [x["calibrated"]["label"] for x in run.responses if x["condition"] == "retrieval"]
    assert page.locator("#rows td:nth-child(5) div").all_text_contents() == expected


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
    charts = [each.text_content() for each in section.locator("svg").all()]
    assert "Training accuracy" in charts[0] and "Head" in charts[1] and "In the vector" in charts[1]
    assert "mask" not in " ".join(page.locator("header, section").all_inner_texts()).lower()


def test_the_page_of_orders_and_templates(visit, tiny_engine, tmp_path):
    templates = {"<b>$x$": "<i>{input}</i> {answer}", "plain": "{input} {answer}"}
    options = {"shots": 2, "seeds": [0, 1], "orders": 2, "test": 2, "placement": "user", "max_new_tokens": 3}
    icl.compare(tiny_engine, write_task(tmp_path), template=templates, out=tmp_path / "run", **options)
    page = visit(tmp_path / "run")
    section = page.locator("section", has=page.locator("h2", has_text="The spread"))
    assert section.locator("thead th").all_text_contents() == ["Condition", "Orders", "Seeds", "Templates"]
    assert "Seed 1" in section.locator("svg").text_content()
    assert "icl random 2-shot (<b>$x$), seed 1, order 1" in page.locator("#after option").all_text_contents()
    assert (
        "<i>{input}</i> {answer}" in page.locator(".facts").inner_text()
        and not page.locator("main i, main b").count()
    )
