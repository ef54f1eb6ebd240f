"""`selected` demonstrations: the best of many random sets, found by a race on training rows."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from icl_engine.errors import TaskError
from icl_engine.evaluation.condition import Condition
from icl_engine.evaluation.evaluate import evaluate
from icl_engine.execution.session import Ask, Session, fits
from icl_engine.methods.search.searches import race, race_rounds
from icl_engine.methods.search.trials import UNTRIED, Contest
from icl_engine.tasks.demonstrations.plan import DemonstrationPlan
from icl_engine.tasks.demonstrations.selector import Selector
from icl_engine.tasks.sampling import take
from icl_engine.tasks.task import Example, Task, by_category, category_of, text_key, unseen_in_test

CANDIDATES, LEAST_STARTERS, RACE_ROWS = 32, 4, 96


def race_rows(task: Task, test: Sequence[Example], shots: int, seed: int) -> tuple[Example, ...]:
    """Draw the training rows on which sets of up to `shots` are raced. None repeats a test text."""
    tested = by_category(task, test)
    copies = {name: Counter(map(text_key, rows)) for name, rows in by_category(task, task.train).items()}
    totals = {name: counts.total() for name, counts in copies.items()}

    def can_be_asked(row: Example) -> bool:
        name = category_of(task, row)
        return name in tested and totals[name] - copies[name][text_key(row)] >= shots

    if not (rows := take(list(filter(can_be_asked, unseen_in_test(task))), RACE_ROWS, seed)):
        raise TaskError(
            f"selected demonstrations are chosen with training rows as queries, and {task.name} has none besides "
            f"its {shots} shots"
        )
    return rows


@dataclass(frozen=True, eq=False)
class _Planned(Selector):
    """A selector that has chosen for all its queries at once, since each choice reads the whole pool."""

    chosen: Mapping[Example, tuple[Example, ...]] = field(default_factory=dict)

    @classmethod
    def of(cls, selector: Selector, candidate: int, queries: Sequence[Example]) -> Self:
        shown = replace(selector, candidate=candidate).plan(queries).shown
        return cls(selector.task, candidate=candidate, chosen=dict(zip(queries, shown, strict=True)))

    def plan(self, queries: Sequence[Example]) -> DemonstrationPlan:
        return DemonstrationPlan(queries, [self.chosen[query] for query in queries])


class SetRace(Contest):
    """A race between the candidates of one condition."""

    def __init__(self, session: Session, condition: Condition, rows: Sequence[Example]) -> None:
        self.session, self.rows = session, rows
        every = [
            replace(condition, selector=_Planned.of(condition.selector, x, rows)) for x in range(CANDIDATES)
        ]
        self.candidates = self._short_enough(every)
        self.outcomes = np.full((len(self.candidates), len(rows)), UNTRIED, float)

    def _short_enough(self, every: list[Condition]) -> list[Condition]:
        """Return the sets that leave room for the longest row, or if few do, for the longest of the shorter rows."""
        by_length = sorted(self.rows, key=lambda row: len(row.text))
        fitting: list[Condition] = []
        while by_length and len(fitting) < LEAST_STARTERS:
            fitting = [each for each in every if self._fit([each], by_length[-1])]
            by_length = by_length[: len(by_length) * 3 // 4]
        return fitting or every[:1]

    def _fit(self, candidates: Sequence[Condition], row: Example) -> bool:
        return all(fits(self.session, ask) for each in candidates for ask in each.asks([row], "training"))

    def run(self, to_try: Mapping[int, Sequence[int] | np.ndarray], trials_left: int) -> None:
        """Try candidates, all on the same rows. A row that is too long with any of them counts for none."""
        candidates, asked = [self.candidates[number] for number in to_try], next(iter(to_try.values()))
        self.outcomes[np.array(list(to_try))[:, None], asked] = 0
        fitting = [index for index in asked if self._fit(candidates, self.rows[index])]
        rows = [self.rows[index] for index in fitting]
        passes = evaluate(self.session, candidates, rows, stage="Selecting demonstrations", split="training")
        for number, one in zip(to_try, passes, strict=True):
            (judgements,) = one.judgements.values()
            self.outcomes[number, fitting] = [each.score if each else 0 for each in judgements]

    def winner(self) -> int:
        """Run the race, and return the number of the best finalist. The earlier candidate wins a tie."""
        race(self)
        return self.candidates[int(np.where(self.untried, -1, self.right).argmax())].selector.candidate

    def most_asks(self) -> Iterator[Ask]:
        """Yield requests like those of a race in which no candidate is dropped early, so that they can be counted."""
        for kept, seen, before in race_rounds(*self.outcomes.shape):
            asks = (
                x for each in self.candidates[:kept] for x in each.asks(self.rows[before:seen], "training")
            )
            yield from (ask for ask in asks if fits(self.session, ask))
