import pytest

from icl_engine.report.findings.run import finding
from icl_engine.results.folder import read_results

ICL, RETRIEVAL, HOMO = ("icl", "random", 5), ("icl", "retrieval", 5), ("icl", "homo-random", 5)


def right(count):
    return "r" * count + "o" * (100 - count)


def test_a_clear_win_has_no_doubts(clear_win):
    headline, *rest = finding(read_results(clear_win))
    assert (
        headline
        == "On reviews, the attribution mask raised accuracy from 20.0% to 80.0%, for this one draw of training rows."
    )
    assert "+50.0 points, is label space" in " ".join(rest)


@pytest.mark.parametrize(
    ("zero", "amplified", "random", "said", "not_said"),
    [
        (10, 80, 78, ["raised", "no better than random"], ["commonest"]),
        (10, 80, 95, ["raised", "no better than random"], ["commonest"]),
        (78, 80, 10, ["made no clear difference"], ["raised", "random"]),
        (95, 70, 10, ["lowered accuracy from 95.0% to 70.0%"], ["raised", "random"]),
        (10, 50, 10, ["raised", "no better than always giving the commonest answer (50.0%)"], ["random"]),
        (10, 55, 10, ["not clearly better than always giving the commonest answer"], ["random"]),
    ],
)
def test_the_headline_follows_the_intervals(script, zero, amplified, random, said, not_said):
    headline = finding(read_results(script.amplify(*map(right, (zero, 60, amplified, random)))))[0]
    assert [words for words in said + not_said if words in headline] == said


def test_a_search_with_no_winner_says_so(script):
    data = read_results(script.amplify(*map(right, (0, 60, 0, 0))))
    data.masks[0] = data.masks[0].model_copy(update={"p": None, "alpha": None})
    assert "found no mask" in finding(data)[0] and "no better than random" in finding(data)[0]


def test_a_probe_of_the_gold_label_never_leads_a_method(script):
    runs = {ICL: [right(40)], RETRIEVAL: [right(70)], HOMO: [right(100)]}
    headline, *rest = finding(read_results(script.decompose(right(10), runs)))
    assert headline == "On reviews, icl retrieval 5-shot raised accuracy from 10.0% to 70.0%."
    assert "highest of 2 conditions" in rest[-1]
    alone = script.decompose(right(10), {HOMO: [right(100)]}, name="alone")
    assert "gold label" in finding(read_results(alone))[-1]


def test_with_missing_responses_only_the_paired_gain_is_quoted(script):
    # Zero-shot is higher over all its examples, and lower on those that both answered.
    folder = script.decompose("r" * 60 + "o" * 40, {ICL: ["-" * 60 + "rw" * 20]})
    headline, detail, *_ = finding(read_results(folder))
    assert (
        headline
        == "On reviews, icl random 5-shot raised accuracy by 50.0 points, for this one draw of demonstrations."
    )
    assert "on 40 test examples" in detail


def test_with_nothing_to_compare_no_gain_is_claimed(script):
    assert finding(read_results(script.decompose("rw", {})))[0] == "On reviews, zero-shot accuracy is 50.0%."
    assert "missing" in finding(read_results(script.decompose("rw", {ICL: ["--"]}, name="lost")))[0]
