"""Reading a file as text, within a limit, and the rows that the data readers give."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from icl_engine.errors import TaskError

MAX_FILE_BYTES = 256 * 2**20
MAX_ROW_CHARACTERS = 1_000_000


class Row(NamedTuple):
    place: str  # the file and line, for messages
    cells: dict[str, Any]


def check_size(path: Path, size: int, limit: int = MAX_FILE_BYTES) -> None:
    if size > limit:
        raise TaskError(f"{path} holds {size:,} bytes, and the limit is {limit // 2**20} MiB")


def read_bytes(path: Path, limit: int = MAX_FILE_BYTES) -> bytes:
    try:
        check_size(path, path.stat().st_size, limit)
        if not path.is_file():
            raise TaskError(f"{path} is not a file")
        return path.read_bytes()
    except OSError as error:
        raise TaskError(f"cannot read {path}: {error.strerror or error}") from error


def read_text(
    path: Path,
    encoding: str = "utf-8",
    limit: int = MAX_FILE_BYTES,
    remedy: str = "name the file's encoding with --encoding, such as cp1252 or utf-16",
) -> str:
    """The text with no byte-order mark, and with every line end as a line feed."""
    content = read_bytes(path, limit)
    try:
        text = content.decode(encoding)
    except LookupError as error:
        raise TaskError(f"{encoding!r} is not a known text encoding") from error
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise TaskError(
            f"{path}, line {line}: byte 0x{content[error.start]:02X} is not {encoding.upper()}; {remedy}"
        ) from error
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def parse_json(text: str, path: Path, first_line: int = 1) -> Any:
    """Numbers stay as they were typed, since they may be labels."""
    try:
        return json.loads(text, parse_int=str, parse_float=str)
    except json.JSONDecodeError as error:
        raise TaskError(f"{path}, line {first_line + error.lineno - 1}: not JSON: {error.msg}") from error
    except RecursionError as error:
        raise TaskError(f"{path}, line {first_line}: the JSON is nested too deeply") from error
