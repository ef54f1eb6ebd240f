import numpy as np
import pytest

from icl_engine.scoring.classifier import classify
from icl_engine.scoring.ranking import mean_logprobs, probabilities, spellings


def test_spellings_belong_to_one_label():
    assert spellings(["yes", "Not_sure", "NO", "1"]) == [
        ["yes", "Yes"],
        ["Not_sure", "not_sure"],
        ["NO", "no", "No"],
        ["1"],
    ]
    assert spellings(["US", "us"]) == [["US"], ["us"]]


def test_very_unlikely_labels_still_have_probabilities():
    assert probabilities([[-2000, -2000 - np.log(3)]]) == pytest.approx(np.array([[0.75, 0.25]]))


def test_each_category_is_calibrated_by_its_own_inputs():
    assert mean_logprobs([[-1, -3], [-2, -2], [-1, -5]], ["a", "b", "a"]) == {"a": [-1, -4], "b": [-2, -2]}


def test_the_classifier_learns_from_one_row_a_label_and_from_one_label():
    known = np.eye(30)
    labels = [f"label {i}" for i in range(30)]
    assert classify(known, labels, known[::-1]) == labels[::-1]
    assert classify(known[:1], ["only"], known[:2]) == ["only", "only"]
