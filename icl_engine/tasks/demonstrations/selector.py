"""A rule that gives any query its demonstrations."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from icl_engine.choices import CLUSTERED, REUSED
from icl_engine.tasks.demonstrations.choosing import (
    Choice,
    choose_demonstrations,
    is_by_similarity,
    nth_order,
    relabelled,
)
from icl_engine.tasks.demonstrations.contexts import encoding_contexts
from icl_engine.tasks.demonstrations.plan import DemonstrationPlan, Shown
from icl_engine.tasks.demonstrations.retrieval import Retriever
from icl_engine.tasks.task import Example, Task, category_of


@dataclass(frozen=True, eq=False)
class Selector:
    """Chooses `shots` demonstrations from the training rows of `task`, or shows the `fixed` ones of each category."""

    task: Task
    shots: int = 0
    seed: int = 0
    choice: Choice = "random"
    retriever: Retriever | None = None
    fixed: Mapping[str, tuple[Example, ...]] | None = None
    relabelling: str | None = None  # the setting that changes the demonstrations' labels, if one does
    rewrites: Mapping[str, str] = field(default_factory=dict)  # the new text of each answer that is restyled
    order: int = 0  # 0 leaves the demonstrations as they were chosen
    candidate: int = 0  # which of the seed's sets `selected` shows
    # This lets the selectors of one task retrieve for a query only once.
    memo: dict[Hashable, DemonstrationPlan] | None = None

    def plan(self, queries: Sequence[Example]) -> DemonstrationPlan:
        if self.fixed is not None:
            return DemonstrationPlan(
                queries, [self.fixed.get(category_of(self.task, x), ()) for x in queries]
            )
        memo = {} if self.memo is None else self.memo
        if (key := (self.choice, self.shots, self.seed, self.candidate, tuple(queries))) not in memo:
            memo[key] = self._chosen(queries)
        chosen, places = memo[key], nth_order(self.shots, self.seed, self.order)
        shown = [tuple(own[at] for at in places) for own in self._reworded(chosen.shown)]
        contexts = chosen.contexts and [self._reworded([own[at] for at in places]) for own in chosen.contexts]
        return DemonstrationPlan(queries, shown, contexts)

    def nearest_first(self, queries: Sequence[Example]) -> Shown:
        """Return each query's retrieved demonstrations, from the most similar to the least."""
        shown = replace(self, order=0).plan(queries).shown
        if self.choice not in (CLUSTERED, "diverse"):  # every other choice puts the most similar last
            return [own[::-1] for own in shown]
        retriever, texts = self.retriever or Retriever(), [row.text for row in self.task.train]
        vectors = dict(zip(texts, retriever.embed(texts), strict=True))

        def by_cosine(own: Sequence[Example], query: np.ndarray) -> tuple[Example, ...]:
            return tuple(sorted(own, key=lambda example: -vectors[example.text] @ query))

        return list(map(by_cosine, shown, retriever.embed_queries([query.text for query in queries])))

    def _chosen(self, queries: Sequence[Example]) -> DemonstrationPlan:
        task, retriever = self.task, self.retriever or Retriever()
        shown = choose_demonstrations(
            task, queries, self.choice, self.shots, self.seed, retriever, self.candidate
        )
        is_reused = self.choice == REUSED and any(shown)
        return DemonstrationPlan(
            queries, shown, encoding_contexts(task, queries, shown, retriever) if is_reused else None
        )

    def _reworded(self, shown: Shown) -> Shown:
        return [tuple(map(self._restyled, own)) for own in self._relabelled(shown)]

    def _relabelled(self, shown: Shown) -> Shown:
        return relabelled(self.task, shown, self.relabelling, self.seed) if self.relabelling else shown

    def _restyled(self, example: Example) -> Example:
        new = self.rewrites.get(example.answers[0])
        return example if new is None else replace(example, answers=(new,))

    def for_new_texts(self, like: Iterable[Example]) -> Self:
        """Return a selector that needs no seed: one with fixed demonstrations, or with a pool to retrieve from.

        The fixed demonstrations are those of a text that no training row has, in each category of `like`.
        """
        task = self.task
        if is_by_similarity(self.choice):
            (pool,) = self._relabelled([task.train])
            return replace(self, task=replace(task, train=pool), relabelling=None, memo=None)
        unseen = {category_of(task, example): replace(example, text="\0") for example in like}
        return replace(self, fixed=dict(zip(unseen, self.plan(list(unseen.values())).shown, strict=True)))
