"""The conditions that answer with no language model."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from icl_engine.errors import ArgumentError
from icl_engine.evaluation.condition import Condition
from icl_engine.execution.session import Answer, Ask
from icl_engine.scoring.classifier import Classifier, fit
from icl_engine.scoring.confidence import Familiarity
from icl_engine.scoring.parsing.matching import commonest_answer
from icl_engine.tasks.parts import Turn
from icl_engine.tasks.task import Example, by_category, category_of, text_key


@dataclass(frozen=True, eq=False)
class _WithoutModel(Condition):
    uses_model = False

    def turns(self, queries: Sequence[Example]) -> Iterator[list[Turn]]:
        raise ArgumentError(f"{self.name} uses no language model, so it has no prompt")

    def asks(self, queries: Sequence[Example], split: str | None, writes: bool = True) -> Iterator[Ask]:
        return iter(())


class Majority(_WithoutModel):
    """Always gives the commonest gold answer of the queries."""

    def read(self, queries: Sequence[Example], given: Iterator[Answer]) -> list[Answer]:
        return [Answer(commonest_answer([x.answers for x in queries]), "stop", 0, 0)] * len(queries)


class Embeddings(_WithoutModel):
    """Classifies sentence embeddings, with a logistic regression on the `fitted` rows of each category."""

    @cached_property
    def _vectors(self) -> np.ndarray:
        assert self.selector.retriever
        return self.selector.retriever.embed([x.text for x in self.fitted])

    def _cosines(self, queries: Sequence[Example]) -> np.ndarray:
        assert self.selector.retriever
        return self.selector.retriever.embed_queries([x.text for x in queries]) @ self._vectors.T

    def familiarities(self, queries: Sequence[Example]) -> list[float]:
        """Return the cosine of each new text to the nearest of the `fitted` rows."""
        return self._cosines(queries).max(axis=1).tolist()

    def held_out_familiarity(self, rows: Sequence[Example]) -> Familiarity:
        """Return the familiarity of training rows, none of which counts as near to itself."""
        texts, labels = (
            np.equal.outer(*(np.array(list(map(key, each)), object) for each in (rows, self.fitted)))
            for key in (text_key, lambda row: row.answers[0])
        )
        cosines = self._cosines(rows)
        return Familiarity(*(np.where(x, 0, cosines).max(axis=1).tolist() for x in (texts, texts | labels)))

    @cached_property
    def _classifiers(self) -> dict[str, Classifier]:
        vectors = dict(zip(self.fitted, self._vectors, strict=True))
        return {
            category: fit(np.stack([vectors[row] for row in rows]), [row.answers[0] for row in rows])
            for category, rows in by_category(self.task, self.fitted).items()
        }

    def read(self, queries: Sequence[Example], given: Iterator[Answer]) -> list[Answer]:
        assert self.selector.retriever
        vectors = self.selector.retriever.embed_queries([query.text for query in queries])
        categories = [category_of(self.task, query) for query in queries]
        answers = [Answer(None, "stop", 0, 0)] * len(queries)  # for a category with no training row
        for category, classifier in self._classifiers.items():
            if not (members := [index for index, each in enumerate(categories) if each == category]):
                continue
            classes = self.task.labels if self.task.scorer.ranks else classifier.classes
            for index, logprobs in zip(
                members, classifier.logprobs(vectors[members], classes).tolist(), strict=True
            ):
                top = max(logprobs)
                best = min(name for name, logprob in zip(classes, logprobs, strict=True) if logprob == top)
                answers[index] = Answer(best, "stop", 0, 0, label_logprobs=logprobs)
        return answers
