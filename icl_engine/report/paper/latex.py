"""A report's tables as LaTeX, with the rules of booktabs."""

import math
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence

from icl_engine.choices import GOLD_LABEL_DEMOS
from icl_engine.errors import Notice
from icl_engine.report.figures import ABSENT, GOLD_LABEL_NOTE, printable
from icl_engine.report.tables.run import Table

_PREAMBLE = (
    "% Tables from icl-engine. They need \\usepackage{booktabs,graphicx} and \\usepackage[T1]{fontenc}.\n"
)
_ESCAPES = str.maketrans(
    {sign: f"\\{sign}" for sign in "#$%&_{}"}
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "`": r"\textasciigrave{}",
        "'": r"\textquotesingle{}",
        '"': r"\texttt{\symbol{34}}",  # LaTeX's default font encoding has this sign only in typewriter type
    }
)
_LIGATURE = re.compile(r"([-,])(?=\1)")  # TeX would join two hyphens into a dash, and two commas into a quote
_FIGURE = re.compile(r"[-+]?[\d.,]+%?(?: [\[(][-+\d., ]+[\])])?")  # such as -2.0 [-4.5, +0.5]
_MARKED = re.compile(rf"({'|'.join(GOLD_LABEL_DEMOS)}) .*\*")
_COLUMN = 64  # a table with longer lines, in characters, spans both columns of a paper
_LONG_CELL = 45  # a column with a cell of more characters wraps its lines
_MOST_FLOATS = 30  # LaTeX fails if too many floats wait for a page, so each such group is flushed
_MOST_LINES = 36  # a float cannot break across pages, so a longer table is cut into several
_WRAPPED = 36  # the fewest characters in a line of a wrapped cell, on average
_BEYOND_PDFLATEX = re.compile(r"[^\0-\u017e\u2013\u2014\u2018-\u201e\u2022\u2026\u20ac\u2190-\u2193]")


def latex_tables(tables: Iterable[tuple[Table, str]]) -> str:
    """Return a file to `\\input`, with a float for each table. The text beside a table ends its caption."""
    floats = [each for table, about in tables for each in _floats(table, about)]
    groups = ("".join(floats[start : start + _MOST_FLOATS]) for start in range(0, len(floats), _MOST_FLOATS))
    text = _PREAMBLE + "\n\\clearpage\n".join(groups)
    if unusual := "".join(dict.fromkeys(_BEYOND_PDFLATEX.findall(text))):
        warnings.warn(
            f"The tables hold {unusual[:10]}, which pdfLaTeX cannot set: use XeLaTeX or LuaLaTeX.",
            Notice,
            stacklevel=1,
        )
    return text


def escaped(text: str) -> str:
    """Return LaTeX that typesets the text as it is."""
    return _LIGATURE.sub(r"\1\\/", printable(text).translate(_ESCAPES))


def _floats(table: Table, about: str) -> Iterator[str]:
    columns = [[row[index] for row in table.rows] for index in range(len(table.headings))]
    layout = "".join(_alignment(cells, index == 0) for index, cells in enumerate(columns))
    widths = (
        min(_LONG_CELL, max(map(len, cells))) + 2 for cells in zip(table.headings, *table.rows, strict=True)
    )
    kind = "table*" if sum(widths) > _COLUMN else "table"
    if any(_MARKED.search(row[0]) for row in table.rows):
        about += f" {GOLD_LABEL_NOTE}"
    for number, rows in enumerate(_pages(table.rows)):
        caption = f"{table.title.removesuffix('.')}{' (continued)' if number else ''}. {about}"
        yield "\n".join(
            [
                "",
                rf"\begin{{{kind}}}[tbp]",
                r"\centering\small",
                rf"\caption{{{escaped(caption)}}}\smallskip",
                r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
                rf"\begin{{tabular}}{{{layout}}}",
                r"\toprule",
                _line(table.headings),
                r"\midrule",
                *map(_line, rows),
                r"\bottomrule",
                r"\end{tabular}}",
                rf"\end{{{kind}}}",
                "",
            ]
        )


def _pages(rows: Sequence[Sequence[str]]) -> list[list[Sequence[str]]]:
    """Cut rows into groups whose typeset lines fit a page."""
    pages: list[list[Sequence[str]]] = []
    room = 0
    for row in rows:
        longest = max(map(len, row))
        lines = math.ceil(longest / _WRAPPED) if longest > _LONG_CELL else 1
        if lines > room:
            pages.append([])
            room = _MOST_LINES
        pages[-1].append(row)
        room -= lines
    return pages


def _alignment(cells: Sequence[str], holds_names: bool) -> str:
    if any(len(cell) > _LONG_CELL for cell in cells):
        return "p{7cm}"
    return "r" if not holds_names and any(map(_FIGURE.fullmatch, cells)) else "l"


def _line(cells: Sequence[str]) -> str:
    name, *figures = cells
    # Without the braces, the rule or line break above would take a name's opening [, ( or * as its own argument.
    return " & ".join([f"{{{escaped(name)}}}", *map(_cell, figures)]) + r" \\"


def _cell(text: str) -> str:
    if text == ABSENT:
        return "--"
    return escaped(text).replace("-", "$-$") if _FIGURE.fullmatch(text) else escaped(text)
