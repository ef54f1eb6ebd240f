"""The figures of a condition, alone and against a baseline. Every interval covers the examples and the draws."""

import math
from collections import Counter
from collections.abc import Sequence
from statistics import fmean
from typing import Any, Self

import numpy as np
from pydantic import model_validator

from icl_engine.records import Record
from icl_engine.scoring.draws import Draws, by_pass, difference_margin
from icl_engine.scoring.intervals import (
    Interval,
    bootstrap_interval,
    difference_interval,
    draw_margin,
    interval,
    mean_copies,
    widened,
)
from icl_engine.scoring.parsing.labels import ISIF, Category
from icl_engine.scoring.parsing.words import copy_key
from icl_engine.scoring.scorers.base import Gold, Judgements, Metric, Scorer
from icl_engine.scoring.scorers.labels import FACTORS

ROUNDING = 1e-9  # a difference that is smaller is taken for 0
_TRANSITIONS = {"r2r": (1, 1), "w2w": (0, 0), "w2r": (0, 1), "r2w": (1, 0)}


class Gain(Record):
    gain: float
    gain_interval: Interval

    @property
    def is_clear(self) -> bool:
        """Whether the gain is above 0 by more than chance."""
        return self.gain_interval[0] > ROUNDING


class Group(Record):
    n: int
    accuracy: float | None
    gain: float | None


class Summary(Record):
    """The figures of docs/measures.md. `accuracy` holds the task's metric, and a figure that does not apply is None."""

    n: int
    missing: int
    metric: Metric
    accuracy: float | None
    interval: Interval | None
    seed_accuracies: list[float] | None
    isif: float | None
    contains: float | None
    micro_f1: float | None = None  # set, as is the next, only where an answer is a set of labels
    macro_f1: float | None = None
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
        """The number of examples that `transitions` are shares of, on average over the passes."""
        if not (self.transitions and self.flow and self.n_paired):
            return None
        return max(1, round(self.flow[ISIF][ISIF] * self.n_paired))

    def without_forms(self) -> Self:
        """Drop the figures about the form of responses, for answers that no language model wrote."""
        forms = (*FACTORS, "factor_intervals", "isif", "new_isif", "transitions", "flow")
        return self.model_copy(update=dict.fromkeys(forms))


def summarise(scorer: Scorer, examples: Sequence[Gold], own: Draws, baseline: Draws | None = None) -> Summary:
    """Compute a condition's figures. An example that lacks a response in any pass is left out."""
    answered = own.complete
    paired = sorted(set(answered) & set(baseline.complete)) if baseline else []
    figures: dict[str, Any] = {
        name: None for name, field in Summary.model_fields.items() if field.is_required()
    }
    figures.update(n=len(answered), missing=len(examples) - len(answered), metric=scorer.metric)
    figures["n_paired"] = len(paired) if baseline else None
    if answered:
        figures |= _level(scorer, examples, own, answered)
    if baseline and paired:
        figures |= dict(gain_between(scorer, examples, own, baseline))
        figures |= _changes(scorer, _copies(examples, paired), own, baseline, paired)

    def value(draws: Draws, indices: Sequence[int]) -> float:
        return scorer.value(_averaged(draws.arrays(indices)).mean(axis=0))

    def of_group(group: str) -> Group:
        members, both = ([i for i in each if examples[i].group == group] for each in (answered, paired))
        return Group(
            n=len(members),
            accuracy=value(own, members) if members else None,
            gain=value(own, both) - value(baseline, both) if baseline and both else None,
        )

    groups = sorted({example.group for example in examples} - {""})
    figures["groups"] = {group: of_group(group) for group in groups} or None
    return Summary(**figures)


def gain_between(
    scorer: Scorer,
    examples: Sequence[Gold],
    own: Draws,
    baseline: Draws,
    comparisons: int = 1,
    is_control: bool = False,
) -> Gain:
    """Compute the difference in the metric on the examples that both sides answered.

    A mask that found nothing is one more random draw. So against a baseline that `is_control`, it has to stand out
    from single draws, and not merely from their mean.
    """
    paired, metric = sorted(set(own.complete) & set(baseline.complete)), scorer.value
    after, before, copies = own.arrays(paired), baseline.arrays(paired), _copies(examples, paired)
    new, old = _averaged(after), _averaged(before)
    gain = metric(new.mean(axis=0)) - metric(old.mean(axis=0))
    if scorer.metric == "accuracy":
        limits = difference_interval(new[:, 0] - old[:, 0], copies=copies, comparisons=comparisons)
    else:
        limits = bootstrap_interval(
            np.stack([old, new], axis=1), lambda x: metric(x[1]) - metric(x[0]), copies
        )
        if np.isclose(*limits):  # resampling equal examples shows no doubt, however few they are
            limits = difference_interval([gain] * len(paired), copies=copies)
    ours, theirs = by_pass(after.counts, metric), by_pass(before.counts, metric)
    margin = difference_margin(own.independent(ours), baseline.independent(theirs), len(paired), comparisons)
    if is_control:
        margin = max(margin, draw_margin(theirs.ravel(), len(paired), rivals=own.seeds))
    return Gain(gain=gain, gain_interval=widened(gain, limits, margin))


def _copies(examples: Sequence[Gold], indices: Sequence[int]) -> float:
    return mean_copies((examples[i].group, copy_key(examples[i].text) or i) for i in indices)


def _averaged(judgements: Judgements) -> np.ndarray:
    """Return each example's counts, averaged over the passes."""
    return judgements.counts.mean(axis=(1, 2))


def _level(scorer: Scorer, examples: Sequence[Gold], draws: Draws, indices: Sequence[int]) -> dict[str, Any]:
    judgements, copies = draws.arrays(indices), _copies(examples, indices)
    averaged, scores = _averaged(judgements), by_pass(judgements.counts, scorer.value)
    value = scorer.value(averaged.mean(axis=0))
    if scorer.metric == "accuracy":
        limits = interval(averaged[:, 0], copies)
    else:
        limits = bootstrap_interval(averaged, scorer.value, copies)
        if np.isclose(*limits):
            limits = interval([value] * len(indices), copies)
    further = [scorer.further_figures(each) for seed in judgements.counts.mean(axis=0) for each in seed]
    return {
        "accuracy": value,
        "interval": widened(value, limits, draw_margin(draws.independent(scores), len(indices)), least=0.0),
        "seed_accuracies": scores.ravel().tolist(),
        "isif": float((judgements.categories == ISIF).mean()) if scorer.categories else None,
        **{name: fmean(each[name] for each in further) for name in further[0]},
    }


def _changes(
    scorer: Scorer, copies: float, own: Draws, baseline: Draws, paired: Sequence[int]
) -> dict[str, Any]:
    """Compute the factors, and the flow between categories. Each pass is set against the baseline's like pass."""
    if not scorer.categories:
        return {}
    seeds, repeats = math.lcm(own.seeds, baseline.seeds), math.lcm(own.repeats, baseline.repeats)
    before, after = (side.arrays(paired, seeds, repeats) for side in (baseline, own))
    limit = 1.0 if scorer.classifies else math.inf  # a sentence can have any number of spans
    figures: dict[str, Any] = {"factor_intervals": {}}
    for name, parts in scorer.factors(before, after).items():
        of_examples, of_passes = parts.mean(axis=(1, 2)), parts.mean(axis=0)
        margin = draw_margin(of_passes.mean(axis=1), len(paired))
        if own.varies_by_repeat or baseline.varies_by_repeat:
            margin = math.hypot(margin, draw_margin(of_passes.mean(axis=0), len(paired)))
        figures[name] = value = float(of_examples.mean()) + 0.0  # + 0.0: never -0.0
        limits = difference_interval(of_examples, limit, copies)
        figures["factor_intervals"][name] = widened(value, limits, margin, -limit, limit)
    moves = Counter(zip(before.categories.flat, after.categories.flat, strict=True))
    flow = {
        old: {new: moves[old, new] / moves.total() for new in scorer.categories} for old in scorer.categories
    }
    figures |= {"flow": flow, "new_isif": sum(flow[old][ISIF] for old in flow if old != ISIF)}
    return figures | {"transitions": _transitions(before, after) if scorer.classifies else None}


def _transitions(before: Judgements, after: Judgements) -> dict[str, float] | None:
    kept = (before.categories == ISIF) & (after.categories == ISIF)
    moves = Counter(zip(before.counts[kept, 0], after.counts[kept, 0], strict=True))
    return {name: moves[move] / moves.total() for name, move in _TRANSITIONS.items()} if moves else None
