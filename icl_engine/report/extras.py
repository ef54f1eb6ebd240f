"""The files that `report` saves beside its page on request: charts as SVG or PDF, and tables as LaTeX."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from icl_engine.report.paper.latex import latex_tables
from icl_engine.report.paper.pdf import chart_pdf
from icl_engine.report.sections import Section
from icl_engine.report.templates import render

# Some sections of a page, and a sentence that names the run or the study that they show.
Part = tuple[Sequence[Section], str]


@dataclass(frozen=True)
class Extras:
    """Where each kind of file goes. None means that it is not wanted."""

    svg: Path | None = None  # a folder
    pdf: Path | None = None  # a folder
    latex: Path | None = None  # a file

    def files(self, parts: Sequence[Part]) -> Iterator[tuple[Path, bytes]]:
        """Yield the path and the content of each file, made from the very sections that the page shows."""
        sections = [(section, about) for own, about in parts for section in own]
        for figure in (figure for section, _ in sections for figure in section.figures):
            if self.svg:
                svg = render("figure.svg", figure=figure).encode()
                yield from ((self.svg / name, svg) for name in figure.file_names(".svg"))
            if self.pdf:
                pdf = chart_pdf(figure.chart)
                yield from ((self.pdf / name, pdf) for name in figure.file_names(".pdf"))
        if self.latex:
            tables = ((x, about) for section, about in sections for x in (*section.tables, *section.folded))
            yield self.latex, latex_tables(tables).encode()
