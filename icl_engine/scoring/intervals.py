"""95% intervals over examples. Where a function takes `copies`, that many examples count as one."""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from statistics import NormalDist, fmean

import numpy as np
from numpy.typing import ArrayLike

from icl_engine.errors import ArgumentError

Interval = tuple[float, float]
RESAMPLES = 1000
_Z = NormalDist().inv_cdf(0.975)


def mean_copies(texts: Iterable[Hashable]) -> float:
    """How many copies of its text an example has on average, itself included: Kish's design effect."""
    counts = Counter(texts).values()
    return sum(count**2 for count in counts) / sum(counts)


def interval(values: ArrayLike, copies: float = 1.0) -> Interval:
    """For the mean of scores in 0..1: Wilson's interval, with the scores' own variance for p(1 - p)."""
    scores = _scores(values)
    mean, weight = float(scores.mean()), _Z**2 * copies / len(scores)
    centre = (mean + weight / 2) / (1 + weight)
    half = float(np.sqrt(weight * scores.var() + weight**2 / 4)) / (1 + weight)
    return max(0.0, min(mean, centre - half)), min(1.0, max(mean, centre + half))


def paired_interval(before: ArrayLike, after: ArrayLike, copies: float = 1.0) -> Interval:
    """For the mean of `after` minus `before`: scores in 0..1 of the same examples."""
    old, new = _scores(before), _scores(after)
    if len(old) != len(new):
        raise ArgumentError(f"paired scores must be as many before as after, not {len(old)} and {len(new)}")
    return difference_interval(new - old, copies=copies)


def difference_interval(differences: ArrayLike, limit: float = 1.0, copies: float = 1.0) -> Interval:
    """For the mean of differences that lie within `limit` of zero.

    Bonett and Price's interval: one made-up gain and one made-up loss keep it honest
    when few examples differ, or none.
    """
    given = np.asarray(differences, dtype=float)
    padded, weights = np.append(given, [1.0, -1.0]), np.append(np.full(len(given), 1 / copies), [1.0, 1.0])
    mean = float(np.average(padded, weights=weights))
    half = _Z * math.sqrt(np.average((padded - mean) ** 2, weights=weights) / weights.sum())
    return max(-limit, mean - half), min(limit, mean + half)


def widened(value: float, limits: Interval, margin: float, least: float = -1.0) -> Interval:
    """With the 95% margin of an independent source of doubt added in quadrature."""
    if not margin:
        return limits
    low, high = limits
    return max(least, value - math.hypot(value - low, margin)), min(
        1.0, value + math.hypot(high - value, margin)
    )


def mean_of_tasks(figures: Iterable[tuple[float | None, Interval | None]]) -> tuple[float, Interval]:
    """Tasks are independent samples, so the distances to their limits add in quadrature."""
    known = [(value, *limits) for value, limits in figures if value is not None and limits]
    mean = fmean(value for value, _, _ in known)
    below = math.hypot(*(value - low for value, low, _ in known)) / len(known)
    above = math.hypot(*(high - value for value, _, high in known)) / len(known)
    return mean, (mean - below, mean + above)


def bootstrap_interval(
    counts: np.ndarray, metric: Callable[[np.ndarray], float], copies: float = 1.0
) -> Interval:
    """For a metric of the column means of `counts` [examples, columns]. The resamples are seeded."""
    generator = np.random.default_rng(0)
    size, drawn = len(counts), round(len(counts) / copies)
    values = [metric(counts[generator.integers(size, size=drawn)].mean(axis=0)) for _ in range(RESAMPLES)]
    low, high = np.quantile(values, [0.025, 0.975])
    return float(low), float(high)


def _scores(values: ArrayLike) -> np.ndarray:
    scores = np.asarray(values, dtype=float)
    if scores.ndim != 1 or not len(scores) or not ((scores >= 0) & (scores <= 1)).all():
        raise ArgumentError("an interval needs a list of one or more scores between 0 and 1")
    return scores
