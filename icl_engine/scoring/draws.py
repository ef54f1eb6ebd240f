"""A condition's judgements over all its draws, and how much those draws add to an interval."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from icl_engine.scoring.intervals import draw_margin
from icl_engine.scoring.scorers.base import Judgement, Judgements

CONTROL_DRAWS = 5  # random masks differ widely, so a control is several


@dataclass(frozen=True)
class Draws:
    """The judgements of one condition in one reading, for each pass over the test examples.

    Each seed has `repeats` passes in a row: orders of its demonstrations, or random masks. `repeats_are_sampled` is
    false where they are all that there are. None stands for a response that never came.
    """

    passes: Sequence[Sequence[Judgement | None]]
    repeats: int = 1
    repeats_are_sampled: bool = True

    @property
    def seeds(self) -> int:
        return len(self.passes) // self.repeats

    @property
    def varies_by_repeat(self) -> bool:
        """Whether the repeats are the independent draws. Where there are several seeds, those are."""
        return self.seeds == 1 and self.repeats > 1 and self.repeats_are_sampled

    @cached_property
    def complete(self) -> list[int]:
        """The indices of the examples that have a response in every pass."""
        return [index for index, each in enumerate(zip(*self.passes, strict=True)) if all(each)]

    @cached_property
    def _of_complete(self) -> Judgements:
        judged = [each for index in self.complete for one in self.passes if (each := one[index])]
        shape = len(self.complete), self.seeds, self.repeats
        return Judgements(
            np.array([each.counts for each in judged], float).reshape(*shape, -1),
            np.array([each.category for each in judged], object).reshape(shape),
        )

    def arrays(self, indices: Sequence[int], seeds: int = 0, repeats: int = 0) -> Judgements:
        """Return the judgements of some complete examples, with the passes repeated up to `seeds` and `repeats`."""
        cycled = (
            np.arange(seeds or self.seeds) % self.seeds,
            np.arange(repeats or self.repeats) % self.repeats,
        )
        places = np.ix_(np.searchsorted(self.complete, indices), *cycled)
        return Judgements(*(array[places] for array in self._of_complete))

    def independent(self, figures: np.ndarray) -> np.ndarray:
        """Return a figure for each independent draw, given one for each pass as [seeds, repeats]."""
        return figures[0] if self.varies_by_repeat else figures.mean(axis=1)


def by_pass(counts: np.ndarray, metric: Callable[[np.ndarray], float]) -> np.ndarray:
    """Return the metric of each pass as [seeds, repeats], given counts as [examples, seeds, repeats, counts]."""
    return np.array([[metric(each) for each in seed] for seed in counts.mean(axis=0)])


def difference_margin(after: np.ndarray, before: np.ndarray, examples: int, comparisons: int = 1) -> float:
    """Return what the draws add to the interval of a difference, given each side's figure in each draw.

    Sides with equally many draws are paired, since a seed gives both the same demonstrations.
    """
    sides = [after - before] if len(after) == len(before) else [after, before]
    return math.hypot(*(draw_margin(side, examples, comparisons) for side in sides))
