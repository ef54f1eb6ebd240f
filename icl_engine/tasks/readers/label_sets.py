"""Reading each row's set of labels, for a task of kind `multi-label`."""

import ast
import json
import re
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from icl_engine.errors import TaskError
from icl_engine.scoring.parsing.label_sets import split_list
from icl_engine.tasks.readers.cells import as_named, cell_text
from icl_engine.tasks.text import ErrorCell, Row

_SET, _UNSET = {"1", "1.0", "1.", "true"}, {"0", "0.0", "0.", "false"}
_FLAGS = _SET | _UNSET
_QUOTED = re.compile(r"'(?:[^'\\]|\\.)*'" r'|"(?:[^"\\]|\\.)*"')
_NUMBERS = re.compile(r"[\d.\s]+")


def label_sets(
    rows: Sequence[Row], columns: Sequence[str], labels: Sequence[str], named: Collection[str]
) -> Iterator[list[str]]:
    """Yield the items of each row's set. The set of a row whose answer is missing has the one item "".

    `labels` name the positions of a 0/1 vector, and `named` are all the values that the task file names.
    """
    if len(columns) > 1:
        yield from (_flagged(row, columns, [row.cells[column] for column in columns]) for row in rows)
        return
    (column,), cells = columns, [row.cells[columns[0]] for row in rows]
    # Where cells hold lists, an empty set is an empty list, so an empty cell is a missing answer.
    is_typed = any(isinstance(cell, list | dict) for cell in cells)
    lists = [_items(row, column, named, is_typed) for row in rows]
    flags = [each for each in lists if each and all(item.lower() in _FLAGS for item in each)]
    # A list of the classes 0 and 1 repeats no item, and the rows' lists differ in length.
    are_vectors = any(len(set(each)) < len(each) for each in flags)
    are_vectors |= len(flags) == len(lists) and {len(each) for each in flags} == {2}
    for row, items in zip(rows, lists, strict=True):
        if not are_vectors or items == [""]:
            yield items
        elif not labels:
            raise TaskError(
                f"{row.place}: the answer is a 0/1 vector: name its positions, in order, as `labels` in a task file"
            )
        elif len(items) != len(labels):
            raise TaskError(
                f"{row.place}: the answer has {len(items)} positions, and the task {len(labels)} labels"
            )
        else:
            yield _flagged(row, labels, items)


def _flagged(row: Row, names: Sequence[str], cells: Sequence[Any]) -> list[str]:
    texts = [cell_text(row.place, name, cell).lower() for name, cell in zip(names, cells, strict=True)]
    for name, text in zip(names, texts, strict=True):
        if text not in _FLAGS:
            raise TaskError(f"{row.place}: {name!r} is {text!r}, where 0 or 1 is expected")
    return [name for name, text in zip(names, texts, strict=True) if text in _SET]


def _items(row: Row, column: str, named: Collection[str], is_typed: bool) -> list[str]:
    cell = row.cells[column]
    if isinstance(cell, dict):
        return _flagged(row, list(cell), list(cell.values()))
    if isinstance(cell, list | tuple):
        return [cell_text(row.place, column, as_named(item, named)) for item in cell]
    if isinstance(cell, ErrorCell) or (cell is None and is_typed):
        return [""]
    text = cell_text(row.place, column, cell)
    if text in named:
        return [text]
    if text[:1] + text[-1:] in ("[]", "()", "{}"):  # a list as Python, NumPy or JSON prints it
        text = text[1:-1].strip()
        if text.startswith(("'", '"')):
            if _QUOTED.sub("", text).strip(", \n"):
                raise TaskError(f"{row.place}: {column!r} holds a list that is not all quoted labels")
            return [cell_text(row.place, column, _unquoted(row, each)) for each in _QUOTED.findall(text)]
    if _NUMBERS.fullmatch(text):
        return text.split()
    return [] if text.lower() == "none" else split_list(text, named.__contains__)


def _unquoted(row: Row, literal: str) -> str:
    try:
        return json.loads(literal) if literal.startswith('"') else ast.literal_eval(literal)
    except (ValueError, SyntaxError) as error:
        raise TaskError(f"{row.place}: the label {literal:.60} has a broken escape") from error
