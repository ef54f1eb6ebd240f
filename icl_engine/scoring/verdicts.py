"""One response's verdict, and the metric over many, for every kind of task."""

from collections.abc import Callable
from typing import NamedTuple, cast

import numpy as np

from icl_engine.scoring.generation import bleu_2, bleu_counts, rouge_l
from icl_engine.scoring.parsing.labels import ISIF, Category
from icl_engine.scoring.parsing.matching import exact_match
from icl_engine.scoring.parsing.thinking import without_thinking
from icl_engine.scoring.protocols import ExampleLike, TaskLike
from icl_engine.scoring.spans import count_pairs, f1


class Verdict(NamedTuple):
    counts: tuple[float, ...]  # what the metric needs: F1 and BLEU are no means of examples' scores
    category: Category | None = None
    label: str | None = None


def verdict(task: TaskLike, example: ExampleLike, response: str, strict: bool) -> Verdict:
    response = without_thinking(response)
    if task.kind == "labels":
        category, label = task.read(response, strict)
        return Verdict((category == ISIF and label in example.answers,), cast(Category, category), label)
    if task.kind == "spans":
        counts = count_pairs(task, example, response)
        return Verdict(counts, counts.category)
    if task.kind == "open":
        return Verdict((exact_match(response, example.answers),))
    if task.metric == "bleu-2":
        return Verdict(bleu_counts(response, example.answers))
    return Verdict((rouge_l(response, example.answers),))


def _mean_score(counts: np.ndarray) -> float:
    return float(counts[0])


# Each takes the mean of the verdicts' counts.
METRICS: dict[str, Callable[[np.ndarray], float]] = {
    "accuracy": _mean_score,
    "rouge-l": _mean_score,
    "f1": f1,
    "bleu-2": bleu_2,
}
