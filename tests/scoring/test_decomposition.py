import random
from dataclasses import astuple, replace

import pytest
from judging import summarise

import icl_engine as icl
from icl_engine.scoring.parsing.matching import exact_match

RESPONSES = ["good", "Bad.", "it is good", "bad, I fear", "fine", "poor", "not good", "hm", ""]


def test_each_move_is_credited_to_its_factor(moods):
    moves = [("hm", "good")] * 4 + [("good", "hm")] + [("fine", "good"), ("poor", "good")]
    moves += [("good", "bad")] * 2 + [("bad", "good"), ("hm", "fine"), ("hm", "bad"), ("good", "good")]
    before, after = zip(*moves, strict=True)
    result = icl.decompose(moods, ["good"] * 13, before, after)
    assert astuple(result) == pytest.approx((3 / 13, 2 / 13, -1 / 13, 4 / 13))


@pytest.mark.parametrize("strict", [False, True])
def test_the_factors_always_add_up_to_the_gain(moods, strict):
    def accuracy(gold, responses):
        pairs = zip(gold, responses, strict=True)
        right = [exact_match(r, [g]) if strict else moods.read(r) == ("isif", g) for g, r in pairs]
        return sum(right) / len(gold)

    draw = random.Random(0)
    for _ in range(150):
        size = draw.randint(1, 30)
        gold = draw.choices(moods.labels, k=size)
        before, *runs = (draw.choices(RESPONSES, k=size) for _ in range(draw.randint(2, 4)))
        gains = [accuracy(gold, run) - accuracy(gold, before) for run in runs]
        results = [icl.decompose(moods, gold, before, run, strict) for run in runs]
        for result, gain in zip(results, gains, strict=True):
            assert result.label_space + result.format + result.discrimination == pytest.approx(gain)
            assert result.gain == pytest.approx(gain)
        summary = summarise(moods, [icl.Example("", (label,)) for label in gold], runs, [before], strict)
        for name in ("label_space", "format", "discrimination", "gain"):
            assert getattr(summary, name) == pytest.approx(sum(getattr(x, name) for x in results) / len(runs))


@pytest.mark.parametrize(
    ("gold", "before", "after", "cause"),
    [
        (["good"], ["good", "bad"], ["good"], "1, 2 and 1"),
        ([], [], [], "at least one"),
        (["great"], ["good"], ["good"], "'great' is none of the labels"),
        (["good"], [None], ["good"], r"before\[0\]"),
        ("good", "good", "good", "not one string"),
    ],
)
def test_lists_that_do_not_fit_are_refused(moods, gold, before, after, cause):
    with pytest.raises(icl.Error, match=cause):
        icl.decompose(moods, gold, before, after)


def test_open_answers_have_no_factors(moods):
    with pytest.raises(icl.Error, match="kind open"):
        icl.decompose(replace(moods, kind="open", labels=()), ["a"], ["a"], ["a"])
