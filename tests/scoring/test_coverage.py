"""Intervals cover the truth about 95 times in 100, where both the test rows and the demonstrations are drawn."""

import numpy as np
import pytest

from icl_engine import Example
from icl_engine.scoring.draws import Draws
from icl_engine.scoring.scorers.base import Judgement
from icl_engine.scoring.summary import summarise

ROWS, TRIALS = 40, 200
EXAMPLES = [Example(f"text {index}", "good") for index in range(ROWS)]
JUDGED = [Judgement(score, (score,), "isif") for score in (0.0, 1.0)]


def draws(right, repeats=1, sampled=True):
    return Draws([[JUDGED[int(x)] for x in each] for each in right], repeats, sampled)


def holds(interval, truth):
    return interval[0] <= truth <= interval[1]


@pytest.mark.parametrize(
    ("seeds", "orders", "spread"), [(2, 1, 0.5), (2, 1, 2), (5, 1, 0), (5, 1, 2), (1, 4, 1), (3, 2, 1)]
)
def test_the_score_the_gain_and_the_factors_are_covered(moods, seeds, orders, spread):
    """A row is right where its ease, the draw's luck and noise add up to more than 0: half of the time."""
    generator, covered = np.random.default_rng(seeds), []
    for _ in range(TRIALS):
        ease, luck = generator.normal(size=ROWS), generator.normal(0, spread, (seeds * orders, 1))
        luck += generator.normal(0, spread * (seeds > 1) * (orders > 1), seeds).repeat(orders)[:, None]
        right = ease + luck + generator.normal(size=(seeds * orders, ROWS)) > 0
        found = summarise(moods.scorer, EXAMPLES, draws(right, orders), draws([ease > 0]))
        gains = found.gain_interval, found.factor_intervals["discrimination"]
        covered.append([holds(found.interval, 0.5), *(holds(each, 0) for each in gains)])
    assert np.mean(covered, axis=0).min() >= 0.9  # 200 trials measure 95% to within 3 points


def scoring(*counts):
    return [np.arange(ROWS) < count for count in counts]


def test_seeds_that_differ_widely_leave_the_gain_unclear(moods):
    found = summarise(moods.scorer, EXAMPLES, draws(scoring(14, 39, 22, 38, 33)), draws(scoring(20)))
    assert found.interval[0] < 0.45 and found.interval[1] == 1 and not found.as_gain().is_clear
    assert (
        summarise(moods.scorer, EXAMPLES, draws(scoring(29, 30, 28, 30, 29)), draws(scoring(20)))
        .as_gain()
        .is_clear
    )


def test_conditions_that_share_their_seeds_are_compared_seed_by_seed(moods):
    found = summarise(moods.scorer, EXAMPLES, draws(scoring(15, 25, 35)), draws(scoring(5, 15, 25)))
    assert found.as_gain().is_clear and found.interval[0] < 0.1


def test_orders_add_nothing_where_all_of_them_were_run(moods):
    every, some = (
        summarise(moods.scorer, EXAMPLES, draws(scoring(10, 30), 2, x)).interval for x in (False, True)
    )
    assert every[0] > 0.35 and some == (0, 1)
