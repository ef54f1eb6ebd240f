"""Which demonstrations each query gets. It is decided once, and prompts and label counts are read from it."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Self

from icl_engine.tasks.demonstrations.choosing import redrawn
from icl_engine.tasks.task import Example

Shown = Sequence[tuple[Example, ...]]  # the demonstrations of each query
Contexts = Sequence[Shown]  # for each query, the rows after which each of its demonstrations is encoded


@dataclass(frozen=True)
class DemonstrationPlan:
    queries: Sequence[Example]
    shown: Shown
    contexts: Contexts | None = None  # where demonstrations are encoded apart from the prompt

    @property
    def examples(self) -> Iterator[Example]:
        """Each example whose answer the model is given, as often as it is given."""
        return chain.from_iterable(chain(self.shown, *self.contexts or ()))

    @property
    def demonstrations(self) -> frozenset[Example]:
        return frozenset(self.examples)

    def redrawn(self, seed: int) -> Self:
        return replace(self, shown=redrawn(self.queries, self.shown, seed))

    def with_shuffled_answers(self, seed: int) -> Self:
        """Shuffle the answers among the demonstrations of each prompt."""
        generator, shown = random.Random(f"answers {seed}"), []
        for examples in self.shown:
            answers = generator.sample([example.answers for example in examples], len(examples))
            shown.append(tuple(replace(x, answers=new) for x, new in zip(examples, answers, strict=True)))
        return replace(self, shown=shown)
