"""Means over tasks from recorded runs, with intervals that cover the test rows and the random draws."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
from outcomes import RIGHT, WRONG, RecordedRun, file_of, read_runs
from scipy.stats import t as student

from icl_engine.scoring.intervals import Interval, difference_interval, mean_of_tasks, widened
from icl_engine.scoring.scorers.labels import factor_of

MODELS = {size: f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M", "1.7B")}
NINE_TASKS = ("sst2", "wnli", "rte", "medq", "mrpc", "tweet-hate", "hate18", "ag-news", "trec")
THREE_TASKS = ("sst2", "ag-news", "trec")
SUPERNI_TASKS = ("superni-242", "superni-274", "superni-1447")
ZERO_SHOT, ICL = "zero-shot", "icl random 5-shot"
_DECOMPOSING = ("nine-tasks", "instruction-and-labels", "retrieval")
_AMPLIFYING = ("tuned", "final-word", "final-word-variant", "attribution")
_CATEGORIES = {letter: category for category, letter in WRONG.items() if category} | {RIGHT: "isif"}


class Answers:
    """One model's answers to one task, by row of the results. Each measure is an array [draws, test rows]."""

    def __init__(self) -> None:
        self.letters: dict[str, np.ndarray] = {}
        self.runs: dict[str | None, RecordedRun] = {}  # by method

    def add(self, run: RecordedRun, method: str | None) -> None:
        self.runs[method] = run
        names = {"amplified": method, "random": f"{method} control"}
        for row, draws in run.outcomes.items():
            self.letters.setdefault(names.get(row) or row, np.array([list(each) for each in draws]))

    def right(self, row: str) -> np.ndarray:
        return (self.letters[row] == RIGHT).astype(float)

    def gain(self, row: str, over: str = ZERO_SHOT) -> np.ndarray:
        return self.right(row) - self.right(over)

    def factor(self, name: str, row: str) -> np.ndarray:
        credited = np.vectorize(factor_of)(self._categories(ZERO_SHOT), self._categories(row))
        return self.gain(row) * (credited == name)

    def new_isif(self, row: str) -> np.ndarray:
        return ((self._categories(row) == "isif") & (self._categories(ZERO_SHOT) != "isif")).astype(float)

    def _categories(self, row: str) -> np.ndarray:
        return np.vectorize(_CATEGORIES.__getitem__, otypes=[object])(self.letters[row])

    @property
    def strongest_baseline(self) -> str:
        """The baseline that the run of `tuned` found strongest. An open task has only zero-shot and few-shot."""
        prompts = (ZERO_SHOT, "few-shot")
        return self.runs["tuned"].strongest_baseline or max(prompts, key=lambda row: self.right(row).mean())


Recorded = dict[tuple[str, str], Answers]  # by model and task
Measure = Callable[[Answers], np.ndarray]


def read_recorded() -> Recorded:
    recorded: Recorded = defaultdict(Answers)
    for study in (*_DECOMPOSING, *_AMPLIFYING):
        # The largest model may have a study of its own, with fewer rows and cells.
        for run in read_runs(file_of(study)) + read_runs(file_of(f"{study}-1.7B")):
            recorded[run.model, run.task].add(run, study if study == "final-word-variant" else run.method)
    return recorded


def measured(recorded: Recorded, model: str, tasks: Iterable[str], measure: Measure) -> list[np.ndarray]:
    """Return the measure on each task, or an empty list if any task lacks a row that the measure needs."""
    try:
        return [measure(recorded[model, task]) for task in tasks]
    except KeyError:
        return []


class Estimate(NamedTuple):
    value: float
    interval: Interval

    def __str__(self) -> str:
        low, high = self.interval
        return f"{100 * self.value:+z.1f} ({100 * low:+z.1f} to {100 * high:+z.1f})"


def mean_difference(tasks: Sequence[np.ndarray], from_one_draw: bool = False) -> Estimate:
    """Average paired differences over tasks, given each task's as [draws, test rows].

    With `from_one_draw`, one side is a single mask, which has to stand out from single draws of the other.
    """
    value, limits = mean_of_tasks((x.mean(), difference_interval(x.mean(axis=0))) for x in tasks)
    draws = [x.mean(axis=1) for x in tasks if len(x) > 1]
    if not draws:
        return Estimate(value, limits)
    variance = sum(x.var(ddof=1) * (1 / len(x) + from_one_draw) for x in draws)
    margin = student.ppf(0.975, sum(len(x) - 1 for x in draws)) * math.sqrt(variance) / len(tasks)
    return Estimate(value, widened(value, limits, margin))
