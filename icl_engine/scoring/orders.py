"""The figures of a condition that was run in several orders of its demonstrations under each seed."""

from collections.abc import Sequence
from math import lcm
from statistics import fmean
from typing import NamedTuple

from icl_engine.scoring.protocols import ExampleLike, TaskLike
from icl_engine.scoring.summary import Runs, Summary, summarise


class Ordered(NamedTuple):
    runs: Runs  # one seed's orders after another's
    orders: int

    @property
    def seeds(self) -> int:
        return len(self.runs) // self.orders

    def repeated(self, seeds: int, orders: int) -> Runs:
        places = (
            (seed % self.seeds, order % self.orders) for seed in range(seeds) for order in range(orders)
        )
        return [self.runs[seed * self.orders + order] for seed, order in places]


def summarise_orders(
    task: TaskLike, examples: Sequence[ExampleLike], own: Ordered, baseline: Ordered
) -> tuple[Summary, list[list[float]] | None]:
    """With the score of each seed and order, where there are several orders. Every run counts alike."""
    seeds, orders = max(own.seeds, baseline.seeds), lcm(own.orders, baseline.orders)
    if orders == 1:
        return summarise(task, examples, own.runs, baseline.runs), None
    before = baseline.repeated(seeds, orders) if len(baseline.runs) > 1 else baseline.runs
    summary = summarise(task, examples, own.repeated(seeds, orders), before)
    if not (scores := summary.seed_accuracies):
        return summary, None
    by_seed = [scores[seed * orders :][: own.orders] for seed in range(own.seeds)]
    summary = summary.model_copy(update={"seed_accuracies": list(map(fmean, by_seed))})
    return summary, by_seed if own.orders > 1 else None
