"""A gain in accuracy, split into label space, format and discrimination."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from icl_engine.errors import ArgumentError
from icl_engine.scoring.parsing.labels import ISIF, ISOOF, OOS
from icl_engine.scoring.parsing.matching import normalise
from icl_engine.scoring.protocols import TaskLike

FACTORS = ("label_space", "format", "discrimination")


@dataclass(frozen=True)
class Decomposition:
    """Fractions of the examples. The three factors add up to the gain."""

    label_space: float
    format: float
    discrimination: float
    gain: float


def factor_of(before: str | None, after: str | None) -> str:
    """The factor credited when an answer turns right or wrong between these two categories."""
    if OOS in (before, after):
        return "label_space"
    return "format" if ISOOF in (before, after) else "discrimination"


def decompose(
    task: TaskLike, gold: Iterable[str], before: Iterable[str], after: Iterable[str], strict: bool = False
) -> Decomposition:
    """Compare two lists of responses to the same examples, whose label words are `gold`."""
    if task.kind != "labels":
        raise ArgumentError(f"only a task with labels has these factors, and this one is of kind {task.kind}")
    gold, before, after = _texts("gold", gold), _texts("before", before), _texts("after", after)
    if not len(gold) == len(before) == len(after) > 0:
        raise ArgumentError(
            "gold, before and after need one entry for each example, and at least one: "
            f"they have {len(gold)}, {len(before)} and {len(after)}"
        )
    labels = {normalise(label): label for label in task.labels}
    net: Counter[str] = Counter()
    for answer, old_response, new_response in zip(gold, before, after, strict=True):
        if normalise(answer) not in labels:
            raise ArgumentError(f"the gold answer {answer!r} is none of the labels: {', '.join(task.labels)}")
        right = (ISIF, labels[normalise(answer)])
        old, new = task.read(old_response, strict), task.read(new_response, strict)
        net[factor_of(old.category, new.category)] += (new == right) - (old == right)
    return Decomposition(**{name: net[name] / len(gold) for name in FACTORS}, gain=net.total() / len(gold))


def _texts(name: str, values: Iterable[str]) -> list[str]:
    if isinstance(values, str):
        raise ArgumentError(f"{name} must be a list of strings, not one string")
    texts = list(values)
    for index, text in enumerate(texts):
        if not isinstance(text, str):
            raise ArgumentError(f"{name}[{index}] is {text!r}, not a string")
    return texts
