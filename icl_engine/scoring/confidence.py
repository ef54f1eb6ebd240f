"""Turning the labels' scores into the probability that the best label is right."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from icl_engine.records import Record

LEAST_HELD_OUT, MOST_HELD_OUT = 32, 200
_BINS = 10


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


class Calibration(Record):
    """A logistic curve from the margin between the two best labels to a probability (Platt scaling)."""

    slope: float
    intercept: float
    rows: int  # how many rows the curve was fitted to
    accuracy: float  # on those rows
    held_out: bool = True  # whether those rows were new to the condition

    @classmethod
    def fit(cls, margins: Sequence[float], right: Sequence[bool], held_out: bool = True) -> "Calibration":
        """Fit the curve. Two added rows, one right and one wrong at a margin of 0, keep it finite if all are right."""
        from sklearn.linear_model import LogisticRegression

        scale = float(np.mean(margins)) or 1.0
        x, y = np.array([0, 0, *margins])[:, None] / scale, [False, True, *right]
        model = LogisticRegression(C=10).fit(x, y)
        slope, intercept = float(model.coef_[0, 0]) / scale, float(model.intercept_[0])
        if slope <= 0 or np.ptp(margins) == 0:  # the margin says nothing
            slope, intercept = 0.0, float(np.log((sum(right) + 1) / (len(right) - sum(right) + 1)))
        accuracy = float(np.mean(right))
        return cls(slope=slope, intercept=intercept, rows=len(right), accuracy=accuracy, held_out=held_out)

    def confidence(self, margin: float) -> float:
        return float(1 / (1 + np.exp(-self.slope * margin - self.intercept)))


def calibration_error(confidences: ArrayLike, right: ArrayLike) -> float:
    """Return the expected calibration error, over ten bins of equal width."""
    confidences = np.asarray(confidences, float)
    bins = np.minimum((confidences * _BINS).astype(int), _BINS - 1)
    return float(np.abs(np.bincount(bins, confidences - np.asarray(right, float))).sum() / len(confidences))
