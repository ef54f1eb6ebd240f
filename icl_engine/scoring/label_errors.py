"""Which labels a condition gets wrong, and what it takes them for."""

from collections import Counter
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from icl_engine.records import Record

NO_LABEL = ""  # stands for a response that is no label in the expected form


class Outcome(NamedTuple):
    answer: str
    predicted: str


class LabelScore(Record):
    """Counts are summed over seeds."""

    label: str
    n: int
    predicted: int
    recall: float | None
    precision: float | None
    taken_for: dict[str, int]  # its row of the confusion matrix, without the zeros


def label_scores(labels: Sequence[str], outcomes: Sequence[Outcome]) -> list[LabelScore]:
    pairs, predicted = Counter(outcomes), Counter(each.predicted for each in outcomes)
    scores = []
    for label in labels:
        taken_for = {x: count for x in (*labels, NO_LABEL) if (count := pairs[Outcome(label, x)])}
        n, right = sum(taken_for.values()), taken_for.get(label, 0)
        scores.append(
            LabelScore(
                label=label,
                n=n,
                predicted=predicted[label],
                recall=right / n if n else None,
                precision=right / predicted[label] if predicted[label] else None,
                taken_for=taken_for,
            )
        )
    return scores


def macro_f1(labels: Sequence[str], outcomes: Sequence[Outcome]) -> float:
    """Over the labels that are an answer or a prediction."""
    occurring = [score for score in label_scores(labels, outcomes) if score.n or score.predicted]
    return fmean([2 * x.taken_for.get(x.label, 0) / (x.n + x.predicted) for x in occurring] or [0])


class LabelledRow(Record):
    place: str  # the file and row
    label: str


class Conflict(Record):
    """A text that the data gives under more than one label."""

    text: str
    rows: list[LabelledRow]
