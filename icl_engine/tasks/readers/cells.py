"""The text of one cell, whatever type its file gave it."""

import math
import re
from collections.abc import Collection
from datetime import date, time, timedelta
from decimal import Decimal
from typing import Any

from icl_engine.errors import TaskError
from icl_engine.tasks.task_file import as_typed
from icl_engine.tasks.text import MAX_ROW_CHARACTERS, ClassNumber, ErrorCell

_HALF_CHARACTER = re.compile("[\ud800-\udfff]")


def cell_text(place: str, column: str, value: Any) -> str:
    if isinstance(value, ClassNumber):
        value = value.name
    if value is None or isinstance(value, ErrorCell) or (isinstance(value, float) and math.isnan(value)):
        return ""
    text = str(value) if isinstance(value, date | time | timedelta | Decimal) else as_typed(value)
    if not isinstance(text, str):
        raise TaskError(f"{place}: {column!r} holds a {type(value).__name__} where text is expected")
    if len(text) > MAX_ROW_CHARACTERS:
        raise TaskError(f"{place}: a row may hold {MAX_ROW_CHARACTERS:,} characters at most")
    if _HALF_CHARACTER.search(text):
        raise TaskError(f"{place}: {column!r} holds half of a Unicode character (a lone surrogate)")
    return text.strip()


def as_named(value: Any, named: Collection[str]) -> Any:
    """Return a class as its number if the task file names it by that alone. Any other value is left as it is."""
    is_by_number = isinstance(value, ClassNumber) and value.name not in named and str(value) in named
    return str(value) if is_by_number else value
