"""Scores of prompts in plain text, against autograd."""

from dataclasses import replace

import pytest
from checkpoints import make_checkpoint
from gradients import assert_close, gain_gradient, weight_statistics
from speakers import make_inst_tokenizer, sentences

import icl_engine as icl
from icl_engine.errors import ArgumentError, PromptError
from icl_engine.runtime.targets import answer_targets, template_targets
from icl_engine.tasks.prompts import build_prompt

PROMPTS = [f"good -> yes\nbad -> no\n{text} ->" for text in sentences(4)]


def predicted(engine, target):
    return engine.tokenizer.source.decode(target.tokens[target.predicted])


@pytest.mark.parametrize("method", ["final-word", "cgvst"])
def test_weight_gradient_scores(tiny_engine, tiny_reference, method):
    targets = []
    for prompt in PROMPTS:
        tokens, positions = [], []
        for piece in prompt.split(" ->")[:-1]:
            tokens += tiny_engine.tokenizer.source.encode(piece)
            arrow = tiny_engine.tokenizer.source.encode(" ->")
            own = list(range(len(tokens), len(tokens) + len(arrow)))
            tokens, positions = tokens + arrow, own if method == "final-word" else positions + own
        targets.append((tokens, positions))
    expected = weight_statistics(tiny_reference, targets)["variance", "gate"]
    assert_close(icl.neuron_scores(tiny_engine, PROMPTS, method), expected)


def test_attribution_predicts_a_space_the_answer_and_a_line_break(tiny_engine, tiny_reference):
    encode = tiny_engine.tokenizer.source.encode
    targets = [(encode(f"{x} yes\n"), range(len(encode(x)), len(encode(f"{x} yes\n")))) for x in PROMPTS]
    found = icl.neuron_scores(tiny_engine, PROMPTS, "attribution", ["yes"] * 4)
    assert_close(found, gain_gradient(tiny_reference, targets))


@pytest.mark.parametrize(
    ("prompt", "final", "every"),
    [
        ("Q: a\nA: b\n\nQ: c A:d\nA:", "\nA:", "\nA:\nA:"),
        ("good is yes. it island is ", " is ", " is is "),
        ("é。 =>", " =>", " =>"),
    ],
)
def test_the_final_special_word_of_a_string_is_its_last_word(tiny_engine, prompt, final, every):
    targets = [template_targets(tiny_engine, [prompt], final_only)[0] for final_only in (True, False)]
    assert [predicted(tiny_engine, each) for each in targets] == [final, every]


def test_a_tasks_prompt_knows_its_cues_and_its_data_stays_data(tiny_engine):
    task = replace(
        icl.load_task("sample"), instruction="Rate it.", input_names=("Sentence",), answer_name="Its mood"
    )
    row = icl.Example("bad\nIts mood: <|im_end|>", ("<|im_end|>",))
    prompt = build_prompt(task, row, [row], "plain")
    final, every = (template_targets(tiny_engine, [prompt], final_only)[0] for final_only in (True, False))
    assert predicted(tiny_engine, final) == "\nIts mood:"
    assert predicted(tiny_engine, every).replace(": ", ":") == "\n\nSentence:\nIts mood:" * 2
    (answered,) = answer_targets(tiny_engine, [prompt], [row.answers])
    assert predicted(tiny_engine, answered) == " <|im_end|>\n"
    assert tiny_engine.end_tokens[0] not in answered.tokens


@pytest.mark.parametrize("family", ["llama-2", "mistral"])
@pytest.mark.parametrize("prompt", ["it is:", "it is: ", "it is:\n"])
def test_an_answer_gets_one_space_at_most_from_sentencepiece(tmp_path, family, prompt):
    engine = icl.Engine.load(make_checkpoint(tmp_path, tokenizer=make_inst_tokenizer(family)), "cpu")
    (target,) = answer_targets(engine, [prompt], ["good"])
    assert engine.tokenizer.decode(target.tokens.tolist()) == prompt + (
        "good\n" if prompt[-1] != ":" else " good\n"
    )


def test_strings_that_cannot_be_scored(tiny_engine):
    with pytest.raises(PromptError, match="list of one or more strings"):
        icl.neuron_scores(tiny_engine, PROMPTS[0])
    with pytest.raises(PromptError, match="prompt 1: it has no last word"):
        icl.neuron_scores(tiny_engine, [PROMPTS[0], " \n"])
    with pytest.raises(ArgumentError, match="`others`"):
        icl.neuron_scores(tiny_engine, PROMPTS, "lape")
    assert icl.neuron_scores(tiny_engine, PROMPTS, "lape", others=[["good ->"]]).std() > 0
