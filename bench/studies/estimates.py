"""Means over tasks from recorded runs, with intervals that cover the test rows and the random draws."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
from outcomes import RIGHT, STUDY_FILES, WRONG, RecordedRun, file_of, read_runs
from scipy.stats import t as student

from icl_engine.scoring.intervals import (
    Interval,
    bootstrap_interval,
    difference_interval,
    mean_of_tasks,
    widened,
)
from icl_engine.scoring.scorers.labels import factor_of

MODELS = {size: f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M", "1.7B")}
OLMO = {"OLMo 1B": "allenai/OLMo-2-0425-1B-Instruct"}
NINE_TASKS = ("sst2", "wnli", "rte", "medq", "mrpc", "tweet-hate", "hate18", "ag-news", "trec")
THREE_TASKS = ("sst2", "ag-news", "trec")
SUPERNI_TASKS = ("superni-242", "superni-274", "superni-1447")
SPAN_TASKS = ("conll03", "wnut17", "rest14", "laptop14")
GENERATION_TASKS = ("samsum", "rocstories-ending")
ZERO_SHOT, ICL = "zero-shot", "icl random 5-shot"
_DECOMPOSING = ("nine-tasks", "instruction-and-labels", "retrieval")
_AMPLIFYING = ("tuned", "final-word", "final-word-variant", "attribution")
_SPAN_ERRORS = {"label_space": "ifoos", "format": "oof", "discrimination": "wrong"}
_CATEGORIES = {letter: category for category, letter in WRONG.items() if category} | {RIGHT: "isif"}


class Answers:
    """One model's answers to one sample of a task's test rows. Each measure is an array [draws, test rows]."""

    def __init__(self) -> None:
        self.letters: dict[str, np.ndarray] = {}  # by row of the results
        self.numbers: dict[tuple[str, str], np.ndarray] = {}  # by row and measure
        self.runs: dict[str | None, RecordedRun] = {}  # by method

    def add(self, run: RecordedRun, method: str | None) -> None:
        self.runs[method] = run
        names = {"amplified": method, "random": f"{method} control"}
        for row, draws in run.outcomes.items():
            self.letters.setdefault(names.get(row) or row, np.array([list(each) for each in draws]))
        for row, by_measure in run.measures.items():
            self.numbers |= {(row, name): np.array(values) for name, values in by_measure.items()}

    @property
    def dtype(self) -> str:
        return next(iter(self.runs.values())).dtype

    def right(self, row: str) -> np.ndarray:
        return (self.letters[row] == RIGHT).astype(float)

    def gain(self, row: str, over: str = ZERO_SHOT) -> np.ndarray:
        return self.right(row) - self.right(over)

    def factor(self, name: str, row: str) -> np.ndarray:
        credited = np.vectorize(factor_of)(self._categories(ZERO_SHOT), self._categories(row))
        return self.gain(row) * (credited == name)

    def new_isif(self, row: str) -> np.ndarray:
        return ((self._categories(row) == "isif") & (self._categories(ZERO_SHOT) != "isif")).astype(float)

    def span_factor(self, name: str, row: str) -> np.ndarray:
        """Return a span task's factor: the fall in one kind of mistake."""
        return self.numbers[ZERO_SHOT, _SPAN_ERRORS[name]] - self.numbers[row, _SPAN_ERRORS[name]]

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


def read_int8_samples() -> list[Recorded]:
    """Return the studies that ran in int8. Those with as many test rows have the same rows, and form one sample."""
    samples: dict[int, Recorded] = defaultdict(lambda: defaultdict(Answers))
    for study in sorted((STUDY_FILES / "int8").iterdir()):
        for run in read_runs(file_of(study.stem)):
            method = run.method if run.shots == 5 else f"{run.method} k={run.shots}"
            samples[run.test_rows][run.model, run.task].add(run, method)
    return list(samples.values())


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
    """Average paired differences in being right over tasks, given each task's as [draws, test rows].

    With `from_one_draw`, one side is a single mask, which has to stand out from single draws of the other.
    """
    value, limits = mean_of_tasks((x.mean(), difference_interval(x.mean(axis=0))) for x in tasks)
    return Estimate(value, widened(value, limits, _draw_margin(tasks, from_one_draw)))


def mean_of_numbers(tasks: Sequence[np.ndarray]) -> Estimate:
    """Like `mean_difference`, for differences in a score or a count. The test rows are bootstrapped."""
    each = ((x.mean(), bootstrap_interval(x.T, lambda by_draw: by_draw.mean())) for x in tasks)
    value, limits = mean_of_tasks(each)
    return Estimate(value, widened(value, limits, _draw_margin(tasks), -math.inf, math.inf))


def difference_in_size(tasks: Sequence[np.ndarray]) -> Estimate:
    """Estimate |a| - |b| for the means over tasks of two measures, given each task's as [2, draws, test rows].

    That is the highest over a's sign of the lowest over b's, and so is each limit. Taking the signs from the
    data instead would make noise look like size.
    """
    signed = [[mean_of_numbers([s * a - t * b for a, b in tasks]) for t in (1, -1)] for s in (1, -1)]
    value, low, high = np.array([[(x.value, *x.interval) for x in own] for own in signed]).min(1).max(0)
    return Estimate(value, (low, high))


def mean_difference_over_samples(tasks: Sequence[np.ndarray]) -> Estimate:
    """Like `mean_difference`, where each draw has test rows of its own.

    The spread between such draws already holds that of the test rows, so the wider of the two intervals is taken.
    """
    value, (low, high) = mean_of_tasks((x.mean(), difference_interval(x.ravel())) for x in tasks)
    margin = _draw_margin(tasks)
    return Estimate(value, (min(low, value - margin), max(high, value + margin)))


def _draw_margin(tasks: Sequence[np.ndarray], from_one_draw: bool = False) -> float:
    """Return Student's margin for the mean over tasks, from the spread between each task's draws."""
    if not (draws := [x.mean(axis=1) for x in tasks if len(x) > 1]):
        return 0.0
    variance = sum(x.var(ddof=1) * (1 / len(x) + from_one_draw) for x in draws)
    return float(student.ppf(0.975, sum(len(x) - 1 for x in draws))) * math.sqrt(variance) / len(tasks)
