"""Writing a table, a row at a time. Text stays text: no cell becomes a formula."""

import csv
import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from datetime import date, datetime, time, timedelta
from itertools import islice
from pathlib import Path
from typing import Any

from icl_engine.errors import ArgumentError, TaskError
from icl_engine.tasks.readers.tables import JSON_LINES_SUFFIXES
from icl_engine.tasks.text import Line, Number

WRITTEN_SUFFIXES = (".csv", ".tsv", ".xlsx", ".json", *JSON_LINES_SUFFIXES, ".parquet")
_MOST_IN_A_SHEET, _MOST_IN_A_CELL, _MOST_DIGITS = 1_048_575, 32_767, 15
_OPENS_A_FORMULA = re.compile(r"\s*[=+\-@]")
_PLAIN_NUMBER = re.compile(r"\s*[+-][\d\s.,]*([eE][+-]?\d+)?%?")  # or a telephone number, or a dash
_NOT_IN_XML = re.compile("[\x00-\x08\x0b-\x1f\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")


Extended = tuple[Line, Sequence[Any]]  # a row, and the cells that are added to it


@dataclass
class TableWriter:
    suffix: str
    added: dict[str, type]  # the columns that follow the table's own: str or float
    delimiter: str = ","
    encoding: str = "utf-8"
    schema: Any = None  # the Arrow schema of the table's own columns
    header: list[str] = field(default_factory=list)
    rows: int = 0
    defused: int = 0  # how many cells were given an apostrophe, so that they are no formulas

    def __post_init__(self) -> None:
        if self.suffix not in WRITTEN_SUFFIXES:
            raise ArgumentError(f"the name of a table to write must end in {', '.join(WRITTEN_SUFFIXES)}")

    def expect(self, line: Line) -> None:
        """Take note of a row. Every row comes here before any is written, so that a bad one is refused early."""
        self.rows += 1
        if list(line.names[: len(self.header)]) == self.header:  # by position, since a name may repeat
            self.header = list(line.names)
        else:
            self.header += [name for name in line.names if name not in self.header]
        if self.suffix != ".xlsx":
            return
        if self.rows > _MOST_IN_A_SHEET or any(len(_sheet_text(x)) > _MOST_IN_A_CELL for x in line.cells):
            raise TaskError(
                f"{line.place}: a sheet holds {_MOST_IN_A_SHEET:,} rows, and a cell {_MOST_IN_A_CELL:,} characters; "
                "write .csv or .jsonl"
            )

    def write(self, path: Path, rows: Iterable[Extended]) -> None:
        grid = ([*self._aligned(line), *added] for line, added in rows)
        if self.suffix == ".xlsx":
            self._write_workbook(path, grid)
        elif self.suffix == ".parquet":
            self._write_parquet(path, grid)
        elif self.suffix in (".csv", ".tsv"):
            self._write_delimited(path, grid)
        else:
            self._write_json(path, rows)

    def _aligned(self, line: Line) -> list[Any]:
        if list(line.names) == self.header[: len(line.names)]:
            return [*line.cells, *[None] * (len(self.header) - len(line.names))]
        return list(map(dict(zip(line.names, line.cells, strict=True)).get, self.header))

    def _write_delimited(self, path: Path, grid: Iterable[list[Any]]) -> None:
        with path.open("w", encoding=self.encoding, errors="backslashreplace", newline="") as file:
            writer = csv.writer(file, delimiter=self.delimiter)
            writer.writerow(map(self._defused, [*self.header, *self.added]))
            writer.writerows(map(self._defused, cells) for cells in grid)

    def _defused(self, cell: Any) -> str:
        text = _text(cell)
        if not _OPENS_A_FORMULA.match(text) or _PLAIN_NUMBER.fullmatch(text):
            return text
        self.defused += 1
        return f"'{text}"

    def _write_json(self, path: Path, rows: Iterable[Extended]) -> None:
        objects = (_json_object([*line.names, *self.added], [*line.cells, *added]) for line, added in rows)
        with path.open("w", encoding="utf-8", errors="backslashreplace") as file:
            if self.suffix in JSON_LINES_SUFFIXES:
                file.writelines(f"{each}\n" for each in objects)
                return
            file.writelines(f"{',' if index else '['}\n{each}" for index, each in enumerate(objects))
            file.write("\n]\n")

    def _write_workbook(self, path: Path, grid: Iterable[list[Any]]) -> None:
        from openpyxl import Workbook
        from openpyxl.cell import WriteOnlyCell

        book = Workbook(write_only=True)
        sheet = book.create_sheet("Predictions")

        def cell_of(value: Any) -> Any:
            if value in (None, "") or _fits_a_sheet(value):
                return None if value == "" else value
            cell = WriteOnlyCell(sheet, _sheet_text(value))
            cell.data_type = "s"  # so that it stays text even if it opens with =
            return cell

        sheet.append(list(map(cell_of, [*self.header, *self.added])))
        for cells in grid:
            sheet.append(list(map(cell_of, cells)))
        book.save(path)

    def _write_parquet(self, path: Path, grid: Iterable[list[Any]]) -> None:
        import pyarrow
        from pyarrow import parquet

        types = {str: pyarrow.string(), float: pyarrow.float64()}
        own = self.schema or [(name, types[str]) for name in self.header]
        schema = pyarrow.schema([*own, *((name, types[kind]) for name, kind in self.added.items())])
        texts, rows = 0 if self.schema else len(self.header), iter(grid)
        with parquet.ParquetWriter(path, schema) as writer:
            while batch := list(islice(rows, 8192)):
                columns = [list(column) for column in zip(*batch, strict=True)]
                columns[:texts] = [
                    [None if x is None else _text(x) for x in each] for each in columns[:texts]
                ]
                writer.write_batch(pyarrow.record_batch(columns, schema=schema))


def _text(cell: Any) -> str:
    if isinstance(cell, bool | list | dict):
        return _json(cell)
    return "" if cell is None else str(cell)


def _json(value: Any) -> str:
    """Write a value as JSON, with its numbers as they were typed."""
    if isinstance(value, Number):
        return str(value)
    if isinstance(value, dict):
        return _json_object(list(value), list(value.values()))
    if isinstance(value, list):
        return f"[{', '.join(map(_json, value))}]"
    return json.dumps(value, ensure_ascii=False, default=str)


def _json_object(names: Sequence[str], values: Sequence[Any]) -> str:
    members = (f"{_json(name)}: {_json(value)}" for name, value in zip(names, values, strict=True))
    return "{" + ", ".join(members) + "}"


def _fits_a_sheet(value: Any) -> bool:
    """Return whether a sheet can hold the value as a number, a truth value or a time."""
    if isinstance(value, datetime | time):
        return value.tzinfo is None
    if isinstance(value, int):
        return abs(value) < 10**_MOST_DIGITS
    return isinstance(value, float | date | timedelta)


def _sheet_text(cell: Any) -> str:
    return _NOT_IN_XML.sub(lambda found: f"_x{ord(found[0]):04X}_", _text(cell))


def as_before_writing(cell: Any) -> Any:
    """Return a cell without the apostrophe that a `TableWriter` put before it so that it would be no formula."""
    is_defused = isinstance(cell, str) and cell.startswith("'") and _OPENS_A_FORMULA.match(cell, 1)
    return cell[1:] if is_defused else cell
