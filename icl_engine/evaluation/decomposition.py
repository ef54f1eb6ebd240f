"""A gain in accuracy, split into label space, format and discrimination."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from icl_engine.errors import ArgumentError
from icl_engine.scoring.parsing.matching import normalise
from icl_engine.scoring.scorers.labels import FACTORS, factor_of
from icl_engine.tasks.task import Example, Task


@dataclass(frozen=True)
class Decomposition:
    """The three factors and the gain that they add up to, each as a fraction of the examples."""

    label_space: float
    format: float
    discrimination: float
    gain: float


def decompose(
    task: Task, gold: Iterable[str], before: Iterable[str], after: Iterable[str], strict: bool = False
) -> Decomposition:
    """Split the change in accuracy between two lists of responses to the same examples into the three factors.

    Args:
        task: A task with labels, whose reader judges the responses.
        gold: The right label of each example.
        before: The response to each example under the baseline, such as zero-shot.
        after: The response to each example under the condition that is measured.
        strict: Count a response as right only if the whole of it is the label.
    """
    scorer = task.scorer
    if not scorer.classifies:
        raise ArgumentError(f"only a task with labels has these factors, and this one is of kind {task.kind}")
    gold, before, after = _texts("gold", gold), _texts("before", before), _texts("after", after)
    if not len(gold) == len(before) == len(after) > 0:
        raise ArgumentError(
            "gold, before and after need one entry for each example, and at least one: "
            f"they have {len(gold)}, {len(before)} and {len(after)}"
        )
    labels = {normalise(label): label for label in task.labels}
    net: Counter[str] = Counter()
    for answer, *responses in zip(gold, before, after, strict=True):
        example = Example("", (labels.get(normalise(answer), answer),))
        if not scorer.judge(example, example.answers[0], strict=True).score:
            raise ArgumentError(f"the gold answer {answer!r} is none of the labels: {', '.join(task.labels)}")
        old, new = (scorer.judge(example, response, strict) for response in responses)
        net[factor_of(old.category, new.category)] += round(new.score - old.score)
    return Decomposition(**{name: net[name] / len(gold) for name in FACTORS}, gain=net.total() / len(gold))


def _texts(name: str, values: Iterable[str]) -> list[str]:
    if isinstance(values, str):
        raise ArgumentError(f"{name} must be a list of strings, not one string")
    texts = list(values)
    for index, text in enumerate(texts):
        if not isinstance(text, str):
            raise ArgumentError(f"{name}[{index}] is {text!r}, not a string")
    return texts
