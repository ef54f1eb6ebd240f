"""Which demonstrations each query gets. It is decided once, and prompts and label counts are read from it."""

import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

from icl_engine.tasks.demonstrations.choosing import (
    Choice,
    choose_demonstrations,
    nth_order,
    redrawn,
    with_wrong_labels,
)
from icl_engine.tasks.demonstrations.retrieval import Retriever
from icl_engine.tasks.prompts import Messages, build_prompt
from icl_engine.tasks.task import Example, Task
from icl_engine.tasks.wording import Wording


@dataclass(frozen=True)
class DemonstrationPlan:
    task: Task
    queries: Sequence[Example]
    shown: Sequence[tuple[Example, ...]]  # for each query

    @classmethod
    def choose(
        cls,
        task: Task,
        queries: Sequence[Example],
        shots: int = 0,
        seed: int = 0,
        choice: Choice = "random",
        retriever: Retriever | None = None,
    ) -> Self:
        return cls(task, queries, choose_demonstrations(task, queries, choice, shots, seed, retriever))

    @property
    def demonstrations(self) -> frozenset[Example]:
        return frozenset(example for each in self.shown for example in each)

    def redrawn(self, seed: int) -> Self:
        return replace(self, shown=redrawn(self.queries, self.shown, seed))

    def in_order(self, number: int, seed: int) -> Self:
        places = nth_order(len(self.shown[0]), seed, number) if self.shown else ()
        return replace(self, shown=[tuple(each[place] for place in places) for each in self.shown])

    def worded(self, wording: Wording) -> Self:
        return replace(self, task=wording.task, shown=list(map(wording.examples, self.shown)))

    def with_wrong_labels(self, seed: int) -> Self:
        return replace(self, shown=with_wrong_labels(self.task, self.shown, seed))

    def with_shuffled_answers(self, seed: int) -> Self:
        """Within each prompt."""
        generator, shown = random.Random(f"answers {seed}"), []
        for own in self.shown:
            lenders = generator.sample(own, len(own))
            shown.append(
                tuple(replace(x, answers=lender.answers) for x, lender in zip(own, lenders, strict=True))
            )
        return replace(self, shown=shown)

    def with_answers(self, rewrites: Mapping[str, str]) -> Self:
        rewritten = {
            x: replace(x, answers=(rewrites.get(x.answers[0], x.answers[0]),)) for x in self.demonstrations
        }
        return replace(self, shown=[tuple(rewritten[x] for x in each) for each in self.shown])

    def prompts(self, placement: str, detailed: bool = False) -> Iterator[Messages | str]:
        for query, shown in zip(self.queries, self.shown, strict=True):
            yield build_prompt(self.task, query, shown, placement, detailed)
