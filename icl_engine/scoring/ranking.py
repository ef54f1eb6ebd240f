"""Reading a model by its labels' likelihoods."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

CALIBRATION_ROWS = 48  # the most reference inputs of each category


def spellings(labels: Sequence[str]) -> list[list[str]]:
    """List each label as given, in lower case and capitalised. A spelling that two labels share counts for neither."""
    forms = [dict.fromkeys([label, label.lower(), label.capitalize()]) for label in labels]
    owners = Counter(form for variants in forms for form in variants)
    return [
        [x for x in variants if x == label or owners[x] == 1]
        for label, variants in zip(labels, forms, strict=True)
    ]


def total_logprob(logprobs: Sequence[float]) -> float:
    """Return the log-probability that any one of several responses is given."""
    return float(np.logaddexp.reduce(logprobs))


def probabilities(logprobs: ArrayLike) -> np.ndarray:
    """Normalise log-probabilities [examples, labels] into probabilities that add up to 1 in each row."""
    scores = np.asarray(logprobs, float)
    return np.exp(scores - np.logaddexp.reduce(scores, axis=1, keepdims=True))


def log_mean_probability(logprobs: ArrayLike) -> np.ndarray:
    """Normalise log-probabilities [inputs, labels] for each input, and return the log of each label's mean."""
    scores = np.asarray(logprobs, float)
    shares = scores - np.logaddexp.reduce(scores, axis=1, keepdims=True)
    return np.logaddexp.reduce(shares, axis=0) - np.log(len(shares))


def mean_logprobs(reference: ArrayLike, categories: Sequence[str]) -> dict[str, list[float]]:
    """Return each label's mean log-probability over the `reference` inputs of each category."""
    rows, row_categories = np.asarray(reference, float), np.array(categories)
    return {
        category: rows[row_categories == category].mean(axis=0).tolist()
        for category in dict.fromkeys(categories)
    }
