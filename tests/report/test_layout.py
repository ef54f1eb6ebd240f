"""The page on paper, on a phone and in the dark theme, in a real browser."""

import io
from xml.etree import ElementTree

import pytest
from browsing import assert_fits, assert_links_lead_to_the_sections, printed_text
from PIL import Image
from scripted import Scripted, numbered_task

import icl_engine as icl
from icl_engine.methods.catalog import PAPER_GRID
from icl_engine.results.folder import read_results


def brightness(element):
    """The darkest and the lightest pixel of an element, and that of its corner, from 0 to 255."""
    image = Image.open(io.BytesIO(element.screenshot())).convert("L")
    return *image.getextrema(), image.getpixel((1, 1))


def test_a_printed_page_has_whole_cells_and_its_folded_parts(visit, long_texts):
    page = visit(long_texts)
    page.set_viewport_size({"width": 320, "height": 600})
    printed = printed_text(io.BytesIO(page.pdf()))
    cells = page.locator("#rows td div, td:not(#rows td), footer dd").all_text_contents()
    assert [cell for cell in cells if "".join(cell.split()) not in printed] == []
    assert "Eachmovefromzero-shot" in printed and "Showall" not in printed
    assert not page.locator("details[open], .printed").count()


def test_a_comparison_is_printed_with_each_run_in_full(visit, script, drawn):
    page = visit(*(script.decompose("ow", {("di",): ["rw"]}, name=name) for name in "ab"))
    assert printed_text(io.BytesIO(page.pdf())).count("Eachmovefromzero-shot") == 2
    assert_links_lead_to_the_sections(page)


def test_a_text_that_is_cut_on_screen_offers_the_rest(visit, long_texts):
    page = visit(long_texts)
    page.set_viewport_size({"width": 320, "height": 600})
    page.click("nav a[href='#examples']")
    buttons = page.get_by_role("button", name="Show all")
    buttons.nth(2).wait_for()
    cut = "boxes => boxes.filter(box => box.scrollHeight > box.clientHeight).length"
    assert buttons.count() == page.locator("#rows td div").evaluate_all(cut) == 3
    for _ in range(3):
        buttons.first.click()
    assert page.locator("#rows td div").evaluate_all(cut) == 0
    assert_links_lead_to_the_sections(page)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("label", "count"),
    [
        ("a complaint about the delivery of parcel {} which arrived damaged", 5),
        ("配送中に破損した荷物についての苦情{}", 3),
        ("a_long_name_of_intent_{}_here", 45),
    ],
)
def test_a_confusion_matrix_of_long_labels_fits(tab, tmp_path, label, count):
    task = numbered_task([label.format(number) for number in range(count)], count, 2 * count)

    def answer(prompt):
        return task.labels[int(prompt.rpartition("row ")[2].partition(".")[0]) // 2 % count]

    icl.compare(Scripted(answer), task, settings="zero-shot", placement="user", out=tmp_path)
    tab.goto((tmp_path / "report.html").as_uri())
    assert_fits(tab)
    shown = tab.locator("#the-errors svg.wide text").evaluate_all(
        "texts => texts.filter(text => text.style.fontSize === '8px').map(text => +text.textContent)"
    )
    assert sum(shown) == 2 * min(count, 20)


def test_the_heat_map_of_the_papers_grid_fits(visit, script, clear_win):
    cells = [{"p": p, "alpha": alpha, "accuracy": 1} for p in PAPER_GRID.ps for alpha in PAPER_GRID.alphas]
    mask = read_results(clear_win).masks[0].as_json() | {"p": 0.05, "alpha": 1.1}
    mask["grid"]["cells"] = [*cells[:-1], cells[-1] | {"accuracy": None}]
    assert_fits(visit(script.amplify(*["rw"] * 4, name="paper", masks=[mask])))


def test_the_dark_theme_leaves_paper_and_saved_charts_dark_on_white(visit, script):
    page = visit(script.decompose("rw", {}))
    page.emulate_media(color_scheme="dark")
    for part in ("h1", "#accuracy table", "#accuracy svg.wide", "#accuracy svg.wide text >> nth=0"):
        darkest, lightest, _ = brightness(page.locator(part))
        assert darkest < 40 and lightest > 180, part
    assert brightness(page.locator("#accuracy svg.wide"))[2] < 40
    with page.expect_download() as download:
        page.click("[data-save]")
    saved = ElementTree.parse(download.value.path())
    assert saved.find("{*}rect").get("fill") == "white"
    assert {"fill: #1f2933" in x.get("style") for x in saved.iterfind(".//{*}text[@style]")} == {True}
    page.emulate_media(media="print")
    darkest, _, corner = brightness(page.locator("#accuracy svg.wide"))
    assert darkest < 60 and corner == 255
