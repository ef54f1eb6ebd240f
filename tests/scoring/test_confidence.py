import numpy as np
import pytest
from sklearn.metrics import confusion_matrix, f1_score, recall_score

from icl_engine.scoring.confidence import Calibration, Lead, calibration_error
from icl_engine.scoring.label_errors import NO_LABEL, Outcome, macro_f1
from icl_engine.scoring.parsing.labels import Reader
from icl_engine.scoring.scorers import LabelScorer


def test_the_lead_is_of_the_two_best():
    assert Lead.of([-3, -0.5, -9, -2]) == (1, 3, 1.5) and Lead.of([-1, -1]) == (0, 1, 0)


def test_the_calibration_error_by_hand():
    assert calibration_error([0.95, 1, 0.55, 0.55], [1, 0, 1, 1]) == pytest.approx((0.95 + 0.9) / 4)


def test_an_overconfident_model_is_calibrated():
    generator = np.random.default_rng(0)
    margins = generator.exponential(8, 5200)
    right = generator.random(5200) < 1 / (1 + np.exp(0.3 - margins / 6))
    fitted = Calibration.fit(margins[:200].tolist(), right[:200].tolist())
    assert calibration_error(1 / (1 + np.exp(-margins[200:])), right[200:]) > 0.2
    assert calibration_error([fitted.confidence(x) for x in margins[200:]], right[200:]) < 0.05


def test_a_margin_that_says_nothing_gives_the_accuracy():
    for margins in ([0.0] * 8, [1, 2, 3, 4, 5, 6, 70, 80]):
        fitted = Calibration.fit(margins, [True] * 6 + [False] * 2)
        assert fitted.confidence(0) == fitted.confidence(50) == pytest.approx(0.7)
    assert 0.8 < Calibration.fit([1, 2, 3] * 10, [True] * 30).confidence(2) < 1


@pytest.mark.parametrize("seed", range(3))
def test_label_scores_are_scikit_learns(seed):
    generator, labels = np.random.default_rng(seed), list("abcd")
    answers, given = generator.choice(labels, 40).tolist(), generator.choice([*"abc", NO_LABEL], 40).tolist()
    outcomes = list(map(Outcome, answers, given))
    scores = LabelScorer(Reader([*labels, "absent"])).label_scores(outcomes)
    assert macro_f1(scores) == pytest.approx(f1_score(answers, given, labels=labels, average="macro"))
    assert [x.recall for x in scores] == [*recall_score(answers, given, labels=labels, average=None), None]
    matrix = confusion_matrix(answers, given, labels=[*labels, NO_LABEL])[:4].tolist()
    assert [[x.taken_for.get(name, 0) for name in [*labels, NO_LABEL]] for x in scores[:4]] == matrix
