"""Reading a file as text, within a limit, and the rows that the data readers give."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from icl_engine.errors import TaskError

MAX_FILE_BYTES = 256 * 2**20
MAX_ROW_CHARACTERS = 1_000_000
_NAME_THE_ENCODING = "name the file's encoding with --encoding, such as cp1252"


class Row(NamedTuple):
    place: str  # the file and line, for messages
    cells: dict[str, Any]


class Line(NamedTuple):
    """A row of a table, with all its cells as they were typed."""

    place: str
    names: Sequence[str]
    cells: Sequence[Any]


class Number(str):
    """A JSON number as it was typed, since it may be a label."""


class ErrorCell(str):
    """A spreadsheet's error, such as #N/A. It is read as an empty cell, and written back as it was."""


class ClassNumber(int):
    """A number that stands for the name of a class. It is read as that name, and written back as the number."""

    name: str | None  # None for a hidden label

    @classmethod
    def named(cls, number: int, name: str | None) -> "ClassNumber":
        cell = cls(number)
        cell.name = name
        return cell


def encoding_of(path: Path, given: str) -> str:
    """Return the encoding that the file's first bytes declare, as a byte-order mark does, or else the `given` one."""
    with reading(path), path.open("rb") as file:
        declared = json.detect_encoding(file.read(4))
    return given if declared == "utf-8" else declared


def check_size(path: Path, size: int, limit: int = MAX_FILE_BYTES) -> None:
    if size > limit:
        raise TaskError(f"{path} holds {size:,} bytes, and the limit is {limit // 2**20} MiB")


@contextmanager
def reading(path: Path, limit: int = MAX_FILE_BYTES) -> Iterator[None]:
    try:
        check_size(path, path.stat().st_size, limit)
        if not path.is_file():
            raise TaskError(f"{path} is not a file")
        yield
    except OSError as error:
        raise TaskError(f"cannot read {path}: {error.strerror or error}") from error


def read_bytes(path: Path, limit: int = MAX_FILE_BYTES) -> bytes:
    with reading(path, limit):
        return path.read_bytes()


def read_text(
    path: Path,
    encoding: str = "utf-8",
    limit: int = MAX_FILE_BYTES,
    remedy: str = _NAME_THE_ENCODING,
) -> str:
    """Read a file's text, with no byte-order mark and with every line end as a line feed."""
    content, encoding = read_bytes(path, limit), encoding_of(path, encoding)
    try:
        text = content.decode(encoding)
    except LookupError as error:
        raise TaskError(f"{encoding!r} is not a known text encoding") from error
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        name = encoding.removesuffix("-sig").upper()
        raise TaskError(
            f"{path}, line {line}: byte 0x{content[error.start]:02X} is not {name}; {remedy}"
        ) from error
    return text.replace("\r\n", "\n").replace("\r", "\n")


def text_lines(path: Path, encoding: str) -> Iterator[str]:
    """Yield the lines of `read_text` one at a time, each with its line feed."""
    try:
        with reading(path), path.open(encoding=encoding_of(path, encoding)) as file:
            for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS + 2), ""), 1):
                place = f"{path}, line {number}"
                if len(line.removesuffix("\n")) > MAX_ROW_CHARACTERS:
                    raise TaskError(f"{place}: a row may hold {MAX_ROW_CHARACTERS:,} characters at most")
                if "\0" in line:
                    raise TaskError(f"{place}: a zero byte; if this is UTF-16, say so with --encoding")
                yield line
    except (LookupError, UnicodeError) as error:
        read_text(path, encoding)  # raises an error that names the line
        raise TaskError(f"{path} is not {encoding.upper()} ({error}); {_NAME_THE_ENCODING}") from error


def parse_json(text: str, path: Path, first_line: int = 1) -> Any:
    try:
        return json.loads(text, parse_int=Number, parse_float=Number)
    except json.JSONDecodeError as error:
        raise TaskError(f"{path}, line {first_line + error.lineno - 1}: not JSON: {error.msg}") from error
    except RecursionError as error:
        raise TaskError(f"{path}, line {first_line}: the JSON is nested too deeply") from error
