import numpy as np
import pytest
from judging import gain_over_control, summarise
from scipy.stats import t

from icl_engine import Example
from icl_engine.scoring.draws import CONTROL_DRAWS as DRAWS
from icl_engine.scoring.intervals import draw_margin

EXAMPLES = [Example(f"text {index}", "good") for index in range(100)]


def scoring(right):
    return ["good"] * right + ["bad"] * (100 - right)


def test_the_margin_is_students():
    figures = np.linspace(0.1, 0.5, DRAWS)
    expected = t.ppf(0.975, DRAWS - 1) * figures.std(ddof=1)
    assert draw_margin(figures, 100) == pytest.approx(expected / DRAWS**0.5, rel=1e-3)
    assert draw_margin(figures, 100, rivals=1) == pytest.approx(expected * (1 + 1 / DRAWS) ** 0.5, rel=1e-3)


def test_a_lucky_random_mask_is_not_called_a_gain(moods):
    assert summarise(moods, EXAMPLES, [scoring(45)], [scoring(6)]).as_gain().is_clear
    draws = [scoring(right) for right in (6, 30, 12, 41, 20)]
    lucky, real = (gain_over_control(moods, EXAMPLES, [scoring(right)], draws) for right in (45, 90))
    assert lucky.gain == pytest.approx(0.45 - 0.218) and not lucky.is_clear and real.is_clear


def test_one_random_mask_seldom_stands_out_from_others(moods):
    scores = np.random.default_rng(0).normal(30, 12, (100, 1 + DRAWS)).clip(0).astype(int)
    gains = [
        gain_over_control(moods, EXAMPLES, [scoring(x)], list(map(scoring, rest))) for x, *rest in scores
    ]
    assert sum(gain.is_clear for gain in gains) <= 5


def test_the_controls_row_is_the_mean_with_the_spread_in_every_interval(moods):
    alike, unlike = (
        summarise(moods, EXAMPLES, list(map(scoring, draws)), [scoring(10)], repeats=5)
        for draws in ([30] * 5, [10, 20, 30, 40, 50])
    )
    assert alike.interval == summarise(moods, EXAMPLES, [scoring(30)]).interval
    assert (unlike.accuracy, unlike.gain) == pytest.approx((0.3, 0.2))
    assert alike.gain_interval[0] > 0 > unlike.gain_interval[0] and unlike.interval[1] > 0.5
    assert unlike.factor_intervals["discrimination"] == pytest.approx(unlike.gain_interval)
