"""The baseline with no language model: a logistic regression on sentence embeddings."""

import warnings
from collections.abc import Sequence

import numpy as np

STRENGTHS = (1000.0, 100.0, 10.0, 1.0)  # scikit-learn's C; a tie goes to the first
FOLDS = 5


def classify(known: np.ndarray, answers: Sequence[str], queries: np.ndarray) -> list[str]:
    """A label for each query. The regularisation is chosen by cross-validation on the `known` vectors."""
    labels, folds = np.array(answers, object), np.arange(len(answers)) % FOLDS

    def right_when_held_out(strength: float) -> int:
        held_out = (folds == fold for fold in set(folds) if len(labels) > 1)
        return sum(
            (_predicted(known[~x], labels[~x], known[x], strength) == labels[x]).sum() for x in held_out
        )

    return _predicted(known, labels, queries, max(STRENGTHS, key=right_when_held_out)).tolist()


def _predicted(known: np.ndarray, labels: np.ndarray, queries: np.ndarray, strength: float) -> np.ndarray:
    from sklearn.linear_model import LogisticRegression

    if len(set(labels)) == 1:
        return np.repeat(labels[:1], len(queries))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The number of unique classes")  # few rows a label are the point
        return LogisticRegression(C=strength, max_iter=1000).fit(known, labels).predict(queries)
