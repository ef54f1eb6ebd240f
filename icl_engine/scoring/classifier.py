"""The baseline with no language model: a logistic regression on sentence embeddings."""

import warnings
from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from icl_engine.scoring.ranking import probabilities
from icl_engine.scoring.rarity import label_weights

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
    favour: np.ndarray | float = 0.0  # what is added to each class's log-probability

    def logprobs(self, queries: np.ndarray, labels: Sequence[str]) -> np.ndarray:
        """Return the log-probability of each label for each query: [queries, labels]."""
        logprobs = np.full((len(queries), len(labels)), UNSEEN)
        columns = [labels.index(name) for name in self.classes]
        shares = probabilities(self.model.predict_log_proba(queries) + self.favour) if self.model else 1
        logprobs[:, columns] = np.log(np.maximum(shares, np.exp(UNSEEN)))
        return logprobs


def fit(known: np.ndarray, answers: Sequence[str]) -> Classifier:
    """Fit a classifier to the `known` vectors, with the regularisation that cross-validation chooses.

    The rows of a rare label count for more, in the fit and in that choice, and the label is favoured.
    """
    return _fitted(known.tobytes(), known.dtype, tuple(answers))


@lru_cache(maxsize=32)  # a run asks for each classifier several times
def _fitted(vectors: bytes, dtype: np.dtype, answers: tuple[str, ...]) -> Classifier:
    from sklearn import config_context
    from sklearn.linear_model import LogisticRegression
    from sklearn.model_selection import GridSearchCV, PredefinedSplit

    known = np.frombuffer(vectors, dtype).reshape(len(answers), -1).copy()
    classes, labels = np.unique(np.array(answers, object), return_inverse=True)
    if len(classes) == 1:
        return Classifier(classes.tolist())
    by_name = label_weights(answers)
    weights = np.array([by_name[name] for name in classes])
    model = LogisticRegression(C=STRENGTHS[0], max_iter=1000, class_weight=dict(enumerate(weights)))
    # A fold that leaves one class to train on would score the same at every strength.
    folds = PredefinedSplit(np.arange(len(labels)) % FOLDS).split()
    splits = [(train, test) for train, test in folds if len(set(labels[train])) > 1]
    search = GridSearchCV(
        model, {"C": STRENGTHS}, scoring=partial(_right_count, weights), cv=splits, error_score="raise"
    )
    # The parameters are constants, and checking them again for each small fit is slow.
    with warnings.catch_warnings(), config_context(skip_parameter_validation=True):
        warnings.filterwarnings(
            "ignore", "The number of unique classes"
        )  # few rows for each label are expected
        model = search.fit(known, labels).best_estimator_ if splits else model.fit(known, labels)
    # A classifier that fits all its rows gains little from their weights, so its answers are shifted too.
    return Classifier(classes.tolist(), model, np.log(weights) / 2)


def _right_count(weights: np.ndarray, model: Any, vectors: np.ndarray, labels: np.ndarray) -> int:
    """Sum the weights of the right predictions. A share would give more weight to the rows of a smaller fold."""
    return (model.classes_[model.predict_log_proba(vectors).argmax(1)] == labels) @ weights[labels]
