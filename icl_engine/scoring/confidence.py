"""Turning the labels' scores into the probability that the best label is right."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from icl_engine.records import Record

LEAST_HELD_OUT, MOST_HELD_OUT = 32, 200
_BINS = 10
_LOG_TEMPERATURES = -15.0, 10.0
_SUREST = 0.99999  # a probability of 1 would leave the other labels in no order


class Lead(NamedTuple):
    """The indices of the two best labels, and the best one's lead over the second."""

    best: int
    second: int | None  # None where a label was written, not ranked
    margin: float  # the difference between their log-probabilities

    @classmethod
    def of(cls, logprobs: ArrayLike) -> "Lead":
        scores = np.asarray(logprobs, float)
        best, second = np.argsort(-scores, kind="stable")[:2].tolist()
        return cls(best, second, float(scores[best] - scores[second]))


class Familiarity(NamedTuple):
    """For each held-out row, its embedding's cosine to the nearest of the rows that were trained on."""

    own: Sequence[float]
    as_unknown: Sequence[float]  # without the rows of its own label, as if that were unknown


class Calibration(Record):
    """A logistic curve that gives the probability that the best label is right (Platt scaling).

    It is a function of the margin between the two best labels, and may also be one of the text's familiarity.
    """

    slope: float
    intercept: float
    familiarity_slope: float = 0.0
    rows: int  # how many rows the curve was fitted to
    accuracy: float  # on those rows
    held_out: bool = True  # whether those rows were new to the condition

    @classmethod
    def fit(
        cls,
        margins: Sequence[float],
        right: Sequence[bool],
        held_out: bool = True,
        familiarity: Familiarity | None = None,
    ) -> "Calibration":
        """Fit the curve to rows of known labels.

        Those cannot show what an unfamiliar text says about an unknown label. So the familiarity is weighed as it
        tells the rows from themselves taken as unknown, and only the sum of the two terms is scaled to the rows.
        """
        slope, intercept = _curve(np.array(margins) * (np.ptp(margins) > 0), right)
        by_margin = cls(
            slope=slope,
            intercept=intercept,
            rows=len(right),
            accuracy=float(np.mean(right)),
            held_out=held_out,
        )
        if not familiarity or (weight := _weight_of(familiarity)) <= 0:
            return by_margin
        unknown = weight * float(np.mean(familiarity.as_unknown))
        scale, intercept = _curve(
            slope * np.array(margins) + weight * np.array(familiarity.own) - unknown, right
        )
        curve = {
            "slope": scale * slope,
            "intercept": intercept - scale * unknown,
            "familiarity_slope": scale * weight,
        }
        return by_margin.model_copy(update=curve) if scale else by_margin

    def confidence(self, margin: float, familiarity: float = 0.0) -> float:
        odds = self.slope * margin + self.familiarity_slope * familiarity + self.intercept
        return float(np.exp(-np.logaddexp(0, -odds)))


def _curve(evidence: np.ndarray, right: Sequence[bool]) -> tuple[float, float]:
    """Return a slope and an intercept. Two added rows, one right and one wrong at 0, keep them finite."""
    from sklearn.linear_model import LogisticRegression

    scale = float(np.abs(evidence).mean()) or 1.0
    model = LogisticRegression(C=10).fit(np.array([0, 0, *evidence])[:, None] / scale, [False, True, *right])
    if model.coef_[0, 0] <= 0 or not evidence.any():  # the evidence says nothing
        return 0.0, float(np.log((sum(right) + 1) / (len(right) - sum(right) + 1)))
    return float(model.coef_[0, 0]) / scale, float(model.intercept_[0])


def _weight_of(familiarity: Familiarity) -> float:
    """Return how much a unit of familiarity adds to the log-odds that a text has a known label."""
    from sklearn.linear_model import LogisticRegression

    is_known = np.repeat([True, False], len(familiarity.own))
    return float(LogisticRegression(C=100).fit(np.concatenate(familiarity)[:, None], is_known).coef_[0, 0])


def with_confidence(scores: np.ndarray, confidence: float) -> np.ndarray:
    """Turn one text's label scores into probabilities in the same order, of which the highest is `confidence`.

    The scores are divided by the temperature that does so. Where none does, the result is as near as it can be:
    the likeliest of K labels cannot have less than 1/K.
    """
    from scipy.optimize import brentq
    from scipy.special import softmax

    def at(log_temperature: float) -> np.ndarray:
        return softmax(scores / np.exp(log_temperature))

    def excess(log_temperature: float) -> float:
        return at(log_temperature).max() - min(confidence, _SUREST)

    low, high = _LOG_TEMPERATURES
    if excess(low) <= 0 or excess(high) >= 0:
        return at(low if excess(low) <= 0 else high)
    return at(brentq(excess, low, high))


def calibration_error(confidences: ArrayLike, right: ArrayLike) -> float:
    """Return the expected calibration error, over ten bins of equal width."""
    confidences = np.asarray(confidences, float)
    bins = np.minimum((confidences * _BINS).astype(int), _BINS - 1)
    return float(np.abs(np.bincount(bins, confidences - np.asarray(right, float))).sum() / len(confidences))
