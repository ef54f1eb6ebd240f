"""95% intervals.

Where a function takes `copies`, that many examples count as one. Where it takes `comparisons`, the interval is wide
enough that so many of them hold together (Bonferroni's correction).
"""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from statistics import NormalDist, fmean

import numpy as np
from numpy.typing import ArrayLike

from icl_engine.errors import ArgumentError

Interval = tuple[float, float]
RESAMPLES = 1000
_TAIL = 0.025
_Z = NormalDist().inv_cdf(1 - _TAIL)


def mean_copies(texts: Iterable[Hashable]) -> float:
    """Return how many copies of its text an example has on average, itself included (Kish's design effect)."""
    counts = Counter(texts).values()
    return sum(count**2 for count in counts) / sum(counts)


def interval(values: ArrayLike, copies: float = 1.0) -> Interval:
    """Return Wilson's interval for the mean of scores in 0..1, with the scores' own variance for p(1 - p)."""
    scores = _scores(values)
    mean, weight = float(scores.mean()), _Z**2 * copies / len(scores)
    centre = (mean + weight / 2) / (1 + weight)
    half = float(np.sqrt(weight * scores.var() + weight**2 / 4)) / (1 + weight)
    return max(0.0, min(mean, centre - half)), min(1.0, max(mean, centre + half))


def paired_interval(before: ArrayLike, after: ArrayLike, copies: float = 1.0) -> Interval:
    """Return the interval for the mean of `after` minus `before`, which are scores in 0..1 of the same examples."""
    old, new = _scores(before), _scores(after)
    if len(old) != len(new):
        raise ArgumentError(f"paired scores must be as many before as after, not {len(old)} and {len(new)}")
    return difference_interval(new - old, copies=copies)


def difference_interval(
    differences: ArrayLike, limit: float = 1.0, copies: float = 1.0, comparisons: int = 1
) -> Interval:
    """Return Bonett and Price's interval for the mean of differences that lie within `limit` of zero.

    It adds one made-up gain and one made-up loss, which keep it wide where few examples differ, or none.
    """
    given = np.asarray(differences, dtype=float)
    padded, weights = np.append(given, [1.0, -1.0]), np.append(np.full(len(given), 1 / copies), [1.0, 1.0])
    mean = float(np.average(padded, weights=weights))
    z = NormalDist().inv_cdf(1 - _TAIL / comparisons)
    half = z * math.sqrt(np.average((padded - mean) ** 2, weights=weights) / weights.sum())
    return max(-limit, mean - half), min(limit, mean + half)


def draw_margin(figures: ArrayLike, examples: int, comparisons: int = 1, rivals: float = math.inf) -> float:
    """Return Student's margin for the mean of a figure over draws, such as seeds, that share their test examples.

    The margin is for the distance to the mean of `rivals` further draws: by default, of all there are. Draws that
    are no more than one response apart add nothing, since a score has no finer step.
    """
    from scipy.special import stdtrit

    draws = np.asarray(figures, float)
    if np.ptp(draws) * examples < 1 + 1e-9:
        return 0.0
    error = draws.std(ddof=1) * math.sqrt(1 / len(draws) + 1 / rivals)
    return float(stdtrit(len(draws) - 1, 1 - _TAIL / comparisons) * error)


def widened(
    value: float, limits: Interval, margin: float, least: float = -1.0, most: float = 1.0
) -> Interval:
    """Add the margin of an independent source of doubt to an interval, in quadrature."""
    if not margin:
        return limits
    below, above = (math.hypot(value - limit, margin) for limit in limits)
    return max(least, value - below), min(most, value + above)


def mean_of_tasks(figures: Iterable[tuple[float | None, Interval | None]]) -> tuple[float, Interval]:
    """Average figures with intervals. Tasks are independent, so the distances to the limits add in quadrature."""
    known = [(value, *limits) for value, limits in figures if value is not None and limits]
    mean = fmean(value for value, _, _ in known)
    below = math.hypot(*(value - low for value, low, _ in known)) / len(known)
    above = math.hypot(*(high - value for value, _, high in known)) / len(known)
    return mean, (mean - below, mean + above)


def bootstrap_interval(
    counts: np.ndarray, metric: Callable[[np.ndarray], float], copies: float = 1.0
) -> Interval:
    """Return the interval for a metric of the column means of `counts` [examples, columns], from seeded resamples."""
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
