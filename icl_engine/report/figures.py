"""The rows of a run's results, and how their figures and names are written."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from icl_engine.results.run import AmplifyResults, Row, RunResults

Item = TypeVar("Item")
Key = TypeVar("Key")

TRANSITIONS = ("r2r", "w2w", "w2r", "r2w")
ABSENT = "-"
FACTOR_NAMES = {"label_space": "Label space", "format": "Format", "discrimination": "Discrimination"}
METRIC_NAMES = {"accuracy": "accuracy", "f1": "F1", "rouge-l": "ROUGE-L", "bleu-2": "BLEU-2"}
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


def leading_row(data: RunResults) -> Row:
    """What the run is about: the mask, or the first reading's highest gain, if possible without the gold label."""
    if isinstance(data, AmplifyResults):
        return data.row("amplified")
    measured = [
        row for row in compared(data) if row.gain is not None and row.reading == data.baseline.reading
    ]
    return max(measured, key=lambda row: (not row.is_probe, row.gain), default=data.baseline)


def compared(data: RunResults) -> list[Row]:
    """The model's rows that have a gain over another."""
    return [row for row in data.rows if not row.is_baseline]


def grouped(items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups


def metric_name(data: RunResults, capital: bool = False) -> str:
    name = METRIC_NAMES[data.task.metric]
    return capitalised(name) if capital else name


def capitalised(text: str) -> str:
    return text[:1].upper() + text[1:]


def counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def span(counts: Sequence[int]) -> str:
    return " to ".join(f"{count:,}" for count in sorted({min(counts), max(counts)}))


def factor_unit(metric: str) -> str:
    return "faults removed per 100 sentences" if metric == "f1" else "points"


def percent(value: float | None, interval: Sequence[float] | None = None) -> str:
    return _hundredths(value, interval, "z.1f")


def points(value: float | None, interval: Sequence[float] | None = None) -> str:
    """A difference in percentage points, with its sign."""
    return _hundredths(value, interval, "+z.1f")


def in_words(difference: float, interval: Sequence[float]) -> str:
    return f"{points(difference)} points (95% interval {points(interval[0])} to {points(interval[1])})"


def verdict(interval: Sequence[float] | None) -> str:
    """On a difference."""
    low, high = interval or (0, 0)
    return "higher" if low > 0 else "lower" if high < 0 else "not clear"


def _hundredths(value: float | None, interval: Sequence[float] | None, spec: str) -> str:
    if value is None:
        return ABSENT
    limits = f" [{100 * interval[0]:{spec}}, {100 * interval[1]:{spec}}]" if interval else ""
    return f"{100 * value:{spec}}{limits}"


def printable(text: str) -> str:
    """With control characters spelt out, so that a name can neither steer a terminal nor break an SVG."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)
