"""Reading a model by its labels' likelihoods."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

CALIBRATION_ROWS = 48  # of each category, at most


def spellings(labels: Sequence[str]) -> list[list[str]]:
    """Each label as listed, in lower case and with a capital. One that two labels share counts for neither."""
    forms = [dict.fromkeys([label, label.lower(), label.capitalize()]) for label in labels]
    owners = Counter(form for own in forms for form in own)
    return [
        [x for x in own if x == label or owners[x] == 1] for label, own in zip(labels, forms, strict=True)
    ]


def total_logprob(logprobs: Sequence[float]) -> float:
    """Of any one of several responses."""
    return float(np.logaddexp.reduce(logprobs))


def probabilities(logprobs: ArrayLike) -> np.ndarray:
    """[examples, labels], each row adding up to 1."""
    scores = np.asarray(logprobs, float)
    return np.exp(scores - np.logaddexp.reduce(scores, axis=1, keepdims=True))


def mean_logprobs(reference: ArrayLike, categories: Sequence[str]) -> dict[str, list[float]]:
    """Each label's, over the `reference` inputs of each category."""
    rows, kinds = np.asarray(reference, float), np.array(categories)
    return {category: rows[kinds == category].mean(axis=0).tolist() for category in dict.fromkeys(categories)}
