"""The rows of CSV and TSV files, one at a time."""

import csv
import io
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, dropwhile, islice, tee
from pathlib import Path
from typing import Any

from icl_engine.errors import TaskError
from icl_engine.tasks.readers.columns import (
    INPUT,
    INSTRUCTION,
    OUTPUT,
    GridRow,
    is_blank,
    spelling,
    under_header,
)
from icl_engine.tasks.task_file import Files
from icl_engine.tasks.text import MAX_ROW_CHARACTERS, ErrorCell, Line, text_lines

_TABBED_SUFFIXES = (".tsv", ".txt")  # Excel saves "Unicode text" as .txt
DELIMITED_SUFFIXES = (".csv", *_TABBED_SUFFIXES)
_SAMPLE_CHARACTERS = 50_000
_EXCEL_ERRORS = {"#N/A", "#NAME?", "#VALUE!", "#REF!", "#DIV/0!", "#NUM!", "#NULL!", "#SPILL!", "#CALC!"}


def delimited_lines(path: Path, files: Files, wanted: Sequence[str]) -> Iterator[Line]:
    delimiter = delimiter_of(path, files, wanted)
    records = _records(path, files, delimiter)
    header, records = (list(files.columns), records) if files.columns else under_header(records, wanted)
    width = max((index + 1 for index, name in enumerate(header) if name.strip()), default=0)
    gap: list[str] = []  # the places of empty lines
    for place, cells in records:
        if not cells:
            gap.append(place)
            continue
        if len(header) == 1:  # only in a table of one column is an empty line between others an empty cell
            yield from (Line(each, header, [""]) for each in gap)
            if not files.delimiter:  # a file of one column has no delimiter, so nothing needed quotes
                cells = [delimiter.join(cells)]
        gap.clear()
        if not all(map(is_blank, cells if len(cells) < width else cells[len(header) :])):
            raise TaskError(
                f"{place}: the row has {len(cells)} cells and the header {width}; "
                "fill in what is missing, or put quotes around text that holds the separator"
            )
        cells = [ErrorCell(cell) if cell in _EXCEL_ERRORS else cell for cell in cells]
        yield Line(place, header, [*cells, *[""] * len(header)][: len(header)])


def delimiter_of(path: Path, files: Files, wanted: Sequence[str]) -> str:
    """Find the delimiter that gives the header its `wanted` columns. What other rows hold does not count."""
    characters = chain.from_iterable(dropwhile(is_blank, text_lines(path, files.encoding)))
    if not (sample := "".join(islice(characters, _SAMPLE_CHARACTERS))):
        raise TaskError(f"{path} is empty")
    if files.delimiter:
        return files.delimiter
    names = set(map(spelling, wanted or (INSTRUCTION, INPUT, OUTPUT)))

    def fit(delimiter: str) -> tuple[int, int]:
        rows = list(islice(csv.reader(io.StringIO(sample), delimiter=delimiter, skipinitialspace=True), 100))
        if files.columns:  # there is no header
            return sum(len(row) == len(files.columns) for row in rows), 0
        named, first = max((len(names.intersection(map(spelling, row))), -i) for i, row in enumerate(rows))
        return (named, first) if named else (0, len(rows[0]))  # the error that follows lists the columns

    return max("\t,;|" if path.suffix.lower() in _TABBED_SUFFIXES else ",;\t|", key=fit)


def _records(path: Path, files: Files, delimiter: str) -> Iterator[GridRow]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    quoting = files.quoting
    if quoting is None:
        quoting = delimiter != "\t" or _quotes_enclose_cells(text_lines(path, files.encoding))
    lines, again = tee(text_lines(path, files.encoding))
    reader, line = _reader(lines, delimiter, quoting), 1
    try:
        for row, cells in enumerate(reader, 1):
            typed = _with_spaces(cells, list(islice(again, reader.line_num + 1 - line)), delimiter, quoting)
            # A cell with a line break sets a spreadsheet's rows apart from the lines.
            yield f"{path}, line {line}" if row == line else f"{path}, row {row}, line {line}", typed
            line = reader.line_num + 1
    except csv.Error as error:
        raise TaskError(
            f"{path}, line {line}: a quote is left open or has text after it ({error}); "
            "double each quote within a quoted cell, or set `quoting: false` in a task file"
        ) from error


def _reader(lines: Iterable[str], delimiter: str, quoting: bool, skip_spaces: bool = True) -> Any:
    mode: Any = csv.QUOTE_MINIMAL if quoting else csv.QUOTE_NONE
    return csv.reader(
        lines, delimiter=delimiter, quoting=mode, skipinitialspace=skip_spaces, strict=skip_spaces
    )


def _with_spaces(cells: list[str], lines: list[str], delimiter: str, quoting: bool) -> list[str]:
    """Give the cells back their leading spaces, which the reader skipped in case a quote followed."""
    typed = next(_reader(lines, delimiter, quoting, skip_spaces=False))
    return typed if [x.lstrip(" ") for x in typed] == [x.lstrip(" ") for x in cells] else cells


def _quotes_enclose_cells(lines: Iterable[str]) -> bool:
    """Spreadsheets quote a TSV file's cells. In other TSV files a quote is text, and would swallow rows."""
    try:
        return not any("\t" in cell and "\n" in cell for row in _reader(lines, "\t", True) for cell in row)
    except csv.Error:
        return False
