"""Counting a response's span-label pairs against the gold ones."""

from collections.abc import Sequence
from typing import Final, NamedTuple

import numpy as np

from icl_engine.scoring.parsing.labels import ISIF, Category
from icl_engine.scoring.parsing.spans import read_pairs, span_key
from icl_engine.scoring.protocols import ExampleLike, TaskLike

IFOOS: Final = "ifoos"
OOF: Final = "oof"
SPAN_CATEGORIES = (ISIF, IFOOS, OOF)


class SpanCounts(NamedTuple):
    right: int
    wrong: int  # pairs with a label of the task, but a wrong span or a wrong label
    out_of_space: int  # pairs with a label that is not the task's
    gold: int
    out_of_format: int  # 1 if nothing could be read

    @property
    def category(self) -> Category:
        return OOF if self.out_of_format else IFOOS if self.out_of_space else ISIF


def count_pairs(task: TaskLike, example: ExampleLike, response: str) -> SpanCounts:
    gold = {(span_key(span), label) for span, label in example.pairs}
    pairs = read_pairs(response, example.text, task.label_named)
    if pairs is None:
        return SpanCounts(0, 0, 0, len(gold), 1)
    right = sum(pair in gold for pair in pairs)
    out_of_space = sum(label is None for _, label in pairs)
    return SpanCounts(right, len(pairs) - right - out_of_space, out_of_space, len(gold), 0)


def f1(counts: Sequence[float] | np.ndarray) -> float:
    """F1 from `SpanCounts`, or from their sum or mean over a corpus."""
    right, wrong, out_of_space, gold, out_of_format = counts
    pairs = right + wrong + out_of_space + gold
    return float(2 * right / pairs if pairs else out_of_format == 0)  # with nothing to find, "none" is right


def span_changes(before: np.ndarray, after: np.ndarray) -> dict[str, np.ndarray]:
    """Each sentence's part in each factor, from `SpanCounts` as [sentences, 5]."""
    right, wrong, out_of_space, _, out_of_format = (after - before).T
    return {
        "label_space": -out_of_space,
        "format": -out_of_format,
        "discrimination": -wrong,
        "indistinguishable": right,
    }
