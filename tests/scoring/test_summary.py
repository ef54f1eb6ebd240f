import json
from dataclasses import replace
from unittest.mock import ANY

import pytest
from judging import judge, summarise
from sacrebleu.metrics import BLEU

from icl_engine import Example
from icl_engine.scoring.intervals import interval
from icl_engine.scoring.summary import Summary

GOOD = [Example(f"text {index}", ("good",), "odd" if index % 2 else "even") for index in range(4)]


def test_a_run_against_its_baseline(moods):
    summary = summarise(moods, GOOD, [["good", "good", "good", "bad"]], [["hm", "fine", "bad", "bad"]])
    assert (summary.accuracy, summary.gain, summary.isif, summary.new_isif) == (
        0.75,
        0.75,
        1,
        0.5,
    )
    assert summary.label_space == summary.format == summary.discrimination == 0.25
    assert summary.transitions == {"r2r": 0, "w2w": 0.5, "w2r": 0.5, "r2w": 0}
    assert summary.flow["oos"] == {"isif": 0.25, "isoof": 0, "oos": 0}
    assert summary.as_json()["groups"] == {
        "even": {"n": 2, "accuracy": 1, "gain": 1},
        "odd": {"n": 2, "accuracy": 0.5, "gain": 0.5},
    }
    assert Summary(**json.loads(json.dumps(summary.as_json(), allow_nan=False))) == summary


def test_seeds_are_averaged_per_example_and_add_no_examples(moods):
    run = ["good", "good", "good", "bad"]
    assert summarise(moods, GOOD, [run] * 5).interval == interval([1, 1, 1, 0])
    summary = summarise(moods, GOOD, [run, ["good", "bad", "bad", "bad"]])
    assert (summary.n, summary.accuracy, summary.seed_accuracies) == (4, 0.5, [0.75, 0.25])
    assert summary.gain is summary.flow is summary.label_space is None


def test_a_baseline_equal_to_the_runs_gives_zeros(moods):
    runs = [["good", "hm", "fine", "bad"], ["hm", "good", "good", "poor"]]
    summary = summarise(moods, GOOD, runs, runs)
    assert [
        getattr(summary, key) for key in ("gain", "label_space", "format", "discrimination", "new_isif")
    ] == [0] * 5


def test_a_missing_response_is_left_out_and_never_wrong(moods):
    summary = summarise(moods, GOOD, [["good", None, "good", "good"]], [["bad", "good", None, "good"]])
    assert (summary.n, summary.missing, summary.accuracy) == (3, 1, 1)
    assert (summary.n_paired, summary.gain, summary.discrimination) == (2, 0.5, 0.5)


def test_with_no_response_at_all_every_key_is_still_there(moods):
    summary = summarise(moods, GOOD, [[None] * 4], [["good"] * 4])
    assert Summary.model_fields.keys() - summary.as_json().keys() == {"micro_f1", "macro_f1"}
    assert (summary.n, summary.missing, summary.accuracy, summary.gain) == (0, 4, None, None)


def test_strict_judging_is_exact_match(moods):
    assert judge(moods, GOOD[0], "It is good", False) == (1, ANY, "isif", "good")
    assert judge(moods, GOOD[0], "It is good", True) == (0, ANY, "isoof", "good")


def test_open_answers_report_containing_beside_equalling(moods):
    examples = [Example("", ("aspirin", "ASA"))] * 4
    responses = ["Aspirin.", "asa", "It is aspirin", "nasal spray"]
    summary = summarise(replace(moods, kind="open", labels=()), examples, [responses], [["?"] * 4])
    assert (summary.accuracy, summary.contains, summary.gain) == (0.5, 0.75, 0.5)
    assert summary.label_space is summary.isif is summary.groups is None


def test_rouge_l_is_the_mean_f_measure_against_the_closest_reference(moods):
    task = replace(moods, kind="generation", labels=(), metric="rouge-l")
    examples = [Example("", ("no such words", "the cat sat down")), Example("", ("a dog ran",))]
    summary = summarise(task, examples, [["The cat fell down hard.", ""]])
    assert summary.accuracy == pytest.approx(2 * 3 / (4 + 5) / 2)


def test_bleu_2_is_the_corpus_score_with_or_without_several_seeds(moods):
    task = replace(moods, kind="generation", labels=(), metric="bleu-2")
    references = ["She went home and slept for hours.", "The cake was gone by noon.", "He won."]
    responses = ["She went home early.", "The cake was eaten by noon.", ""]
    examples = [Example("", (reference,)) for reference in references]
    expected = BLEU(max_ngram_order=2).corpus_score(responses, [references]).score / 100
    summary = summarise(task, examples, [responses] * 3, [references])
    assert [summary.accuracy, *summary.seed_accuracies] == pytest.approx([expected] * 4)
    assert summary.gain == pytest.approx(expected - 1)
    assert summary.gain_interval[0] < summary.gain < summary.gain_interval[1]


def test_one_example_never_gives_a_certain_score(moods):
    task = replace(moods, kind="generation", labels=(), metric="bleu-2")
    summary = summarise(task, [Example("", ("a b c",))], [["a b d"]], [["a b c"]])
    assert summary.interval[1] - summary.interval[0] > 0.5
    assert summary.gain_interval[0] < 0 < summary.gain_interval[1]


@pytest.mark.parametrize("metric", ["rouge-l", "bleu-2"])
@pytest.mark.parametrize(
    "text", ["Кошка спит на окне", "猫在窗台上睡觉", "แมวนอนหลับ", "बिल्ली सो रही है", "القطة نائمة", "Да"]
)
def test_generation_in_any_script(moods, metric, text):
    task = replace(moods, kind="generation", labels=(), metric=metric)
    assert judge(task, Example("", text), text).score == pytest.approx(1)
    assert judge(task, Example("", text), "Пёс 狗").score == 0
    assert judge(task, Example("", text), f"<think>well</think>{text}").score == pytest.approx(1)


def test_unspaced_text_is_compared_by_characters(moods):
    task = replace(moods, kind="generation", labels=(), metric="rouge-l")
    assert judge(task, Example("", "猫在睡觉"), "狗在睡觉").score == 0.75


def test_no_kind_of_task_reads_an_answer_in_thinking(moods, entities):
    examples, said = [Example("Ada", "Ada", pairs=(("Ada", "person"),))], "<think>Ada\nPerson: Ada"
    summary = summarise(replace(moods, kind="open"), examples, [[said]])
    assert (summary.accuracy, summary.contains) == (0, 0)
    assert judge(replace(moods, kind="open"), examples[0], "<think>Bo?</think>\nAda").score == 1
    assert judge(entities, examples[0], said) == (0, ANY, "oof", None)


def test_copies_of_the_test_rows_narrow_no_interval(moods):
    examples = [Example(f"text {i}", moods.labels[i % 2]) for i in range(6)]
    before, after = ["?"] * 6, [moods.labels[0]] * 6
    once = summarise(moods, examples, [after], [before])
    copied = summarise(
        moods, examples * 7 + [replace(x, text=x.text.upper()) for x in examples], [after * 8], [before * 8]
    )
    assert copied.n == 48 and copied.interval == pytest.approx(once.interval)
    assert copied.gain_interval == pytest.approx(once.gain_interval)
    assert copied.factor_intervals["label_space"] == pytest.approx(once.factor_intervals["label_space"])
