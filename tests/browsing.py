"""What must hold of every page in a browser."""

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
    for width in (390, 880, 1280):
        page.set_viewport_size({"width": width, "height": 720})
        faults = page.evaluate(_FAULTS)
        assert not faults, (width, faults)
