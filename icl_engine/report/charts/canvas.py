"""The look that the charts share, and their SVG."""

import html
import io
import re
import textwrap
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from icl_engine.report.figures import printable

# These are Okabe and Ito's colours, which colour-blind readers can tell apart.
BLUE, ORANGE, GREEN, RED, PINK, SKY = "#0072b2", "#e69f00", "#009e73", "#d55e00", "#cc79a7", "#56b4e9"
PALETTE = (BLUE, ORANGE, GREEN, PINK, RED, SKY)
FACTOR_COLOURS = (BLUE, ORANGE, PINK)
# The dark theme in page.css finds INK, MUTED and FAINT by these values, and replaces them.
INK, GREY, MUTED, FAINT = "#1f2933", "#9aa5b1", "#b8c4d0", "#e4e7eb"
_STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",  # text stays text, to search and to edit
    "text.parse_math": False,
    "font.sans-serif": ["DejaVu Sans", "Helvetica", "Arial"],
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": GREY,
    "figure.facecolor": "none",  # the page's own shows through, or a saved chart's white
    "axes.facecolor": "none",
    "legend.frameon": False,
    **dict.fromkeys(("text.color", "axes.labelcolor", "xtick.color", "ytick.color"), INK),
}
NARROW = (
    3.25  # inches, with the labels: the width of a paper's column, which also fits a screen of 320 pixels
)
PAD, _LEAST_AXES = 0.06, 0.6  # inches
_LINE = 0.15  # the height in inches of a line of text


@dataclass(frozen=True)
class Drawing:
    width: float  # in points, as is the height
    height: float
    marks: str  # what its <svg> element holds

    @property
    def text(self) -> str:
        return html.unescape(" ".join(re.findall(r">([^<]*)</text>", self.marks)))


@dataclass(frozen=True)
class Chart:
    name: str  # the name of its file, without the suffix
    title: str
    wide: Drawing
    narrow: Drawing | None  # for a phone, where the wide one does not fit
    size: tuple[float, float]  # of the wide drawing's axes, in inches
    draw: Callable[[Axes], None]


def chart(name: str, title: str, size: tuple[float, float], draw: Callable[[Axes], None]) -> Chart:
    """Draw a chart, and draw it again for a phone if it is too wide for one. `size` is that of its axes in inches."""
    name = slug(name)[:100]
    wide = _drawn(name, size, draw, False)
    narrow = _drawn(f"{name} narrow", size, draw, True) if wide.width > 72 * NARROW else None
    return Chart(name, title, wide, narrow, size, draw)


def slug(text: str) -> str:
    return re.sub(r"\W+", "-", text).strip("-").lower()


@contextmanager
def laid_out(
    size: tuple[float, float], draw: Callable[[Axes], None], narrow: bool, settings: dict[Any, Any]
) -> Iterator[Figure]:
    """Yield a chart's figure for saving, under the charts' style and further `settings` of matplotlib."""
    defaults = {key: value for key, value in matplotlib.rcParamsDefault.items() if key != "backend"}
    with matplotlib.rc_context(defaults | _STYLE | settings):
        figure = Figure(figsize=(min(size[0], NARROW), size[1]) if narrow else size)
        axes = figure.add_axes((0, 0, 1, 1), label="narrow" if narrow else "wide")
        draw(axes)
        if narrow:
            _make_narrow(figure, axes)
        yield figure


def _drawn(salt: str, size: tuple[float, float], draw: Callable[[Axes], None], narrow: bool) -> Drawing:
    output, metadata = io.StringIO(), dict.fromkeys(("Creator", "Date", "Format", "Type"))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the viewer's fonts draw the text
        with laid_out(size, draw, narrow, {"svg.hashsalt": salt}) as figure:
            figure.savefig(output, format="svg", bbox_inches="tight", pad_inches=PAD, metadata=metadata)
    parts = re.search(r'<svg[^>]* viewBox="0 0 (\S+) (\S+)"[^>]*>(.*)</svg>', output.getvalue(), re.DOTALL)
    assert parts
    # Nothing refers to the groups' ids, and they would repeat among the charts of a page.
    return Drawing(float(parts[1]), float(parts[2]), re.sub(r'<g id="[^"]*"', "<g", parts[3]))


def _make_narrow(figure: Figure, axes: Axes) -> None:
    """Narrow the axes to leave their labels room. The legend and the x label get the chart's whole width."""
    key, under = axes.get_legend(), axes.get_xlabel()
    axes.set_xlabel("")
    if key:
        key.set_in_layout(False)
    for _ in range(2):  # some labels move with the axes' width
        box = figure.get_tightbbox()
        if (excess := box.width + 2 * PAD - NARROW) <= 0:
            break
        figure.set_figwidth(max(_LEAST_AXES, figure.get_figwidth() - excess))
    left = box.x0 / figure.get_figwidth()
    lines = "\n".join(label(line, 40) for line in under.splitlines())
    axes.set_xlabel(lines, loc="right" if len(under) > 20 else "center")
    if key:
        key.set_in_layout(True)
        key.set_bbox_to_anchor((left, 1))


def is_narrow(axes: Axes) -> bool:
    return axes.get_label() == "narrow"


def label(text: str, width: int = 40) -> str:
    return textwrap.fill(printable(text), width)


def name_rows(axes: Axes, places: Iterable[float], names: Sequence[str], width: int = 40) -> None:
    """Put names on the y axis. The figure grows where their lines need more room."""
    lines = [label(name, 15 if is_narrow(axes) else width) for name in names]
    axes.set_yticks(list(places), lines)
    figure, tallest = axes.get_figure(root=True), max(name.count("\n") + 1 for name in lines)
    assert figure
    figure.set_figheight(max(figure.get_figheight(), (_LINE * tallest + 0.05) * len(lines)))


def heat_map(axes: Axes, values: np.ndarray, colours: str, low: float, high: float, scale: str = "") -> None:
    """Draw values [rows, columns] as cells centred on their indices. `scale` is the label of a colour bar, if any."""
    y, x = (np.arange(size + 1) - 0.5 for size in values.shape)
    mesh = axes.pcolormesh(x, y, values, cmap=colours, vmin=low, vmax=high)
    if scale:
        bar = axes.figure.colorbar(mesh, cax=axes.inset_axes((1.02, 0, 0.025, 1)), label=scale)
        bar.solids.set_rasterized(False)  # type: ignore[union-attr]


def frame_cell(axes: Axes, column: int, row: int, **style: Any) -> Any:
    return axes.add_patch(Rectangle((column - 0.5, row - 0.5), 1, 1, fill=False, clip_on=False, **style))


def legend(axes: Axes, entries: Mapping[str, Any], columns: int = 4) -> None:
    """Put a legend above the axes, starting at their left edge."""
    if is_narrow(axes):
        columns = min(columns, 2 if max(map(len, entries), default=0) <= 14 else 1)
    names = [label(name, 34 if is_narrow(axes) else 40) for name in entries]
    axes.legend(
        list(entries.values()),
        names,
        loc="lower left",
        bbox_to_anchor=(0, 1),
        ncols=columns,
        borderaxespad=0.2,
        columnspacing=1.2,
        handlelength=1.4,
    )
