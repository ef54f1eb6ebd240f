from dataclasses import replace

import pytest
from scripted import numbered_task

from icl_engine import Example
from icl_engine.errors import TaskError
from icl_engine.tasks.prompts import build_prompt, cut_continuation
from icl_engine.tasks.wording import Wording

TASK = replace(numbered_task(["yes", "no"], 2, 1), instruction="Do it.")
SHOWN, QUERY = [Example("a {answer} {{ b }}", "yes"), Example("{0} }{", "no")], Example("{input}", ())


def worded(template, task=TASK):
    return Wording(task, template).task


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("{input} -> {answer}\n", "a {answer} {{ b }} -> yes\n{0} }{ -> no\n{input} ->"),
        ("{{{text}}}={label}.", "{a {answer} {{ b }}}=yes.\n\n{{0} }{}=no.\n\n{{input}}="),
        ("{input}:\n{answer}\n##\n", "a {answer} {{ b }}:\nyes\n##\n{0} }{:\nno\n##\n{input}:\n"),
    ],
)
def test_braces_in_data_stay_text(template, expected):
    assert build_prompt(worded(template), QUERY, SHOWN, "plain") == f"Do it.\n\n{expected}"


@pytest.mark.parametrize("placement", ["system", "system-cues", "user", "plain"])
def test_the_tasks_own_wording_as_a_template_gives_its_own_prompt(placement):
    own = worded("Text: {input}\nLabel: {answer}")
    assert build_prompt(own, QUERY, SHOWN, placement) == build_prompt(TASK, QUERY, SHOWN, placement)


def test_turns():
    chat = build_prompt(worded("Is {input}? {answer}!"), QUERY, SHOWN[1:], "turns")
    assert [turn["content"] for turn in chat] == ["Do it.", "Is {0} }{?", "no!", "Is {input}?"]


def test_several_inputs_by_name():
    task = worded(
        "{hypothesis}? {Premise} {answer}",
        replace(TASK, input_names=("Premise", "Hypothesis"), instruction=""),
    )
    assert build_prompt(task, Example("Premise: a\nb\nHypothesis: c", ()), (), "plain") == "c? a\nb"
    with pytest.raises(TaskError, match="exactly one line"):
        build_prompt(task, Example("Premise: a\nHypothesis: b\nHypothesis: c", ()), (), "plain")


def test_a_response_is_read_up_to_the_templates_next_example():
    named, bare = worded("Review: {input}\nIt is {answer}"), worded("{input} -> {answer}")
    assert cut_continuation(named, " hard to\nsay\n\nReview: yes") == " hard to\nsay"
    assert cut_continuation(bare, "\nhard to say\nfine -> yes") == "\nhard to say"
    assert named.read("Review: yes, it was\nno").label == "no"
