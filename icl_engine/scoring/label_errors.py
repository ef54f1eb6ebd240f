"""Which labels a condition gets wrong, and what it takes them for."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import NamedTuple, Self

from icl_engine.records import Record

NO_LABEL = ""  # stands for a response that is no label in the expected form


class Outcome(NamedTuple):
    answer: str
    predicted: str


class LabelScore(Record):
    """How often one label was the answer, and was predicted. The counts are summed over seeds."""

    label: str
    n: int
    predicted: int
    recall: float | None
    precision: float | None
    taken_for: dict[str, int]  # the label's row of the confusion matrix, without the zeros

    @classmethod
    def of(cls, label: str, predicted: int, taken_for: Mapping[str, int]) -> Self:
        n, right = sum(taken_for.values()), taken_for[label]
        return cls(
            label=label,
            n=n,
            predicted=predicted,
            recall=right / n if n else None,
            precision=right / predicted if predicted else None,
            taken_for={name: count for name, count in taken_for.items() if count},
        )


def macro_f1(scores: Sequence[LabelScore]) -> float:
    """Return the mean F1 of the labels that occur as an answer or as a prediction."""
    occurring = [score for score in scores if score.n or score.predicted]
    return fmean([2 * x.taken_for.get(x.label, 0) / (x.n + x.predicted) for x in occurring] or [0])


class LabelledRow(Record):
    place: str  # the file and row
    label: str


class Conflict(Record):
    """A text that the data gives under more than one label."""

    text: str
    rows: list[LabelledRow]


def excerpt(text: str, length: int) -> str:
    """Return a text on one line. If it is longer than `length`, cut it between two words and mark the cut."""
    text = " ".join(text.split())
    if len(text) <= length:
        return text
    # A text with no spaces, such as Chinese, can only be cut between characters.
    words = text[: length + 1].rpartition(" ")[0]
    return f"{words if len(words) >= length // 2 else text[:length]} ..."
