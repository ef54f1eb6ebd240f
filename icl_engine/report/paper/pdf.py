"""A chart as a PDF for a paper: as wide as a column, with its fonts embedded."""

import io
import warnings

from matplotlib.font_manager import FontProperties, findfont, get_font
from matplotlib.transforms import Bbox

from icl_engine.errors import Notice
from icl_engine.report.charts.canvas import NARROW, PAD, Chart, laid_out

_FONT = "DejaVu Sans"  # it comes with matplotlib, so a chart is the same on every machine
_SETTINGS = {"pdf.fonttype": 42, "font.family": _FONT}  # TrueType, since publishers refuse Type 3 fonts


def chart_pdf(chart: Chart) -> bytes:
    """Return the chart's PDF. It has no caption and no date, so the same chart always gives the same bytes."""
    _warn_of_missing_letters(chart)
    output = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        with laid_out(chart.size, chart.draw, chart.narrow is not None, _SETTINGS) as figure:
            box = figure.get_tightbbox().padded(PAD)
            width = max(NARROW, box.width - 2 * PAD)
            page = Bbox.from_bounds(box.x0 - (width - box.width) / 2, box.y0, width, box.height)
            metadata = {"Title": chart.title, "CreationDate": None}
            figure.savefig(output, format="pdf", bbox_inches=page, metadata=metadata)
    return output.getvalue()


def _warn_of_missing_letters(chart: Chart) -> None:
    known = get_font(findfont(FontProperties(family=[_FONT]))).get_charmap()
    if missing := "".join(
        dict.fromkeys(x for x in chart.wide.text if ord(x) not in known and not x.isspace())
    ):
        warnings.warn(
            f"The font {_FONT} lacks {missing[:10]}, so the PDF of the chart {chart.name} shows boxes there. "
            "The chart's SVG (--svg) keeps these letters.",
            Notice,
            stacklevel=1,
        )
