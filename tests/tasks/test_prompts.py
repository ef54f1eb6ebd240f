from dataclasses import replace

import pytest

from icl_engine import Error, Example
from icl_engine.tasks.prompts import PLACEMENTS, build_prompt, cut_continuation
from icl_engine.tasks.task import Task

TASK = Task("t", "labels", ("up", "down"), (), (), "Sort it.", input_names=("Sentence",))
QUERY, SHOWN = Example("q", ("up",)), [Example("a", ("down", "low")), Example("b", ("up",))]
SOLVED = "Sentence: a\nLabel: down\n\nSentence: b\nLabel: up"


def turns(*arguments, **options):
    return [(message["role"], message["content"]) for message in build_prompt(*arguments, **options)]


def test_turns_and_zero_shot_differ_by_the_demonstrations_alone():
    shown = [("user", "a"), ("assistant", "down"), ("user", "b"), ("assistant", "up")]
    assert turns(TASK, QUERY, SHOWN) == [("system", "Sort it."), *shown, ("user", "q")]
    assert turns(TASK, QUERY) == [("system", "Sort it."), ("user", "q")]


def test_the_other_placements():
    whole = f"Sort it.\n\n{SOLVED}\n\nSentence: q\nLabel:"
    assert build_prompt(TASK, QUERY, SHOWN, "plain") == whole
    assert turns(TASK, QUERY, SHOWN, "user") == [("user", whole)]
    assert turns(TASK, QUERY, SHOWN, "system") == [
        ("system", f"Sort it.\n\n{SOLVED}"),
        ("user", "Sentence: q\nLabel:"),
    ]


def test_cues_stand_around_demonstrations_only():
    before, after = turns(TASK, QUERY, SHOWN, "system-cues")[0][1].removeprefix("Sort it.").split(SOLVED)
    assert before.strip() and after.strip()
    assert turns(TASK, QUERY, (), "system-cues") == turns(TASK, QUERY, (), "system")


def test_several_inputs_bring_their_own_names():
    task, query = replace(TASK, input_names=("P", "H"), instruction=""), Example("P: x\nH: y", ("up",))
    assert build_prompt(task, query, placement="plain") == "P: x\nH: y\nLabel:"


def test_a_detailed_instruction_lists_the_labels():
    assert turns(TASK, QUERY, detailed=True)[0][1].endswith(": up, down.")
    with pytest.raises(Error, match="has none"):
        build_prompt(replace(TASK, kind="open", labels=()), QUERY, detailed=True)


@pytest.mark.parametrize("placement", PLACEMENTS)
def test_braces_fill_no_template(placement):
    text = "{0} {labels} {{ 7 * 7 }} %s"
    example = Example(text, (text,))
    assert (
        str(build_prompt(replace(TASK, instruction=text), example, [example], placement, True)).count(text)
        == 4
    )


def test_an_unknown_placement_is_refused():
    with pytest.raises(Error, match="system-cues"):
        build_prompt(TASK, QUERY, placement="assistant")


def test_invented_examples_are_cut_from_a_completion():
    assert cut_continuation(TASK, " unsure\n\nSentence: c\nLabel: up") == " unsure"
