"""`selected` demonstrations: the best of many random sets, found by a race on training rows."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from icl_engine.errors import TaskError
from icl_engine.evaluation.condition import Condition
from icl_engine.evaluation.evaluate import evaluate
from icl_engine.execution.session import Ask, Session, fits
from icl_engine.methods.search.searches import race, race_rounds
from icl_engine.methods.search.trials import UNTRIED, Contest
from icl_engine.tasks.demonstrations.selector import Selector
from icl_engine.tasks.sampling import take
from icl_engine.tasks.task import Example, Task, by_category, category_of, unseen_in_test

CANDIDATES, RACE_ROWS = 32, 96


def race_rows(task: Task, test: Sequence[Example], shots: int, seed: int) -> tuple[Example, ...]:
    """Draw the training rows on which sets of up to `shots` are raced. None repeats a test text."""
    tested = by_category(task, test)
    rows = take([x for x in unseen_in_test(task) if category_of(task, x) in tested], RACE_ROWS, seed)
    if not rows:
        raise TaskError(
            f"selected demonstrations are chosen on training rows, and {task.name} has none to spare"
        )
    try:
        Selector(task, shots).plan(rows)
    except TaskError as error:
        raise TaskError(
            f"selected demonstrations are chosen with training rows as queries: {error}"
        ) from error
    return rows


class SetRace(Contest):
    """A race between the candidates of one condition. A set that is too long for the model does not start."""

    def __init__(self, session: Session, condition: Condition, rows: Sequence[Example]) -> None:
        self.session, self.rows, shortest = session, rows, min(rows, key=lambda row: len(row.text))
        every = [
            replace(condition, selector=replace(condition.selector, candidate=x)) for x in range(CANDIDATES)
        ]
        self.candidates = [x for x in every if self._fit([x], shortest)] or every[:1]
        self.outcomes = np.full((len(self.candidates), len(rows)), UNTRIED, float)

    def _fit(self, candidates: Sequence[Condition], row: Example) -> bool:
        return all(fits(self.session, next(each.asks([row], "training"))) for each in candidates)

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
