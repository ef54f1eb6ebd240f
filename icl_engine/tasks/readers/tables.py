"""The rows of a table, in any of the forms that people keep one in."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

from icl_engine.errors import TaskError
from icl_engine.files import PathLike
from icl_engine.tasks.readers.columns import is_blank, naming_errors, select
from icl_engine.tasks.readers.delimited import DELIMITED_SUFFIXES, delimited_lines
from icl_engine.tasks.readers.frames import class_name, class_names, frame_lines
from icl_engine.tasks.readers.workbooks import WORKBOOK_SUFFIXES, workbook_lines
from icl_engine.tasks.task_file import Files
from icl_engine.tasks.text import (
    ClassNumber,
    ErrorCell,
    Line,
    Row,
    check_size,
    parse_json,
    read_text,
    reading,
    text_lines,
)

JSON_LINES_SUFFIXES = (".jsonl", ".ndjson")
TABLE_SUFFIXES = (*DELIMITED_SUFFIXES, *WORKBOOK_SUFFIXES, ".json", *JSON_LINES_SUFFIXES, ".parquet")


@dataclass(frozen=True)
class InMemory:
    name: str
    frame: Any

    def __str__(self) -> str:
        return self.name


Table = Path | InMemory


def table_file(name: PathLike) -> Path:
    path = Path(name).expanduser()
    if not path.is_file():
        raise TaskError(f"there is no file {path}")
    if path.suffix.lower() not in TABLE_SUFFIXES:
        raise TaskError(f"{path} is no table: its name must end in {', '.join(TABLE_SUFFIXES)}")
    return path


def is_table(path: Path, encoding: str) -> bool:
    """A JSON object is a Super-NaturalInstructions task, and an array a table."""
    if path.suffix.lower() == ".json":
        return read_text(path, encoding).lstrip().startswith("[")
    return path.suffix.lower() in TABLE_SUFFIXES


def read_lines(table: Table, files: Files, wanted: Sequence[str], whole: bool = True) -> Iterator[Line]:
    """Yield every row below the header, which the `wanted` columns help to find.

    Unless `whole` is true, the rows may lack the other columns.
    """
    if isinstance(table, InMemory):
        return frame_lines(table.frame, table.name)
    suffix = table.suffix.lower()
    if suffix == ".parquet":
        return _parquet_lines(table, None if whole else wanted)
    if suffix in WORKBOOK_SUFFIXES:
        return workbook_lines(table, files.sheet, wanted)
    if suffix in JSON_LINES_SUFFIXES:
        return _json_lines(table, files.encoding)
    if suffix == ".json":
        return _json_array(table, files.encoding)
    return delimited_lines(table, files, wanted)


def filled_lines(table: Table, files: Files, wanted: Sequence[str]) -> Iterator[Line]:
    """Yield the rows that are not empty, and not a header that came along when files were joined."""
    is_grid = not str(table).lower().endswith((".json", *JSON_LINES_SUFFIXES, ".parquet"))
    for line in naming_errors(read_lines(table, files, wanted, whole=not wanted), wanted):
        cells = [
            cell.strip() if isinstance(cell, str) and not isinstance(cell, ErrorCell) else cell
            for cell in line.cells
        ]
        is_header = is_grid and cells == [name.strip() for name in line.names]
        if not is_header and not all(map(is_blank, cells)):
            yield line._replace(cells=cells)


def read_table(table: Table, files: Files, wanted: Sequence[str]) -> Iterator[Row]:
    """Yield the `wanted` columns of every row that is not empty."""
    return (select(line, wanted) for line in filled_lines(table, files, wanted))


def _json_object(place: str, record: Any, fault: str) -> Line:
    if not isinstance(record, dict):
        raise TaskError(f"{place}: {fault}")
    return Line(place, list(record), list(record.values()))


def _json_lines(path: Path, encoding: str) -> Iterator[Line]:
    lines = ((number, line) for number, line in enumerate(text_lines(path, encoding), 1) if line.strip())
    if not (first := next(lines, None)):
        raise TaskError(f"{path} is empty")
    for number, line in chain([first], lines):
        record = parse_json(line.rstrip("\n"), path, number)
        yield _json_object(f"{path}, line {number}", record, "each line must hold one JSON object")


def _json_array(path: Path, encoding: str) -> Iterator[Line]:
    if not is_table(path, encoding):
        raise TaskError(
            f"{path} holds no JSON array; if it has an object on each line, end its name in .jsonl"
        )
    for number, record in enumerate(parse_json(read_text(path, encoding), path), 1):
        yield _json_object(f"{path}, item {number}", record, "each item of the array must be a JSON object")


@contextmanager
def _opened_parquet(path: Path) -> Iterator[Any]:
    import pyarrow
    from pyarrow import parquet

    try:
        with reading(path), parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            yield file
    except pyarrow.ArrowException as error:
        raise TaskError(f"cannot read {path} as Parquet: {error}") from error


def parquet_schema(path: Path) -> Any:
    with _opened_parquet(path) as file:
        return file.schema_arrow


def _parquet_lines(path: Path, wanted: Sequence[str] | None) -> Iterator[Line]:
    with _opened_parquet(path) as file:
        groups = map(file.metadata.row_group, range(file.num_row_groups))
        check_size(path, sum(group.total_byte_size for group in groups))
        known = wanted is not None and set(wanted) <= set(file.schema_arrow.names)
        size, number, classes = 0, 0, _classes_in(file.schema_arrow)
        for batch in file.iter_batches(256, columns=wanted if known else None):
            size += batch.nbytes  # repeated values are stored once, so a small file can hold a great deal
            check_size(path, size)
            names = batch.schema.names
            columns = (
                _with_names(column, classes[name]) if name in classes else column
                for name, column in zip(names, (each.to_pylist() for each in batch.columns), strict=True)
            )
            for cells in zip(*columns, strict=True):
                number += 1
                yield Line(f"{path}, row {number}", names, cells)


def _classes_in(schema: Any) -> dict[str, list[str]]:
    """The `datasets` library saves a `ClassLabel` as numbers, with the names in the file's metadata."""
    if b"huggingface" not in (schema.metadata or {}):
        return {}
    from datasets import Features

    return class_names(Features.from_arrow_schema(schema))


def _with_names(cell: Any, names: list[str]) -> Any:
    if isinstance(cell, list):
        return [_with_names(each, names) for each in cell]
    return None if cell is None else ClassNumber.named(cell, class_name(cell, names))
