"""Rows of CSV, TSV, JSON Lines and Parquet files."""

import csv
import io
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any

from icl_engine.errors import TaskError
from icl_engine.tasks.task_file import Files
from icl_engine.tasks.text import MAX_ROW_CHARACTERS, Row, check_size, parse_json, read_bytes, read_text

TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson", ".parquet")
MAX_TITLE_ROWS = 50
_DIALECT_SAMPLE = 50_000  # characters


def read_table(path: Path, files: Files, wanted: Sequence[str]) -> Iterator[Row]:
    """The `wanted` columns of every row that is not empty."""
    suffix = path.suffix.lower()
    if suffix == ".parquet":
        return _parquet_rows(path, wanted)
    text = read_text(path, files.encoding)
    if not text.strip():
        raise TaskError(f"{path} is empty")
    for number, line in enumerate(text.split("\n"), 1):
        if len(line) > MAX_ROW_CHARACTERS:
            raise TaskError(
                f"{path}, line {number}: a row may hold {MAX_ROW_CHARACTERS:,} characters at most"
            )
        if "\0" in line:
            raise TaskError(f"{path}, line {number}: a zero byte; if this is UTF-16, say so with --encoding")
    if suffix in (".jsonl", ".ndjson"):
        return _json_rows(path, text, wanted)
    return _delimited_rows(path, text, files, wanted)


def find_columns(place: str, present: Sequence[str], wanted: Sequence[str]) -> dict[str, int]:
    """Where each wanted column is, whatever the case and spacing of its name."""
    listing = ", ".join(repr(name[:40]) for name in present[:50] if name)
    if not wanted:
        raise TaskError(f"{place}: name the columns to use with --input and --answer; there are {listing}")
    positions = {}
    for column in wanted:
        found = [i for i, name in enumerate(present) if name == column]
        found = found or [i for i, name in enumerate(present) if _spelling(name) == _spelling(column)]
        if len(found) != 1:
            fault = f"{len(found)} columns are named" if found else "there is no column"
            raise TaskError(f"{place}: {fault} {column!r}; the columns are {listing}")
        positions[column] = found[0]
    return positions


def select_columns(place: str, record: dict[str, Any], wanted: Sequence[str]) -> Row:
    if not wanted or not all(column in record for column in wanted):
        values = list(record.values())
        record = {name: values[index] for name, index in find_columns(place, list(record), wanted).items()}
    return Row(place, {column: record[column] for column in wanted})


def _spelling(name: str) -> str:
    return re.sub(r"[\s_-]+", "", name.casefold())


def _delimited_rows(path: Path, text: str, files: Files, wanted: Sequence[str]) -> Iterator[Row]:
    records = _records(path, text, files)
    place, header = str(path), list(files.columns)
    if not header:
        top = list(islice(records, MAX_TITLE_ROWS + 1))
        if not top:
            raise TaskError(f"{path} is empty")
        index = _header_index([cells for _, cells in top], wanted)
        place, header = top[index]
        records = chain(top[index + 1 :], records)
    positions = find_columns(place, header, wanted)
    width = max(index for index, name in enumerate(header) if name) + 1
    for place, cells in records:
        if cells == header:  # files that were joined repeat it
            continue
        if len(cells) < width or any(cells[len(header) :]):
            raise TaskError(
                f"{place}: the row has {len(cells)} cells and the header {width}; "
                "fill in what is missing, or put quotes around text that holds the separator"
            )
        yield Row(place, {column: cells[index] for column, index in positions.items()})


def _header_index(top: list[list[str]], wanted: Sequence[str]) -> int:
    """The first row that names the most wanted columns; with none named, the first full one."""
    names = set(map(_spelling, wanted))
    named = [len(names.intersection(map(_spelling, cells))) for cells in top]
    ranks = named if any(named) else [sum(map(bool, cells)) for cells in top]
    return ranks.index(max(ranks))


def _records(path: Path, text: str, files: Files) -> Iterator[tuple[str, list[str]]]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    delimiter = files.delimiter or _delimiter(text)
    quoting = (delimiter != "\t" or _quotes_enclose_cells(text)) if files.quoting is None else files.quoting
    reader = _reader(text, delimiter, quoting)
    line = 1
    try:
        for cells in reader:
            if any(stripped := [cell.strip() for cell in cells]):
                yield f"{path}, line {line}", stripped
            line = reader.line_num + 1
    except csv.Error as error:
        raise TaskError(
            f"{path}, line {line}: a quote is left open or has text after it ({error}); "
            "double each quote within a quoted cell, or set `quoting: false` in a task file"
        ) from error


def _reader(text: str, delimiter: str, quoting: bool) -> Any:
    mode: Any = csv.QUOTE_MINIMAL if quoting else csv.QUOTE_NONE
    return csv.reader(
        io.StringIO(text), delimiter=delimiter, quoting=mode, skipinitialspace=True, strict=True
    )


def _delimiter(text: str) -> str:
    from clevercsv.consistency import ConsistencyDetector
    from clevercsv.dialect import SimpleDialect

    dialects = [SimpleDialect(delimiter, '"', "") for delimiter in ",;\t|"] + [SimpleDialect("\t", "", "")]
    scores = ConsistencyDetector(skip=False).compute_consistency_scores(text[:_DIALECT_SAMPLE], dialects)
    return str(max(dialects, key=lambda dialect: scores[dialect].Q or 0).delimiter)


def _quotes_enclose_cells(text: str) -> bool:
    """Spreadsheets quote a TSV file's cells. In other TSV files a quote is text, and would swallow rows."""
    try:
        return not any("\t" in cell and "\n" in cell for row in _reader(text, "\t", True) for cell in row)
    except csv.Error:
        return False


def _json_rows(path: Path, text: str, wanted: Sequence[str]) -> Iterator[Row]:
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip():
            record = parse_json(line, path, number)
            if not isinstance(record, dict):
                raise TaskError(f"{path}, line {number}: each line must hold one JSON object")
            yield select_columns(f"{path}, line {number}", record, wanted)


def _parquet_rows(path: Path, wanted: Sequence[str]) -> Iterator[Row]:
    import pyarrow
    from pyarrow import parquet

    try:
        file = parquet.ParquetFile(pyarrow.BufferReader(read_bytes(path)))
        present = file.schema_arrow.names
        names = {column: present[i] for column, i in find_columns(str(path), present, wanted).items()}
        groups = map(file.metadata.row_group, range(file.num_row_groups))
        check_size(path, sum(group.total_byte_size for group in groups))
        for number, record in enumerate(_unpacked(path, file.iter_batches(256, columns=names.values())), 1):
            cells = {column: record[name] for column, name in names.items()}
            if any(cell not in (None, "") for cell in cells.values()):
                yield Row(f"{path}, row {number}", cells)
    except (pyarrow.ArrowException, OSError) as error:
        raise TaskError(f"cannot read {path} as Parquet: {error}") from error


def _unpacked(path: Path, batches: Iterable[Any]) -> Iterator[dict[str, Any]]:
    size = 0  # repeated values are stored once, so a small file can hold a great deal
    for batch in batches:
        size += batch.nbytes
        check_size(path, size)
        yield from batch.to_pylist()
