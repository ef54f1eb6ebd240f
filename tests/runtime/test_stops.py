"""Responses that end at a text, against the unstopped ones cut by hand."""

import re

import pytest
from oracle import random_gains
from speakers import make_speaker, matches, sentences

import icl_engine as icl
from icl_engine.errors import ArgumentError

PROMPTS = [f"{text}:" for text in sentences(40)]
# Of one token, of several, with a character of several tokens, and two at once.
STOPS = [[" "], ["es"], ["O\nN", "éN"], ["。"], ["s.", " y"]]


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    return icl.Engine.load(make_speaker(tmp_path_factory.mktemp("speaker")), "cpu")


def cut(text, stop):
    return re.split("|".join(map(re.escape, stop)), text)[0]


@pytest.mark.parametrize("stop", STOPS, ids=str)
def test_generation_ends_before_the_first_stop_and_does_no_more_work(engine, stop):
    def with_rows(**options):
        before = engine.decoder.rows_computed
        return engine.generate(PROMPTS, temperature=2.0, **options), engine.decoder.rows_computed - before

    (whole, all_rows), (stopped, rows) = with_rows(), with_rows(stop=stop)
    assert [each.text for each in stopped] == [cut(each.text, stop) for each in whole]
    assert stopped != whole and rows < all_rows
    for each, uncut in zip(stopped, whole, strict=True):
        assert engine.tokenizer.decode(each.token_ids) == each.text
        assert each.finish_reason == ("stop" if each.text != uncut.text else uncut.finish_reason)


def test_a_stop_that_begins_within_a_token(smol_engine):
    (whole,) = smol_engine.generate(["The capital of France is"], 4)
    (stopped,) = smol_engine.generate(["The capital of France is"], 4, stop="ris")
    assert whole.text.startswith(" Paris") and stopped == icl.Completion(" Pa", [], "stop")


def test_a_control_token_can_be_a_stop(engine, monkeypatch):
    ended = engine.generate(PROMPTS)
    monkeypatch.setattr(engine, "end_tokens", [])
    assert engine.generate(PROMPTS, stop="<|im_end|>") == ended != engine.generate(PROMPTS)


@pytest.mark.parametrize("stop", [["\n"], ["O\nN", "éN", "m y"], ["。", "s."]], ids=str)
def test_the_grid_reads_what_generation_gives(engine, stop):
    scores, alphas = random_gains(engine.config), [1.0, 3.0]
    masks = [icl.Mask.top(scores, 0.5, alpha) for alpha in alphas]
    responses = [[each.text for each in engine.generate(PROMPTS, mask=mask, stop=stop)] for mask in masks]
    answers = [text.strip() or "never" for text in responses[1]]
    expected = [sum(matches(r, [a]) for r, a in zip(row, answers, strict=True)) / 40 for row in responses]

    def accuracies(**options):
        return [
            cell.accuracy
            for cell in icl.grid_search(
                engine, PROMPTS, answers, scores, [0.5], alphas, "full", **options
            ).cells
        ]

    assert accuracies(stop=stop) == expected != accuracies()


@pytest.mark.parametrize("stop", ["", ["\n", ""], [10], 10, {"\n"}], ids=repr)
def test_a_stop_is_text(engine, stop):
    with pytest.raises(ArgumentError, match="stop must be"):
        engine.generate(PROMPTS, stop=stop)
