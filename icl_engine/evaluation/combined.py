"""The condition that answers with a mask and the classifier on embeddings together."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from icl_engine.evaluation.baselines import Embeddings
from icl_engine.evaluation.condition import Condition
from icl_engine.execution.session import Answer, Offsets
from icl_engine.scoring.combination import Combination
from icl_engine.tasks.task import Example


@dataclass(frozen=True, eq=False)
class Combined(Condition):
    """Asks as the mask's own condition does, so that the two share their requests. `fitted` is the classifier's."""

    combination: Combination | None = None  # None until it is fitted

    @property
    def asks_labels(self) -> bool:
        return True

    def rankings(self, category: str) -> tuple[Offsets, ...]:
        # The estimates of unlikely labels depend on the rankings, and must be the same in every reading.
        return ((0.0,) * len(self.task.labels),) if self.drops_labels else ()

    @cached_property
    def classifier(self) -> Embeddings:
        return Embeddings("embeddings", self.format, self.selector, fitted=self.fitted)

    def read(self, queries: Sequence[Example], given: Iterator[Answer]) -> list[Answer]:
        return self.joined(super().read(queries, given), self.classifier.read(queries, iter(())))

    def joined(self, of_mask: Sequence[Answer], of_embeddings: Sequence[Answer]) -> list[Answer]:
        """Combine the two sides' answers to the same queries. The text of an answer is its likeliest label."""
        assert self.combination
        if not of_mask:
            return []
        scores = self.combination.scores(
            *([x.label_logprobs for x in side] for side in (of_mask, of_embeddings))
        )
        return [
            Answer(
                self.task.labels[own.argmax()], "stop", answer.prompt_tokens, 0, label_logprobs=own.tolist()
            )
            for answer, own in zip(of_mask, scores, strict=True)
        ]
