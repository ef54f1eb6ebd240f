"""Finding a table's columns by name."""

import re
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

from icl_engine.errors import Notice, TaskError
from icl_engine.tasks.text import ErrorCell, Line, Row

MAX_TITLE_ROWS = 50
_ERRORS_NAMED = 10
# These are the columns of Alpaca's form. A chat is read as the same three.
INSTRUCTION, INPUT, OUTPUT = "instruction", "input", "output"
_COLUMN_OF_ROLE = {"system": INSTRUCTION, "developer": INSTRUCTION, "user": INPUT, "assistant": OUTPUT}

GridRow = tuple[str, Sequence[Any]]  # a row's place in its file, and its cells


def spelling(name: str) -> str:
    return re.sub(r"[\s_-]+", "", name.casefold())


def is_blank(cell: Any) -> bool:
    return cell is None or isinstance(cell, ErrorCell) or (isinstance(cell, str) and not cell.strip())


def find_columns(place: str, present: Sequence[str], wanted: Sequence[str]) -> dict[str, int]:
    """Return the index of each wanted column, whatever the case and spacing of its name."""
    positions = {}
    for column in wanted:
        found = [i for i, name in enumerate(present) if name.strip() == column]
        found = found or [i for i, name in enumerate(present) if spelling(name) == spelling(column)]
        if len(found) != 1:
            fault = f"{len(found)} columns are named" if found else "there is no column"
            raise TaskError(f"{place}: {fault} {column!r}; the columns are {listing(present)}")
        positions[column] = found[0]
    return positions


def listing(names: Sequence[str]) -> str:
    return ", ".join(repr(name.strip()[:40]) for name in names[:50] if name.strip())


def select_columns(place: str, record: Mapping[str, Any], wanted: Sequence[str]) -> Row:
    if all(column in record for column in wanted):
        return Row(place, {column: record[column] for column in wanted})
    return select(Line(place, list(record), list(record.values())), wanted)


def select(line: Line, wanted: Sequence[str]) -> Row:
    place, names, cells = line if set(wanted) <= set(line.names) else with_chat_columns(line)
    if INPUT in wanted and INSTRUCTION in names and INPUT not in map(spelling, names):
        names, cells = [*names, INPUT], [*cells, None]  # in Alpaca's form, the input is optional
    return Row(place, {column: cells[index] for column, index in find_columns(place, names, wanted).items()})


def with_chat_columns(line: Line) -> Line:
    """If the row has a list of `messages`, add the columns instruction, input and output from them."""
    messages = line.cells[line.names.index("messages")] if "messages" in line.names else None
    if not isinstance(messages, list):
        return line
    contents: dict[str, Any] = {}
    for message in messages:
        if not isinstance(message, dict) or not (column := _COLUMN_OF_ROLE.get(str(message.get("role")))):
            raise TaskError(
                f"{line.place}: a message needs `content`, and the `role` system, user or assistant"
            )
        if column in contents:
            raise TaskError(
                f"{line.place}: the chat has several {message['role']} messages, and an example is one exchange"
            )
        contents[column] = _text_of(message.get("content"))
    added = [column for column in (INSTRUCTION, INPUT, OUTPUT) if column not in line.names]
    return Line(line.place, [*line.names, *added], [*line.cells, *map(contents.get, added)])


def _text_of(content: Any) -> Any:
    if isinstance(content, list) and all(
        isinstance(x, dict) and isinstance(x.get("text"), str) for x in content
    ):
        return "".join(part["text"] for part in content)
    return content


def naming_errors(lines: Iterable[Line], wanted: Sequence[str]) -> Iterator[Line]:
    """Yield the lines unchanged, and then warn of the spreadsheet errors that were in the `wanted` columns."""
    names, count, places = set(map(spelling, wanted)), 0, list[str]()
    for line in lines:
        for name, cell in zip(line.names, line.cells, strict=True):
            if isinstance(cell, ErrorCell) and spelling(name) in names:
                count += 1
                if count <= _ERRORS_NAMED:
                    places.append(f"{cell} in {name.strip()!r} ({line.place})")
        yield line
    if count:
        more = f"; and {count - len(places):,} more" if count > len(places) else ""
        message = f"A spreadsheet's errors are read as empty cells: {'; '.join(places)}{more}."
        warnings.warn(message, Notice, stacklevel=1)


def under_header(rows: Iterator[GridRow], wanted: Sequence[str]) -> tuple[list[str], Iterator[GridRow]]:
    """Return the header of a grid, which title rows may precede, and the rows below it. Both may be empty."""
    top: list[GridRow] = []
    filled = 0
    for row in rows:
        filled += not all(map(is_blank, row[1]))
        if filled:
            top.append(row)
        if filled > MAX_TITLE_ROWS:
            break
    if not top:
        return [], rows
    texts = [["" if cell is None else str(cell) for cell in cells] for _, cells in top]
    index = _header_index(texts, wanted)
    find_columns(top[index][0], texts[index], wanted)
    return texts[index], chain(top[index + 1 :], rows)


def _header_index(top: list[list[str]], wanted: Sequence[str]) -> int:
    """Find the first row that names the most wanted columns. If no row names any, find the first fullest one."""
    names = set(map(spelling, wanted))
    named = [len(names.intersection(map(spelling, cells))) for cells in top]
    ranks = named if any(named) else [sum(not is_blank(cell) for cell in cells) for cells in top]
    return ranks.index(max(ranks))
