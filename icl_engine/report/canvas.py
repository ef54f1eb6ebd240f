"""The look that the charts share, and their SVG."""

import io
import re
import textwrap
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from icl_engine.report.figures import printable

# Okabe and Ito's colours, which colour-blind readers can tell apart.
BLUE, ORANGE, GREEN, RED, PINK, SKY = "#0072b2", "#e69f00", "#009e73", "#d55e00", "#cc79a7", "#56b4e9"
PALETTE = (BLUE, ORANGE, GREEN, PINK, RED, SKY)
INK, GREY = "#1f2933", "#9aa5b1"
_STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",  # text stays text, to search and to edit
    "text.parse_math": False,
    "font.sans-serif": ["DejaVu Sans", "Helvetica", "Arial"],
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": GREY,
    "legend.frameon": False,
    **dict.fromkeys(("text.color", "axes.labelcolor", "xtick.color", "ytick.color"), INK),
}


@dataclass(frozen=True)
class Chart:
    name: str  # of its file, without the suffix
    title: str
    svg: str


def chart(name: str, title: str, size: tuple[float, float], draw: Callable[[Axes], None]) -> Chart:
    """`size` is that of the axes in inches. Labels and legends add to it."""
    name = re.sub(r"\W+", "-", name).strip("-").lower()[:100]
    defaults = {key: value for key, value in matplotlib.rcParamsDefault.items() if key != "backend"}
    with matplotlib.rc_context(defaults | _STYLE | {"svg.hashsalt": name}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the viewer's fonts draw the text
        figure, output = Figure(figsize=size), io.StringIO()
        axes = figure.add_axes((0, 0, 1, 1))
        draw(axes)
        metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
        figure.savefig(output, format="svg", bbox_inches="tight", pad_inches=0.06, metadata=metadata)
    svg = output.getvalue()
    # Nothing refers to the groups' ids, and they would repeat among the charts of a page.
    return Chart(name, title, re.sub(r'<g id="[^"]*"', "<g", svg[svg.index("<svg") :]))


def label(text: str, width: int = 40) -> str:
    return textwrap.fill(printable(text), width)


def legend(axes: Axes, entries: Mapping[str, Any], columns: int = 4) -> None:
    """Above the axes, from their left edge."""
    names = [label(name) for name in entries]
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
