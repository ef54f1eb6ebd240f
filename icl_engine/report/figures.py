"""The rows of a run's results, and how their figures and names are written."""

import re
from collections.abc import Sequence
from typing import Any

Data = dict[str, Any]  # what results.json holds
Row = dict[str, Any]  # one condition's figures

ABSENT = "-"
FACTOR_NAMES = {"label_space": "Label space", "format": "Format", "discrimination": "Discrimination"}
METRIC_NAMES = {"accuracy": "accuracy", "f1": "F1", "rouge-l": "ROUGE-L", "bleu-2": "BLEU-2"}
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


def rows_of(data: Data) -> list[Row]:
    """Zero-shot comes first, asked for or not, since every gain is measured from it."""
    baseline = data.get("baseline") or data["results"][0]
    return [baseline, *(row for row in data["results"] if row["condition"] != baseline["condition"])]


def row_named(data: Data, condition: str) -> Row:
    return next(row for row in rows_of(data) if row["condition"] == condition)


def leading_row(data: Data) -> Row:
    """What the run is about: the mask, or the highest gain, where possible without the gold label."""
    baseline, *rows = rows_of(data)
    if data["kind"] == "amplify":
        return row_named(data, "amplified")
    measured = [row for row in rows if row["gain"] is not None]
    return max(measured, key=lambda row: (not row["uses_gold_label"], row["gain"]), default=baseline)


def condition_name(row: Row) -> str:
    return row["condition"] + ("*" if row.get("uses_gold_label") else "")


def metric_name(data: Data, capital: bool = False) -> str:
    name = METRIC_NAMES[data["task"]["metric"]]
    return name[0].upper() + name[1:] if capital else name


def percent(value: float | None, interval: Sequence[float] | None = None) -> str:
    return _hundredths(value, interval, "z.1f")


def points(value: float | None, interval: Sequence[float] | None = None) -> str:
    """A difference in percentage points, with its sign."""
    return _hundredths(value, interval, "+z.1f")


def _hundredths(value: float | None, interval: Sequence[float] | None, spec: str) -> str:
    if value is None:
        return ABSENT
    limits = f" [{100 * interval[0]:{spec}}, {100 * interval[1]:{spec}}]" if interval else ""
    return f"{100 * value:{spec}}{limits}"


def printable(text: str) -> str:
    """With control characters spelt out, so that a name can neither steer a terminal nor break an SVG."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)
