"""Finding the browsers, and what must hold of every page in one."""

import os
import shutil

import pytest
from pypdf import PdfReader

_FAULTS = """async () => {
  document.querySelectorAll("details").forEach((each) => (each.open = true));
  for (const _ of [1, 2]) await new Promise(requestAnimationFrame);
  const shown = (selector) => [...document.querySelectorAll(selector)].filter((x) => x.getBoundingClientRect().width);
  const size = (text) => parseFloat(getComputedStyle(text).fontSize) * text.ownerSVGElement.getScreenCTM().a;
  return [
    ...shown("html, .table, .drawing").filter((x) => x.scrollWidth > x.clientWidth).map((x) => ["too wide", x]),
    ...shown("a, td, dd").filter((x) => x.getBoundingClientRect().right > innerWidth).map((x) => ["off screen", x]),
    ...shown("svg text").filter((x) => size(x) < 9.5).map((x) => ["too small", x]),
  ].map(([fault, x]) => `${fault}: ${x.ariaLabel ?? x.textContent.trim().slice(0, 60)}`);
}"""


def assert_fits(page):
    """On a phone, a tablet and a desktop, nothing runs off the screen and every chart can be read."""
    for width in (320, 880, 1280):
        page.set_viewport_size({"width": width, "height": 720})
        faults = page.evaluate(_FAULTS)
        assert not faults, (width, faults)


def assert_links_lead_to_the_sections(page):
    """Every section has a link, which brings its heading into view, even if it was folded."""
    links = page.locator("nav.contents a")
    targets = links.evaluate_all("links => links.map(link => link.hash)")
    sections = page.locator("section, footer").evaluate_all("parts => parts.map(part => `#${part.id}`)")
    assert sorted(targets) == sorted(set(sections))
    for link, target in zip(links.all(), targets, strict=True):
        link.dispatch_event("click")
        assert 0 <= page.locator(target).bounding_box()["y"] < page.viewport_size["height"], target


def program(*names):
    """The path of the first of these programs that is installed. Without one the test is skipped, or in CI fails."""
    found = next(filter(None, map(shutil.which, names)), None)
    return found or (pytest.fail if os.environ.get("CI") else pytest.skip)(f"no {names[0]} on PATH")


def printed_text(pdf):
    """The text of a PDF without its white space, which depends on where the lines break."""
    return "".join("".join(page.extract_text().split()) for page in PdfReader(pdf).pages)
