import numpy as np
import pytest
from sklearn.metrics import confusion_matrix, f1_score, recall_score, roc_auc_score

from icl_engine.scoring.combination import Combination
from icl_engine.scoring.confidence import Calibration, Familiarity, Lead, calibration_error, with_confidence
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


def test_familiarity_tells_unknown_texts_apart_and_leaves_the_known_calibrated():
    generator = np.random.default_rng(0)
    margins, near, far = generator.exponential(4, 3200), *generator.normal([[0.75], [0.45]], 0.1, (2, 3200))
    right = generator.random(3200) < 1 / (1 + np.exp(-margins / 2 - 8 * (near - 0.7)))
    fitted = Calibration.fit(margins[:200], right[:200].tolist(), True, Familiarity(near[:200], far[:200]))
    known, unknown = (list(map(fitted.confidence, margins[200:], x[200:])) for x in (near, far))
    assert calibration_error(known, right[200:]) < 0.05
    assert roc_auc_score([1] * 3000 + [0] * 3000, known + unknown) > 0.85
    alike = Familiarity(near[:200], near[:200] + 0.01)
    assert Calibration.fit(margins[:200], right[:200].tolist(), True, alike).familiarity_slope == 0


@pytest.mark.parametrize(("confidence", "highest"), [(0.9, 0.9), (0.3, 0.3), (1.0, 0.99999), (0.1, 0.25)])
def test_probabilities_keep_their_order_and_take_the_confidence(confidence, highest):
    found = with_confidence(np.array([-40, -0.1, -3, -9.0]), confidence)
    assert found.max() == pytest.approx(highest, abs=1e-3) and found.sum() == pytest.approx(1)
    assert found.argsort().tolist() == [0, 3, 2, 1]


def noisy_scores(generator, gold, signal):
    return signal * np.eye(3)[gold] + generator.normal(size=(len(gold), 3))


def test_a_combination_leans_on_the_side_that_knows_and_beats_two_that_know_alike():
    generator = np.random.default_rng(0)
    gold = generator.integers(3, size=2200)
    knows, knows_too, guesses = (noisy_scores(generator, gold, signal) for signal in (1.5, 1.5, 0))
    for mask, embeddings, leader in ((knows, guesses, "mask"), (guesses, knows, "embeddings")):
        fitted = Combination.fit(mask[:200], embeddings[:200], gold[:200], [1] * 3)
        assert getattr(fitted, leader) > 0.85 * (fitted.mask + fitted.embeddings) and fitted.favour == [0] * 3
    both = Combination.fit(knows[:200], knows_too[:200], gold[:200], [1] * 3).scores(knows, knows_too)
    assert (both.argmax(1) == gold)[200:].mean() > (knows.argmax(1) == gold)[200:].mean() + 0.07


@pytest.mark.parametrize(("signal", "is_favoured"), [(5, True), (1, False)])
def test_a_rare_label_is_favoured_only_as_far_as_the_others_can_afford(signal, is_favoured):
    generator = np.random.default_rng(0)
    gold = generator.choice(3, 200, p=[0.48, 0.48, 0.04])
    sides = [noisy_scores(generator, gold, signal) for _ in range(2)]
    fitted = Combination.fit(*sides, gold, [1, 1, 8])
    assert fitted.favour == [0, 0, pytest.approx(np.log(8) * is_favoured, abs=1e-3)]
