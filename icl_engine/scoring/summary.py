"""Everything that is reported of a run, alone and against a baseline."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from pydantic import model_validator

from icl_engine.errors import ArgumentError
from icl_engine.records import Record
from icl_engine.scoring.decomposition import FACTORS, factor_of
from icl_engine.scoring.intervals import (
    Interval,
    bootstrap_interval,
    difference_interval,
    interval,
    mean_copies,
    paired_interval,
)
from icl_engine.scoring.parsing.labels import CATEGORIES, ISIF, Category
from icl_engine.scoring.parsing.mentions import contains_answer
from icl_engine.scoring.parsing.thinking import without_thinking
from icl_engine.scoring.parsing.words import copy_key
from icl_engine.scoring.protocols import ExampleLike, TaskLike
from icl_engine.scoring.spans import SPAN_CATEGORIES, span_changes
from icl_engine.scoring.verdicts import METRICS, Verdict, verdict

Runs = Sequence[Sequence[str | None]]  # [seeds][examples]; None is a response that never came
_TRANSITIONS = {"r2r": (1, 1), "w2w": (0, 0), "w2r": (0, 1), "r2w": (1, 0)}


class Gain(Record):
    gain: float
    gain_interval: Interval

    @property
    def is_clear(self) -> bool:
        """Whether it is above 0 by more than chance."""
        return self.gain_interval[0] > 0


class Group(Record):
    n: int
    accuracy: float | None
    gain: float | None


class Summary(Record):
    """A figure is None where it does not apply. `accuracy` holds the task's metric."""

    n: int
    missing: int
    metric: str
    accuracy: float | None
    interval: Interval | None
    seed_accuracies: list[float] | None
    isif: float | None
    contains: float | None
    n_paired: int | None
    gain: float | None
    gain_interval: Interval | None
    label_space: float | None
    format: float | None
    discrimination: float | None
    indistinguishable: float | None
    factor_intervals: dict[str, Interval] | None
    new_isif: float | None
    transitions: dict[str, float] | None
    flow: dict[Category, dict[Category, float]] | None
    groups: dict[str, Group] | None

    @model_validator(mode="after")
    def _figures_come_together(self) -> Self:
        factors = [self.label_space, self.format, self.discrimination, self.factor_intervals, self.flow]
        for together in ([self.accuracy, self.interval], [self.gain, self.gain_interval], factors):
            if 0 < together.count(None) < len(together):
                raise ValueError("a figure lacks its interval or its fellow factors")
        return self

    def as_gain(self) -> Gain:
        assert self.gain is not None and self.gain_interval
        return Gain(gain=self.gain, gain_interval=self.gain_interval)

    @property
    def isif_in_both(self) -> int | None:
        """The examples that `transitions` are shares of, on average over the runs."""
        if not (self.transitions and self.flow and self.n_paired):
            return None
        return max(1, round(self.flow[ISIF][ISIF] * self.n_paired))

    def without_forms(self) -> Self:
        """For answers that no model gave, whose form says nothing."""
        forms = (*FACTORS, "factor_intervals", "isif", "new_isif", "transitions", "flow")
        return self.model_copy(update=dict.fromkeys(forms))


class Judgement(NamedTuple):
    score: float | None  # from 0 to 1
    category: Category | None
    label: str | None


@dataclass(frozen=True)
class _Judged:
    counts: np.ndarray  # [examples, seeds, counts]
    categories: np.ndarray  # [examples, seeds]
    copies: float  # how many examples share an example's text, on average; intervals count them as one

    @property
    def averaged(self) -> np.ndarray:
        return self.counts.mean(axis=1)


def judge(task: TaskLike, example: ExampleLike, response: str | None, strict: bool = False) -> Judgement:
    if response is None:
        return Judgement(None, None, None)
    counts, category, label = verdict(task, example, response, strict)
    return Judgement(METRICS[task.metric](np.array(counts, float)), category, label)


def summarise(
    task: TaskLike,
    examples: Sequence[ExampleLike],
    runs: Runs,
    baseline: Runs | None = None,
    strict: bool = False,
) -> Summary:
    """`runs` and `baseline` hold a list of responses for each seed. A single list serves every seed of the other.

    An example that lacks a response under any seed is left out.
    """
    _check_shapes(len(examples), runs, baseline)
    after = _verdicts(task, examples, runs, strict)
    before = _verdicts(task, examples, baseline, strict) if baseline is not None else {}
    paired = [index for index in after if index in before]

    most_seeds = max(len(runs), len(baseline or ()))
    texts = [(x.group, copy_key(x.text) or index) for index, x in enumerate(examples)]

    def gather(
        verdicts: dict[int, list[Verdict]], indices: Sequence[int], seeds: int = most_seeds
    ) -> _Judged:
        rows = [verdicts[index] * (seeds // len(verdicts[index])) for index in indices]
        return _Judged(
            np.array([[each.counts for each in row] for row in rows], float),
            np.array([[each.category for each in row] for row in rows], object),
            mean_copies(texts[index] for index in indices),
        )

    summary: dict[str, Any] = dict.fromkeys(Summary.model_fields)
    summary.update(n=len(after), missing=len(examples) - len(after), metric=task.metric)
    if baseline is not None:
        summary["n_paired"] = len(paired)
    if after:
        summary.update(_level(task, gather(after, list(after), len(runs))))
    if after and task.kind == "open":
        found = [
            contains_answer(without_thinking(run[i] or ""), examples[i].answers)
            for run in runs
            for i in after
        ]
        summary["contains"] = sum(found) / len(found)
    if paired:
        summary.update(_change(task, gather(before, paired), gather(after, paired)))

    def of_group(group: str) -> Group:
        members = [index for index in after if examples[index].group == group]
        both = [index for index in members if index in before]
        return Group(
            n=len(members),
            accuracy=_metric(task, gather(after, members)) if members else None,
            gain=_metric(task, gather(after, both)) - _metric(task, gather(before, both)) if both else None,
        )

    groups = sorted({example.group for example in examples} - {""})
    summary["groups"] = {group: of_group(group) for group in groups} or None
    return Summary(**summary)


def _check_shapes(size: int, runs: Runs, baseline: Runs | None) -> None:
    if not runs:
        raise ArgumentError("there is no run to summarise")
    if baseline is not None and (not baseline or (len(runs) > 1 and len(baseline) not in (1, len(runs)))):
        raise ArgumentError(f"the baseline needs 1 or {len(runs)} lists of responses, not {len(baseline)}")
    if any(isinstance(run, str) or len(run) != size for run in (*runs, *(baseline or ()))):
        raise ArgumentError(f"each run must be a list with a response for each of the {size} examples")


def _verdicts(
    task: TaskLike, examples: Sequence[ExampleLike], runs: Runs, strict: bool
) -> dict[int, list[Verdict]]:
    """Each seed's verdict, by the index of every example that has all its responses."""
    verdicts = {}
    for index, example in enumerate(examples):
        responses = [response for run in runs if (response := run[index]) is not None]
        if len(responses) == len(runs):
            verdicts[index] = [verdict(task, example, response, strict) for response in responses]
    return verdicts


def _metric(task: TaskLike, judged: _Judged) -> float:
    return METRICS[task.metric](judged.averaged.mean(axis=0))


def _level(task: TaskLike, judged: _Judged) -> dict[str, Any]:
    metric, value = METRICS[task.metric], _metric(task, judged)
    if task.metric == "accuracy":
        low, high = interval(judged.averaged[:, 0], judged.copies)
    else:
        low, high = bootstrap_interval(judged.averaged, metric, judged.copies)
        if np.isclose(low, high):  # resampling equal examples shows no doubt, however few they are
            low, high = interval([value] * len(judged.counts), judged.copies)
    return {
        "accuracy": value,
        "interval": [low, high],
        "seed_accuracies": [metric(counts) for counts in judged.counts.mean(axis=0)],
        "isif": float((judged.categories == ISIF).mean()) if task.kind in ("labels", "spans") else None,
    }


def _change(task: TaskLike, before: _Judged, after: _Judged) -> dict[str, Any]:
    metric, gain = METRICS[task.metric], _metric(task, after) - _metric(task, before)
    if task.metric == "accuracy":
        low, high = paired_interval(before.averaged[:, 0], after.averaged[:, 0], after.copies)
    else:
        both = np.stack([before.averaged, after.averaged], axis=1)
        low, high = bootstrap_interval(both, lambda means: metric(means[1]) - metric(means[0]), after.copies)
        if np.isclose(low, high):
            low, high = difference_interval([gain] * len(both), copies=after.copies)
    change = {"gain": gain, "gain_interval": [low, high]}
    if task.kind == "labels":
        change |= _factors(_label_changes(before, after), 1.0, after.copies)
        change |= _flow(before, after, CATEGORIES)
        change |= {"transitions": _transitions(before, after)}
    if task.kind == "spans":
        change |= _factors(span_changes(before.averaged, after.averaged), np.inf, after.copies)
        change |= _flow(before, after, SPAN_CATEGORIES)
    return change


def _label_changes(before: _Judged, after: _Judged) -> dict[str, np.ndarray]:
    """Each example's part in each factor."""
    turned = (after.counts - before.counts)[..., 0]
    credited = np.vectorize(factor_of, otypes=[object])(before.categories, after.categories)
    return {name: (turned * (credited == name)).mean(axis=1) for name in FACTORS}


def _factors(changes: dict[str, np.ndarray], limit: float, copies: float) -> dict[str, Any]:
    means = {name: float(parts.mean()) + 0.0 for name, parts in changes.items()}  # + 0.0: never -0.0
    intervals = {name: list(difference_interval(parts, limit, copies)) for name, parts in changes.items()}
    return {**means, "factor_intervals": intervals}


def _flow(before: _Judged, after: _Judged, categories: Sequence[str]) -> dict[str, Any]:
    moves = Counter(zip(before.categories.flat, after.categories.flat, strict=True))
    flow = {old: {new: moves[old, new] / moves.total() for new in categories} for old in categories}
    return {"flow": flow, "new_isif": sum(flow[old][ISIF] for old in categories if old != ISIF)}


def _transitions(before: _Judged, after: _Judged) -> dict[str, float] | None:
    kept = (before.categories == ISIF) & (after.categories == ISIF)
    moves = Counter(zip(before.counts[kept, 0], after.counts[kept, 0], strict=True))
    return {name: moves[move] / moves.total() for name, move in _TRANSITIONS.items()} if moves else None
