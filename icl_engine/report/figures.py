"""The rows of a run's results, and how their figures and names are written."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import count
from typing import TypeVar

from icl_engine.results.row import Row
from icl_engine.results.run import RunResults
from icl_engine.scoring.summary import ROUNDING, Gain

Item = TypeVar("Item")
Key = TypeVar("Key")

TRANSITIONS = ("r2r", "w2w", "w2r", "r2w")
ABSENT = "-"
GOLD_LABEL_NOTE = "* marks a condition that reads the test example's true answer (gold label)."
FACTOR_NAMES = {"label_space": "Label space", "format": "Format", "discrimination": "Discrimination"}
METRIC_NAMES = {"accuracy": "accuracy", "f1": "F1", "rouge-l": "ROUGE-L", "bleu-2": "BLEU-2"}
METRIC_NAMES |= {
    f"own {key}": f"the mean of each example's own {METRIC_NAMES[key]}" for key in ("f1", "bleu-2")
}
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


def leading_row(data: RunResults) -> Row:
    """Return the row that a run's finding is about: the mask, or else the highest gain in the first reading.

    A condition that reads the gold label leads only if there is no other.
    """
    if data.is_amplify:
        return data.row("amplified")
    measured = [row for row in compared(data) if row.gain is not None and row.reading == data.rows[0].reading]
    return max(measured, key=lambda row: (not row.uses_gold_label, row.gain), default=data.rows[0])


def strongest_baseline(data: RunResults) -> Row | None:
    """Return the row that the finding of `amplify` sets the mask against, on a task with labels."""
    versus = leading_row(data).versus_baseline
    return data.row(versus.name) if versus else None


def listed_rows(data: RunResults) -> list[Row]:
    """Return the rows of the first chart and table: the main rows, and the strongest baseline in its reading."""
    main, strongest = data.main_rows, strongest_baseline(data)
    if not strongest or strongest in main:
        return main
    after = main.index(data.row(strongest.condition)) + 1
    return [*main[:after], strongest, *main[after:]]


def is_only_free(data: RunResults) -> bool:
    """Return whether a run has no reading that ranks the labels."""
    return all(row.reading == "free" for row in data.rows)


def compared(data: RunResults) -> list[Row]:
    """Return the model's rows that have a gain over another."""
    return [row for row in data.model_rows if not row.is_baseline]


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


def counted(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"


def span(counts: Sequence[int]) -> str:
    return " to ".join(f"{each:,}" for each in sorted({min(counts), max(counts)}))


def factor_unit(metric: str) -> str:
    return "faults removed per 100 sentences" if metric == "f1" else "points"


def percent(value: float | None, interval: Sequence[float] | None = None) -> str:
    if value is None:
        return ABSENT
    return f"{100 * value:z.1f}" + (f" [{percent(interval[0])}, {percent(interval[1])}]" if interval else "")


def points(value: float | None, interval: Sequence[float] | None = None) -> str:
    """Write a difference in percentage points, with its sign."""
    if value is None:
        return ABSENT
    return f"{100 * value:+z.1f}" + (f" [{_limit(interval[0])}, {_limit(interval[1])}]" if interval else "")


def _limit(value: float) -> str:
    """Write a limit of a difference's interval with enough digits to show on which side of 0 it lies."""
    if abs(value) <= ROUNDING:
        return "0.0"
    return next(text for digits in count(1) if float(text := f"{100 * value:+.{digits}f}"))


def in_words(change: Gain) -> str:
    low, high = change.gain_interval
    return f"{points(change.gain)} points (95% interval {_limit(low)} to {_limit(high)})"


def verdict(interval: Sequence[float] | None) -> str:
    """Say whether the interval of a difference lies above 0, below it, or neither."""
    low, high = interval or (0, 0)
    return "higher" if low > ROUNDING else "lower" if high < -ROUNDING else "not clear"


def printable(text: str) -> str:
    """Spell out control characters, so that a name can neither steer a terminal nor break an SVG."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)
