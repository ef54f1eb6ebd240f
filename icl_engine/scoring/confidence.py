"""From labels' scores to the chance that the best one is right."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from icl_engine.records import Record

LEAST_HELD_OUT, MOST_HELD_OUT = 32, 200
_BINS = 10


class Lead(NamedTuple):
    """The two best labels, by their places."""

    best: int
    second: int | None  # None where a label was written, not ranked
    margin: float  # between their log-probabilities

    @classmethod
    def of(cls, logprobs: ArrayLike) -> "Lead":
        scores = np.asarray(logprobs, float)
        best, second = np.argsort(-scores, kind="stable")[:2].tolist()
        return cls(best, second, float(scores[best] - scores[second]))


class Calibration(Record):
    """Platt's scaling of the margin."""

    slope: float
    intercept: float
    rows: int  # that it was fitted to
    accuracy: float  # on them
    held_out: bool = True  # whether they were new to the condition

    @classmethod
    def fit(cls, margins: Sequence[float], right: Sequence[bool], held_out: bool = True) -> "Calibration":
        """Two made-up rows keep it finite where all are right: at a tie the best label is right half the time."""
        from sklearn.linear_model import LogisticRegression

        scale = float(np.mean(margins)) or 1.0
        x, y = np.array([0, 0, *margins])[:, None] / scale, [False, True, *right]
        model = LogisticRegression(C=10).fit(x, y)
        slope, intercept = float(model.coef_[0, 0]) / scale, float(model.intercept_[0])
        if slope <= 0 or np.ptp(margins) == 0:  # the margin says nothing
            slope, intercept = 0.0, float(np.log((sum(right) + 1) / (len(right) - sum(right) + 1)))
        return cls(
            slope=slope,
            intercept=intercept,
            rows=len(right),
            accuracy=float(np.mean(right)),
            held_out=held_out,
        )

    def confidence(self, margin: float) -> float:
        return float(1 / (1 + np.exp(-self.slope * margin - self.intercept)))


def calibration_error(confidences: ArrayLike, right: ArrayLike) -> float:
    """The expected calibration error, in ten bins of equal width."""
    confidences = np.asarray(confidences, float)
    bins = np.minimum((confidences * _BINS).astype(int), _BINS - 1)
    return float(np.abs(np.bincount(bins, confidences - np.asarray(right, float))).sum() / len(confidences))
