"""The page in Firefox, which keeps its history, saves files and prints otherwise than Chromium does."""

import base64
import io
import os
from xml.etree import ElementTree

import pytest
from browsing import printed_text, program
from selenium import webdriver
from selenium.webdriver.support.ui import Select, WebDriverWait

from icl_engine.report.page import write_report


@pytest.fixture(scope="module")
def downloads(tmp_path_factory):
    return tmp_path_factory.mktemp("downloads")


@pytest.fixture(scope="module")
def firefox(downloads):
    """Firefox in the dark theme, with no network. Selenium is given both programs, so it fetches neither."""
    options = webdriver.FirefoxOptions()
    options.binary_location = program("firefox-esr", "firefox")
    options.add_argument("--headless")
    for name, value in {
        "network.dns.disabled": True,
        "layout.css.prefers-color-scheme.content-override": 0,
        "browser.download.folderList": 2,
        "browser.download.dir": str(downloads),
    }.items():
        options.set_preference(name, value)
    service = webdriver.FirefoxService(program(os.environ.get("GECKODRIVER", "geckodriver")))
    with webdriver.Firefox(options, service) as driver:
        yield driver


def visit(firefox, folder):
    write_report([folder], folder / "report.html")
    firefox.get((folder / "report.html").as_uri())
    return lambda selector: firefox.find_element("css selector", selector)


def test_back_forward_and_reloading_keep_the_filters_and_their_rows(firefox, script, drawn, tmp_path):
    said = {("icl", "random", 5): ["rrrr" * 100], ("di",): ["rwwr" * 100]}
    find = visit(firefox, script.decompose("orwf" * 100, said))
    (tmp_path / "other.html").write_text("another page")
    Select(find("#after")).select_by_visible_text("di")
    Select(find("#change")).select_by_value("Right → wrong")
    find("#search").send_keys("1")
    firefox.refresh()
    find("#next").click()
    find("nav a[href='#examples']").click()

    def state():
        values = [find(f"#{name}").get_property("value") for name in ("before", "after", "change", "search")]
        return values, find("#after-name").text, find("#count").text, find("#rows td").text

    firefox.get((tmp_path / "other.html").as_uri())
    found = [str(index) for index in range(1, 400, 4) if "1" in str(index)]
    back, forward = firefox.back, firefox.forward
    for moves in ([back], [firefox.refresh], [back], [forward], [forward, back]):
        for move in moves:
            move()
        assert state() == (["0", "2", "Right → wrong", "1"], "di", "26 to 46 of 46", found[25])


def test_a_chart_is_saved_dark_on_white_and_the_page_is_printed_whole(firefox, long_texts, downloads):
    find = visit(firefox, long_texts)
    assert find("body").value_of_css_property("background-color") == "rgb(20, 25, 31)"
    button = find("[data-save$='accuracy.svg']")
    button.click()
    file = downloads / button.get_attribute("data-save")
    WebDriverWait(firefox, 20, 0.05).until(lambda _: file.exists() and file.read_bytes().endswith(b"</svg>"))
    saved = ElementTree.parse(file)
    styles = {each.text: each.get("style") for each in saved.iterfind(".//{*}text")}
    assert "fill: #1f2933" in styles["Accuracy (%)"] and saved.find("{*}rect").get("fill") == "white"
    assert "Task reviews, 2 test examples" in " ".join(styles)

    printed = printed_text(io.BytesIO(base64.b64decode(firefox.print_page())))
    assert "alongtext" * 40 + "input1" in printed and "soverywordy" * 40 + "response" in printed
    assert "Eachmovefromzero-shot" in printed and "Judgeit." in printed
