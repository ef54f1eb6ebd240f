"""What every scorer does: it judges one response, and computes the task's metric and factors over many."""

from collections.abc import Iterable, Sequence
from typing import ClassVar, Literal, NamedTuple, Protocol

import numpy as np

from icl_engine.scoring.limits import USUAL_LIMIT
from icl_engine.scoring.parsing.labels import Category, Reader, Reading
from icl_engine.scoring.parsing.matching import exact_match
from icl_engine.scoring.parsing.thinking import without_thinking

Metric = Literal["accuracy", "f1", "rouge-l", "bleu-2"]


class Gold(Protocol):
    """The part of an `Example` that scoring reads."""

    @property
    def text(self) -> str: ...

    @property
    def answers(self) -> tuple[str, ...]: ...

    @property
    def group(self) -> str: ...

    @property
    def pairs(self) -> tuple[tuple[str, str], ...]: ...


class Judgement(NamedTuple):
    """How one response fared. F1 and BLEU are not means of scores, so a metric is computed from `counts`."""

    score: float  # from 0 to 1
    counts: tuple[float, ...]
    category: Category | None = None
    label: str | None = None


class Judgements(NamedTuple):
    """A condition's judgements, as arrays."""

    counts: np.ndarray  # [examples, seeds, repeats, counts]
    categories: np.ndarray  # [examples, seeds, repeats]


class Scorer:
    """Scores by exact match. Each kind of task has a subclass, whose attributes say what suits that kind."""

    metrics: ClassVar[tuple[str, ...]] = ("accuracy",)  # the first is the default
    token_limit: ClassVar[int] = USUAL_LIMIT  # the default length of a response
    # The categories that a response can fall into. A kind with none has no factors.
    categories: ClassVar[tuple[Category, ...]] = ()
    has_labels: ClassVar[bool] = False
    classifies: ClassVar[bool] = False  # an answer is made of labels alone, so a classifier could give it
    ranks: ClassVar[bool] = False  # an answer is exactly one label, so likelihoods can choose it
    answers_are_sets: ClassVar[bool] = False  # the items of a list all apply, and are not alternatives
    takes_styles: ClassVar[bool] = False  # an answer is free text, which can be rewritten in another style
    label_request: ClassVar[str] = "Answer with one of these labels only"  # in a detailed instruction
    answer_gap: ClassVar[str] = " "  # between "Label:" and a demonstration's answer

    def __init__(self, reader: Reader, metric: str = "accuracy") -> None:
        self.reader, self.labels, self.metric = reader, reader.labels, metric

    @staticmethod
    def default_instruction(labels: Sequence[str], answer_name: str) -> str:
        return f"Reply with the {answer_name.lower()} for the input, and nothing else."

    def gold_answers(self, given: Sequence[str]) -> tuple[str, ...]:
        """Return the answers that an example keeps, given those that its data lists."""
        return tuple(given)

    def exact_answers(self, example: Gold) -> tuple[str, ...]:
        """Return the texts that a search accepts by exact match. A mask is trained on the first."""
        return example.answers

    def read(self, response: str, strict: bool = False) -> Reading:
        return self.reader.read(response, strict)

    def prediction(self, response: str) -> str | None:
        """Return what `predict` makes of a written response."""
        return response.strip() or None

    def answers_to_fit(self, examples: Iterable[Gold]) -> Iterable[str]:
        """Return the texts that a response must have room for in order to be right."""
        return (answer for example in examples for answer in example.answers)

    def labels_of(self, example: Gold) -> Sequence[str]:
        """Return the labels that an example counts towards, in a task's overview and in a sample of rows."""
        return example.answers[:1]

    def judge(self, example: Gold, response: str, strict: bool = False) -> Judgement:
        """Judge a response, without its thinking. With `strict`, a right response holds the answer and no more."""
        return self._judge(example, without_thinking(response), strict)

    def _judge(self, example: Gold, response: str, strict: bool) -> Judgement:
        score = float(exact_match(response, example.answers))
        return Judgement(score, (score,))

    def value(self, counts: np.ndarray) -> float:
        """Return the metric, given the mean of some judgements' counts."""
        return float(counts[0])

    def further_figures(self, counts: np.ndarray) -> dict[str, float]:
        """Return the figures that stand beside the metric, by their names in `Summary`, given the same mean."""
        return {}

    def factors(self, before: Judgements, after: Judgements) -> dict[str, np.ndarray]:
        """Return each response's part in each factor of the change, as [examples, seeds, repeats]."""
        return {}
