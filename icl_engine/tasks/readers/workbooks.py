"""The rows of an Excel workbook, one at a time. A formula gives the value that was saved with it."""

import re
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing
from datetime import datetime, time
from pathlib import Path
from typing import Any
from xml.parsers import expat
from zipfile import ZipFile

from icl_engine.errors import TaskError
from icl_engine.tasks.readers.columns import GridRow, is_blank, spelling, under_header
from icl_engine.tasks.text import ErrorCell, Line, check_size, reading

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm")


def workbook_lines(path: Path, sheet: str | None, wanted: Sequence[str]) -> Iterator[Line]:
    try:
        with reading(path), closing(_opened(path)) as book:
            chosen = _chosen(path, book, sheet)
            header, rows = under_header(_rows(path, chosen), wanted)
            for place, cells in _unmerged(rows, _merged_down(chosen)):
                names = header + [""] * (len(cells) - len(header))
                yield Line(place, names, [*cells, *[None] * (len(names) - len(cells))])
    except TaskError:
        raise
    except Exception as error:  # the archive, its XML and openpyxl share no narrower base
        raise TaskError(f"cannot read {path} as an Excel workbook: {error}") from error


def _opened(path: Path) -> Any:
    from openpyxl import load_workbook

    with ZipFile(path) as archive:
        check_size(path, sum(member.file_size for member in archive.infolist()))
    with warnings.catch_warnings(action="ignore"):  # openpyxl warns of styles, which are not read
        return load_workbook(path, read_only=True, data_only=True)


def _chosen(path: Path, book: Any, name: str | None) -> Any:
    """Return the sheet of that name, or by default the first visible one."""
    sheets = book.worksheets
    if name is None:
        shown = [sheet for sheet in sheets if sheet.sheet_state == "visible"] or sheets
        if len(shown) > 1:
            others = ", ".join(repr(sheet.title) for sheet in shown[1:])
            message = f"Of {path}, the sheet {shown[0].title!r} is read. For {others}, give --sheet."
            warnings.warn(message, stacklevel=1)
        return shown[0]
    found = [x for x in sheets if x.title == name]
    found = found or [x for x in sheets if spelling(x.title) == spelling(name)]
    if not found:
        raise TaskError(
            f"{path} has no sheet {name!r}; its sheets are {', '.join(repr(x.title) for x in sheets)}"
        )
    return found[0]


def _rows(path: Path, sheet: Any) -> Iterator[GridRow]:
    """Yield the sheet's rows, up to the last that holds anything."""
    sheet.reset_dimensions()  # some programs write them wrong
    place, last = f"{path}, sheet {sheet.title}, row", 0
    for number, row in enumerate(sheet.iter_rows(), 1):
        cells = list(map(_value, row))
        while cells and cells[-1] is None:
            cells.pop()
        if any(isinstance(cell, ErrorCell) or not is_blank(cell) for cell in cells):
            yield from ((f"{place} {empty}", []) for empty in range(last + 1, number))
            yield f"{place} {number}", cells
            last = number


def _merged_down(sheet: Any) -> dict[int, dict[int, int]]:
    """Return the last row of each cell that is merged over several rows, by its first row and its column's index.

    openpyxl gives these only for a sheet that it holds whole in memory, so they are read from the sheet's XML.
    """
    from openpyxl.utils import range_boundaries

    merged: dict[int, dict[int, int]] = defaultdict(dict)

    def note(tag: str, attributes: dict[str, str]) -> None:
        if tag.endswith("mergeCell"):
            column, first, _, last = range_boundaries(attributes["ref"])
            if column and first and last and last > first:
                merged[first][column - 1] = last

    parser = expat.ParserCreate()
    parser.StartElementHandler = note
    with sheet._get_source() as source:
        parser.ParseFile(source)
    return merged


def _unmerged(rows: Iterator[GridRow], merged: dict[int, dict[int, int]]) -> Iterator[GridRow]:
    """Give each row the value of a merged cell that covers it. A row that has nothing of its own stays empty."""
    covering: dict[int, tuple[int, Any]] = {}  # the last row and the value, by column
    for place, cells in rows:
        number = int(place.rpartition(" ")[2])
        values = {column: value for column, (last, value) in covering.items() if number <= last and cells}
        if values:
            values = dict(enumerate(cells)) | values
            cells = [values.get(column) for column in range(max(values) + 1)]
        covering |= {x: (last, cells[x]) for x, last in merged.get(number, {}).items() if x < len(cells)}
        yield place, cells


def _value(cell: Any) -> Any:
    from openpyxl.utils.escape import unescape

    value = cell.value
    if cell.data_type == "e" and value:
        return ErrorCell(value)
    if isinstance(value, str):
        return unescape(value).replace("\r\n", "\n")
    if type(value) is int and value >= 0 and re.fullmatch("00+", cell.number_format):
        return str(value).zfill(len(cell.number_format))  # as it is shown: 00123
    return value.date() if isinstance(value, datetime) and value.time() == time() else value
