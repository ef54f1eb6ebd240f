"""The baselines of a mask that have its training rows."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from icl_engine.methods.options import AmplifyOptions
from icl_engine.scoring.classifier import classify
from icl_engine.scoring.parsing.matching import commonest_answer
from icl_engine.tasks.demonstrations.plan import DemonstrationPlan
from icl_engine.tasks.demonstrations.retrieval import Retriever
from icl_engine.tasks.sampling import take_each_label
from icl_engine.tasks.task import Example, Task, category_of


class Baselines:
    """Of a task with labels. They have the rows that a tuned mask has, whatever the method."""

    def __init__(
        self, task: Task, test: Sequence[Example], options: AmplifyOptions, retriever: Retriever
    ) -> None:
        self.task, self.test, self.options, self.retriever = task, test, options, retriever
        self.categories = sorted({category_of(task, example) for example in test})
        count = options.training_rows(len(task.labels))
        self.rows = self._sample(count)
        self.pool = self._sample(count and max(count, options.shots + 1))  # to retrieve from

    def _sample(self, count: int | None) -> tuple[Example, ...]:
        pools = (
            [x for x in self.task.train if category_of(self.task, x) == name] for name in self.categories
        )
        return tuple(row for pool in pools for row in take_each_label(pool, count, self.options.seed))

    @cached_property
    def encoder_note(self) -> str | None:
        """A mask needs no encoder, so a run goes on without the default one."""
        cause = self.retriever.unavailable([row.text for row in self.rows])
        return cause and f"The baselines retrieval and embeddings are left out: {cause}"

    def retrieved(self, queries: Sequence[Example], retrieve: bool) -> DemonstrationPlan:
        """Without `retrieve`, random rows stand in, for counting."""
        task, choice = replace(self.task, train=self.pool), "retrieval" if retrieve else "random"
        return DemonstrationPlan.choose(task, queries, self.options.shots, 0, choice, self.retriever)

    def answers(self) -> dict[str, list[str]]:
        """Of the baselines with no language model."""
        majority = {"majority": [commonest_answer([x.answers for x in self.test])] * len(self.test)}
        return majority if self.encoder_note else {"embeddings": self._classified()} | majority

    def _classified(self) -> list[str]:
        known, queries = (self.retriever.embed([x.text for x in rows]) for rows in (self.rows, self.test))
        found: dict[int, str] = {}
        for name in self.categories:
            train, test = (
                [i for i, x in enumerate(rows) if category_of(self.task, x) == name]
                for rows in (self.rows, self.test)
            )
            found |= zip(
                test,
                classify(known[train], [self.rows[i].answers[0] for i in train], queries[test]),
                strict=True,
            )
        return [found[index] for index in range(len(self.test))]
