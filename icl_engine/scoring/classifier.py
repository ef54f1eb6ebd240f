"""The baseline with no language model: a logistic regression on sentence embeddings."""

import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

STRENGTHS = (1000.0, 100.0, 10.0, 1.0)  # scikit-learn's C; a tie goes to the first
FOLDS = 5
UNSEEN = -30.0  # the log-probability of a label with no training row


def classify(known: np.ndarray, answers: Sequence[str], queries: np.ndarray) -> list[str]:
    """Fit a classifier to the `known` vectors and their `answers`, and return its label for each query."""
    labels = sorted(set(answers))
    return [labels[best] for best in fit(known, answers).logprobs(queries, labels).argmax(1)]


class Classifier(NamedTuple):
    classes: list[str]
    model: Any = None  # None if there is only one class

    def logprobs(self, queries: np.ndarray, labels: Sequence[str]) -> np.ndarray:
        """Return the log-probability of each label for each query: [queries, labels]."""
        logprobs = np.full((len(queries), len(labels)), UNSEEN)
        columns = [labels.index(name) for name in self.classes]
        logprobs[:, columns] = np.maximum(self.model.predict_log_proba(queries), UNSEEN) if self.model else 0
        return logprobs


def fit(known: np.ndarray, answers: Sequence[str]) -> Classifier:
    """Fit a classifier to the `known` vectors, with the regularisation that cross-validation chooses."""
    from sklearn import config_context
    from sklearn.linear_model import LogisticRegression
    from sklearn.model_selection import GridSearchCV, PredefinedSplit

    classes, labels = np.unique(np.array(answers, object), return_inverse=True)
    if len(classes) == 1:
        return Classifier(classes.tolist())
    model = LogisticRegression(C=STRENGTHS[0], max_iter=1000)
    # A fold that leaves one class to train on would score the same at every strength.
    folds = PredefinedSplit(np.arange(len(labels)) % FOLDS).split()
    splits = [(train, test) for train, test in folds if len(set(labels[train])) > 1]
    search = GridSearchCV(model, {"C": STRENGTHS}, scoring=_right_count, cv=splits, error_score="raise")
    # The parameters are constants, and checking them again for each small fit is slow.
    with warnings.catch_warnings(), config_context(skip_parameter_validation=True):
        warnings.filterwarnings(
            "ignore", "The number of unique classes"
        )  # few rows for each label are expected
        model = search.fit(known, labels).best_estimator_ if splits else model.fit(known, labels)
    return Classifier(classes.tolist(), model)


def _right_count(model: Any, vectors: np.ndarray, labels: np.ndarray) -> int:
    """Count the right predictions. A share would give more weight to the rows of a smaller fold."""
    return (model.classes_[model.predict_log_proba(vectors).argmax(1)] == labels).sum()
