import numpy as np
import pytest
from scipy.stats import binomtest

from icl_engine import Error
from icl_engine.scoring.intervals import interval, paired_interval


@pytest.mark.parametrize(("right", "size"), [(0, 1), (0, 20), (3, 20), (48, 96), (20, 20)])
def test_right_or_wrong_scores_get_wilsons_interval(right, size):
    expected = binomtest(right, size).proportion_ci(method="wilson")
    assert interval([1] * right + [0] * (size - right)) == pytest.approx(tuple(expected))


def test_no_discordant_pair_leaves_doubt_that_shrinks_with_more_examples():
    few, many = paired_interval([1] * 10, [1] * 10), paired_interval([1] * 1000, [1] * 1000)
    assert few[0] < many[0] < 0 < many[1] < few[1]


def test_one_lucky_example_is_no_evidence_and_ten_are():
    assert paired_interval([0] * 100, [1] + [0] * 99)[0] < 0
    assert paired_interval([0] * 100, [1] * 10 + [0] * 90)[0] > 0


@pytest.mark.parametrize(("gains", "losses"), [(0.02, 0.0), (0.2, 0.1), (0.7, 0.05)])
def test_paired_intervals_cover_the_true_difference(gains, losses):
    changes = np.random.default_rng(0).choice([1, -1, 0], (1000, 50), p=[gains, losses, 1 - gains - losses])
    bounds = np.array([paired_interval(row < 0, row > 0) for row in changes])
    assert ((bounds[:, 0] <= gains - losses) & (gains - losses <= bounds[:, 1])).mean() > 0.93


def test_intervals_of_seed_averages_cover_the_true_mean():
    generator = np.random.default_rng(0)
    scores = generator.binomial(5, generator.beta(4, 1, (1000, 50))) / 5
    assert np.mean([low <= 0.8 <= high for low, high in map(interval, scores)]) > 0.94


@pytest.mark.parametrize("scores", [[], [2], [float("nan")]])
def test_what_are_no_scores_is_refused(scores):
    with pytest.raises(Error, match="between 0 and 1"):
        interval(scores)
