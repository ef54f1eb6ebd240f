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

_SET, _UNSET = {"1", "1.0", "1.", "true", "yes"}, {"0", "0.0", "0.", "false", "no"}
_FLAGS = _SET | _UNSET
_QUOTED = re.compile(r"'(?:[^'\\]|\\.)*'" r'|"(?:[^"\\]|\\.)*"')
_NUMPY_SCALAR = re.compile(rf"np\.\w+\(({_QUOTED.pattern}|[^()]*)\)|np\.(True|False)_")
_PRINTED_LIST = re.compile(r"set\(\)|[\[({][^\[\](){}]*[\])}]")
_SCALARS = re.compile(r"(?:(?:-?[\d.]+|True|False)(?:\s+|$))+")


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
    texts = [
        _NUMPY_SCALAR.sub(r"\1\2", x).strip()
        for x in cells
        if isinstance(x, str) and not isinstance(x, ErrorCell)
    ]
    are_printed = any(texts) and all(_PRINTED_LIST.fullmatch(_QUOTED.sub("", text)) for text in texts if text)
    # Where cells hold lists, an empty set is an empty list, so an empty cell is a missing answer.
    are_lists = are_printed or any(isinstance(cell, list | dict) for cell in cells)
    lists = [_items(row, column, named, are_lists, are_printed) for row in rows]
    are_vectors = _are_vectors([items for items in lists if items != [""]])
    if not any(len(items) > 1 and "none" in map(str.lower, items) for items in lists):  # else it is a label
        lists = [[] if len(x) == 1 and x[0].lower() == "none" and x[0] not in named else x for x in lists]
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


def _are_vectors(lists: Sequence[list[str]]) -> bool:
    """Tell vectors of flags from lists of class numbers, which repeat no item and differ in length."""
    values, lengths = {item.lower() for items in lists for item in items}, set(map(len, lists))
    repeating = [items for items in lists if len(set(items)) < len(items)]
    if values <= _FLAGS:
        return bool(repeating) or lengths == {2}
    has_two_values = len(values) == 2 and len(lengths) == 1  # such as 1 and -1, which `_flagged` refuses
    return any(has_two_values or _FLAGS.issuperset(map(str.lower, items)) for items in repeating)


def _flagged(row: Row, names: Sequence[str], cells: Sequence[Any]) -> list[str]:
    texts = [cell_text(row.place, name, cell).lower() for name, cell in zip(names, cells, strict=True)]
    for name, text in zip(names, texts, strict=True):
        if text not in _FLAGS:
            raise TaskError(f"{row.place}: {name!r} is {text!r}, where 0 or 1 is expected")
    return [name for name, text in zip(names, texts, strict=True) if text in _SET]


def _items(row: Row, column: str, named: Collection[str], are_lists: bool, are_printed: bool) -> list[str]:
    cell = row.cells[column]
    text = "" if isinstance(cell, list | tuple | dict) else cell_text(row.place, column, cell)
    if text and are_printed and text not in named:
        cell = _parsed(row, _NUMPY_SCALAR.sub(r"\1\2", text), named)
    if isinstance(cell, dict):
        return _flagged(row, list(cell), list(cell.values()))
    if isinstance(cell, list | tuple):
        return [cell_text(row.place, column, as_named(item, named)) for item in cell]
    if not text:
        return [""] if are_lists or isinstance(cell, ErrorCell) else []
    return _split(text, named)


def _split(text: str, named: Collection[str]) -> list[str]:
    return (
        text.split()
        if _SCALARS.fullmatch(text) and text not in named
        else split_list(text, named.__contains__)
    )


def _parsed(row: Row, text: str, named: Collection[str]) -> Any:
    """Read a list, a set or an object of flags, as Python, NumPy or JSON prints it."""
    inner = "" if text == "set()" else text[1:-1].strip()
    if not inner.startswith(("'", '"')):
        return [None if item in ("nan", "None", "null") else item for item in _split(inner, named)]
    try:
        if _QUOTED.sub("", inner).strip(", \n"):  # an object, whose flags are not quoted
            return json.loads(text) if inner.startswith('"') else ast.literal_eval(text)
        # NumPy prints no comma between the items, so each is read by itself.
        return [json.loads(x) if x.startswith('"') else ast.literal_eval(x) for x in _QUOTED.findall(inner)]
    except (ValueError, SyntaxError, TypeError) as error:
        raise TaskError(f"{row.place}: the list {text:.60} cannot be read") from error
