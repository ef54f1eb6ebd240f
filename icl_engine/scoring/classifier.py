"""The baseline with no language model: a logistic regression on sentence embeddings."""

import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

STRENGTHS = (1000.0, 100.0, 10.0, 1.0)  # scikit-learn's C; a tie goes to the first
FOLDS = 5
UNSEEN = -30.0  # the log-probability of a label with no training row


def classify(known: np.ndarray, answers: Sequence[str], queries: np.ndarray) -> list[str]:
    """A label for each query."""
    labels = sorted(set(answers))
    return [labels[best] for best in fit(known, answers).logprobs(queries, labels).argmax(1)]


class Classifier(NamedTuple):
    classes: list[str]
    model: Any = None  # none where there is one class

    def logprobs(self, queries: np.ndarray, labels: Sequence[str]) -> np.ndarray:
        """[queries, labels]"""
        found = np.full((len(queries), len(labels)), UNSEEN)
        columns = [labels.index(name) for name in self.classes]
        found[:, columns] = np.maximum(self.model.predict_log_proba(queries), UNSEEN) if self.model else 0
        return found


def fit(known: np.ndarray, answers: Sequence[str]) -> Classifier:
    """The regularisation is chosen by cross-validation on the `known` vectors."""
    labels, folds = np.array(answers, object), np.arange(len(answers)) % FOLDS

    def right_when_held_out(strength: float) -> int:
        right = 0
        for held_out in (folds == fold for fold in set(folds) if len(labels) > 1):
            fitted = _fitted(known[~held_out], labels[~held_out], strength)
            best = fitted.logprobs(known[held_out], fitted.classes).argmax(1)
            right += (np.array(fitted.classes, object)[best] == labels[held_out]).sum()
        return right

    return _fitted(known, labels, max(STRENGTHS, key=right_when_held_out))


def _fitted(known: np.ndarray, labels: np.ndarray, strength: float) -> Classifier:
    from sklearn.linear_model import LogisticRegression

    if len(set(labels)) == 1:
        return Classifier([labels[0]])
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The number of unique classes")  # few rows a label are the point
        model = LogisticRegression(C=strength, max_iter=1000).fit(known, labels)
    return Classifier(model.classes_.tolist(), model)
