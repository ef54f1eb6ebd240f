"""Combining a mask's probabilities of the labels with a classifier's, as a weighted sum of their logarithms."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from icl_engine.records import Record
from icl_engine.scoring.ranking import probabilities

# This is added to every probability, so that neither side can rule a label out alone.
FLOOR = 0.01
_PRIOR, _LEAST = 0.5, 0.01  # the weight that a few rows leave nearly as it is, and the least weight
COMMON_LOSS = 0.015  # the accuracy on the common labels that favouring the rare ones may cost
_FAVOURS = np.linspace(0, 1, 5)  # that are tried, as multiples of the logarithm of a rare label's weight


class Combination(Record):
    mask: float  # the weight of the mask, or of the vector
    embeddings: float
    favour: list[float]  # what is added to each label's score, which is 0 unless the label is rare

    @classmethod
    def fit(
        cls, of_mask: ArrayLike, of_embeddings: ArrayLike, gold: Sequence[int], label_weights: Sequence[int]
    ) -> "Combination":
        """Fit the combination to each side's scores [rows, labels] on rows that neither has learned from.

        The two weights make the `gold` labels likeliest. Labels with a weight above 1 are rare, and are then
        favoured as far as the other labels can afford.
        """
        from scipy.optimize import minimize
        from scipy.special import log_softmax

        sides, row_weights = _floored(of_mask, of_embeddings), np.take(label_weights, gold)

        def loss(weights: np.ndarray) -> float:
            of_gold = log_softmax(sides @ weights, axis=1)[np.arange(len(gold)), gold]
            return float(np.square(weights - _PRIOR).sum() - of_gold @ row_weights)

        weights = minimize(loss, [_PRIOR] * 2, bounds=[(_LEAST, None)] * 2).x.round(3)
        is_common, favours = row_weights == 1, np.outer(_FAVOURS, np.log(label_weights)).round(3)
        right = [((sides @ weights + each).argmax(axis=1) == gold)[is_common].sum() for each in favours]
        affordable = favours[right[0] - np.array(right) <= COMMON_LOSS * is_common.sum()]
        return cls(mask=weights[0], embeddings=weights[1], favour=affordable[-1].tolist())

    def scores(self, of_mask: ArrayLike, of_embeddings: ArrayLike) -> np.ndarray:
        """Return the labels' log-probabilities [rows, labels], but for a constant in each row."""
        return _floored(of_mask, of_embeddings) @ [self.mask, self.embeddings] + self.favour


def _floored(*sides: ArrayLike) -> np.ndarray:
    return np.stack([np.log(probabilities(each) + FLOOR) for each in sides], axis=-1)
