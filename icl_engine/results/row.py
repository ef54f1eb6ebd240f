"""A row of results: the figures of one condition in one reading."""

from collections.abc import Sequence
from math import factorial
from statistics import fmean
from typing import NamedTuple, Self

from pydantic import Field

from icl_engine.choices import ORIGINAL, ReadingName
from icl_engine.records import Record
from icl_engine.scoring.intervals import Interval
from icl_engine.scoring.summary import Gain, Summary

AMPLIFY_ROWS = ("zero-shot", "few-shot", "amplified", "random")
WITH_INTERVENTION = ("amplified", "random", "combined")
WITHOUT_A_MODEL = ("embeddings", "majority")


def row_name(condition: str, reading: str) -> str:
    return condition if reading == "free" else f"{condition}, {reading}"


class Named(Record):
    """The fields that name a row, or a study's mean of rows."""

    condition: str
    reading: ReadingName = "free"
    measured_from: str = "zero-shot"  # the condition that the gain is over, in the same reading
    # Whether gold labels choose the demonstrations, which makes the condition a probe and not a method.
    uses_gold_label: bool = False
    is_approximate: bool = False  # whether the demonstrations were encoded apart from the prompts

    @property
    def name(self) -> str:
        return row_name(self.condition, self.reading)

    @property
    def baseline_name(self) -> str:
        return row_name(self.measured_from, self.reading)

    @property
    def is_baseline(self) -> bool:
        return self.condition == self.measured_from

    @property
    def marked_name(self) -> str:
        mark = "*" if self.uses_gold_label else " (approximate)" if self.is_approximate else ""
        return row_name(self.condition + mark, self.reading)


class VersusBaseline(Gain):
    """A mask's gain, read freely, over the strongest baseline in that baseline's chosen reading."""

    condition: str
    reading: ReadingName
    accuracy: float  # of the baseline

    @property
    def name(self) -> str:
        return row_name(self.condition, self.reading)


class PassScore(NamedTuple):
    seed: int
    order: int
    accuracy: float


class Row(Summary, Named):
    cut: int | None = None  # responses that the token limit ended
    unfinished_thinking: int | None = None
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    draws: int = 0  # seeds that drew demonstrations, samples or training rows; 0 where nothing is drawn
    has_sampled_pool: bool = (
        False  # whether `--train` drew the rows that all its seeds choose demonstrations from
    )

    # The next fields are those of a row that retrieves: the accuracy of its demonstrations' commonest label.
    vote: float | None = None
    vote_interval: Interval | None = None
    versus_vote: Gain | None = None

    # The next fields describe a condition of `decompose`.
    setting: str | None = None
    demos: str | None = None
    shots: int = 0
    style: str = ORIGINAL
    seeds: list[int] = Field(default_factory=list)
    placement: str | None = None
    template: str = ORIGINAL  # by name, as are the next two
    label_words: str = ORIGINAL
    mask: str | None = None
    orders: int = 1
    order_accuracies: list[list[float]] | None = None  # by seed and order

    # The next fields are those of `amplify`. The last three are set for the mask in the free reading.
    labels_used: int | None = None
    training_accuracy: float | None = None  # of a baseline, whose reading is chosen by it
    versus_random: Gain | None = None
    versus_baseline: VersusBaseline | None = None
    gap_closed: float | None = None

    @property
    def passes(self) -> int:
        """The number of responses that each example has."""
        return len(self.pass_scores) or len(self.seeds) * self.orders or 1

    @property
    def pass_scores(self) -> list[PassScore]:
        """The score under each seed and order. In `amplify`, the seeds or a control's draws count from 0."""
        by_seed = self.order_accuracies or [[each] for each in self.seed_accuracies or ()]
        seeds = self.seeds if self.setting else range(len(by_seed))
        return [
            PassScore(seed, order, accuracy)
            for seed, own in zip(seeds, by_seed, strict=False)
            for order, accuracy in enumerate(own)
        ]

    @property
    def widest_orders(self) -> list[float]:
        """The score in each order of the demonstrations, under the seed where those scores differ most."""
        return max(self.order_accuracies or [[]], key=lambda x: max(x, default=0) - min(x, default=0))

    def by_order(self) -> Self:
        """Group `seed_accuracies`, which `summarise` gives for every pass, by seed and order."""
        if self.orders == 1 or not (scores := self.seed_accuracies):
            return self
        by_seed = [scores[start : start + self.orders] for start in range(0, len(scores), self.orders)]
        return self.model_copy(
            update={"seed_accuracies": list(map(fmean, by_seed)), "order_accuracies": by_seed}
        )

    @property
    def samples_orders(self) -> bool:
        """Whether the demonstrations have more orders than were run."""
        return has_more_orders(self.shots, self.orders)


def has_more_orders(shots: int, orders: int) -> bool:
    """Return whether `shots` demonstrations can be put in more than `orders` orders."""
    return orders < factorial(min(shots, 20))


def in_chosen_reading(readings: Sequence[Row]) -> Row:
    """Pick, of one condition's rows, the best on training rows. A tie goes to the later reading, which is kinder."""
    scored = (row for row in reversed(readings) if row.training_accuracy is not None)
    return max(scored, key=lambda row: row.training_accuracy or 0, default=readings[0])


def gap_closed(gain: float | None, few_shot: Gain) -> float | None:
    """Return a gain as a share of few-shot's. That is undefined unless few-shot's own gain is clear."""
    return gain / few_shot.gain if gain is not None and few_shot.is_clear else None
