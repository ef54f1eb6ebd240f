"""Which labels are rare, and how much more their rows count in training."""

from collections import Counter
from collections.abc import Iterable

RARE_SHARE = 0.5  # a label is rare if it has less than this much of an even share of the rows
LEAST_WEIGHED = 4  # repeating fewer rows would teach those rows, and not their label


def rare_labels(labels: Iterable[str]) -> list[str]:
    """Return the rare ones among the labels of some rows, the rarest first."""
    counts = Counter(labels)
    return [x for x, count in counts.most_common()[::-1] if count * len(counts) < RARE_SHARE * counts.total()]


def label_weights(labels: Iterable[str]) -> dict[str, int]:
    """Return how many times a row of each label counts: once, or for a rare label enough to have an even share."""
    counts = Counter(labels)
    weighed = {x for x in rare_labels(counts.elements()) if counts[x] >= LEAST_WEIGHED}
    return {x: counts.total() // (count * len(counts)) if x in weighed else 1 for x, count in counts.items()}
