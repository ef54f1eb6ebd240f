"""The token limit, and responses that it ends."""

import re
from dataclasses import replace

import pytest
import torch
from checkpoints import CHATML, make_tokenizer
from scripted import Scripted, gold, numbered_task, script_engines
from speakers import chat, make_speaker

import icl_engine as icl
from icl_engine.execution.remote.model import WITNESSES
from icl_engine.execution.responses import response_text
from icl_engine.methods.search import grid
from icl_engine.scoring.parsing.matching import can_still_match

LONG = numbered_task(["x" * 24, "z" * 24], 8, 4)
SHORT = numbered_task(["yes", "no"], 8, 4)
EXPERIMENTS = [
    lambda engine, task, **options: icl.compare(engine, task, shots=1, seeds=0, **options),
    lambda engine, task, **options: icl.amplify(engine, task, shots=1, method="random-fixed", **options),
]
pytestmark = pytest.mark.usefixtures("no_charts")


@pytest.mark.parametrize("experiment", EXPERIMENTS)
def test_the_limit_fits_the_longest_label(engine, monkeypatch, experiment):
    assert engine.tokenizer.count(LONG.labels[0]) == 24
    script_engines(monkeypatch, lambda ask: gold(LONG, ask.prompt) + ".")
    run = experiment(engine, LONG)
    written = [row for row in run.results if row["condition"] != "combined"]
    assert {(row["accuracy"], row["cut"]) for row in written} == {(1, 0)} and "cut at" not in repr(run)
    assert (run.max_new_tokens, experiment(engine, SHORT).max_new_tokens) == (28, 20)


@pytest.mark.parametrize("experiment", EXPERIMENTS)
@pytest.mark.parametrize("in_the_file", [False, True])
def test_a_limit_that_the_user_chose_stands_with_a_warning(engine, monkeypatch, experiment, in_the_file):
    script_engines(monkeypatch, lambda ask: gold(LONG, ask.prompt))
    task = replace(LONG, max_new_tokens=10, limit_is_fixed=True) if in_the_file else LONG
    with pytest.warns(UserWarning) as caught:
        run = experiment(engine, task, max_new_tokens=None if in_the_file else 10)
    assert "longest answer has 24 tokens" in str(caught[0].message) and str(caught[0].message) in run.notes
    assert (run.results[1]["accuracy"], run.results[1]["cut"]) == (0, 4)
    assert "Responses cut at the limit of 10 tokens" in repr(run)


def test_a_search_fits_its_answers_too(engine, monkeypatch):
    limits, trials = [], grid.Trials
    monkeypatch.setattr(
        grid, "Trials", lambda *given: limits.append(given[-1].max_new_tokens) or trials(*given)
    )
    scores = icl.neuron_scores(engine, [], "random")
    icl.grid_search(engine, [chat("a")], ["x" * 30], scores, [0.1], [2])
    icl.amplify(engine, LONG, method=scores, shots=1, ps=0.1, alphas=2)
    unlike = replace(SHORT, kind="open", labels=(), test=LONG.test)
    assert icl.amplify(engine, unlike, method=scores, shots=1, ps=0.1, alphas=2).max_new_tokens == 28
    assert list(dict.fromkeys(limits)) == [34, 28, 20]


def test_a_larger_sample_keeps_the_limit_and_so_the_paid_responses(tmp_path):
    test = tuple(icl.Example(f"row {i}.", "x" * (20 + i)) for i in range(6))
    task, model = replace(SHORT, kind="open", labels=(), test=test), Scripted()
    for count in range(1, 7):
        icl.compare(model, task, settings="zero-shot", test=count, out=tmp_path)
    assert len(model.prompts) == 6 + sum(min(stored, WITNESSES) for stored in range(1, 6))


def test_a_remote_response_cut_too_soon_is_the_only_one_asked_for_again(tmp_path):
    model = Scripted(lambda text: gold(LONG, text) if "row 8." in text else "none", cuts=True)
    options = {"settings": "zero-shot", "out": tmp_path}
    assert icl.compare(model, LONG, max_new_tokens=20, **options).results[0]["accuracy"] == 0
    assert icl.compare(model, LONG, **options).results[0]["accuracy"] == 1 / 4
    assert len(model.prompts) == 4 + WITNESSES + 1


@pytest.mark.parametrize(
    ("limit", "accuracy", "cut"), [(5, 0, 1), (12, 1, 1), (13, 1, 0), (17, 1, 0), (18, 1, 0), (25, 1, 0)]
)
def test_an_invented_example_that_the_limit_cuts_is_no_part_of_the_answer(limit, accuracy, cut):
    rows = (icl.Example("The Netherlands", "Amsterdam"),)
    task = icl.Task("capitals", "open", (), rows, rows, "", input_names=("Input",))
    model = Scripted(lambda _: " Amsterdam\n\nInput: Spain\nLabel: Madrid", api="completions", cuts=True)
    run = icl.compare(model, task, settings="zero-shot", max_new_tokens=limit)
    (row,), (response,) = run.results, run.response_records
    assert (row["accuracy"], row["cut"], response.is_cut) == (accuracy, cut, cut)


def test_unfinished_thinking_is_counted():
    model = Scripted(lambda text: "<think>yes" + "." * 40 * ("row 8." in text) + "</think>no", cuts=True)
    with pytest.warns(UserWarning, match="1 of the responses ended in unfinished thinking"):
        run = icl.compare(model, SHORT, settings="zero-shot", max_new_tokens=30)
    assert [each["label"] for each in run.responses] == [None, "no", "no", "no"]
    assert run.results[0]["unfinished_thinking"] == 1 and "zero-shot 1 1 4" in " ".join(repr(run).split())


def test_thinking_that_the_template_opens_is_no_answer(tmp_path):
    folder = make_speaker(tmp_path)
    template = CHATML + "{% if add_generation_prompt %}{{ '<think>\\n' }}{% endif %}"
    (folder / "chat_template.jinja").write_text(template)
    with pytest.warns(UserWarning):
        run = icl.amplify(folder, SHORT, method="random", shots=1, ps=0.1, alphas=1.1)
    assert any("yes" in each["response"] for each in run.responses) and run.p is None
    assert {(row["accuracy"], row["unfinished_thinking"] > 0) for row in run.results[:-1]} == {(0, True)}


def test_tags_that_are_special_tokens_are_kept(tmp_path):
    folder, tokenizer = make_speaker(tmp_path), make_tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": ["[THINK]", "[/THINK]"]})
    tokenizer.save_pretrained(folder)
    made = tokenizer.encode("[THINK]no[/THINK]yes<|im_end|>")
    assert response_text(icl.Engine.load(folder, "cpu"), torch.zeros(1).int(), made) == "[THINK]no[/THINK]yes"


@pytest.mark.parametrize(
    "said",
    [
        "<|channel|>analysis<|message|>no<|end|><|start|>assistant<|channel|>final<|message|>yes",
        "<|channel>thought\nno<channel|>yes",
        "<thought>no</thought>yes",
    ],
)
def test_a_local_models_channels_are_read_though_they_are_special_tokens(tmp_path, said):
    folder, tokenizer = make_speaker(tmp_path), make_tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": re.findall("<.*?>", said)})
    tokenizer.save_pretrained(folder)
    engine, made = icl.Engine.load(folder, "cpu"), tokenizer.encode(said)
    texts = [response_text(engine, torch.zeros(1).int(), made[:end]) for end in range(1, len(made) + 1)]
    assert SHORT.read(texts[-1], strict=True) == ("isif", "yes")
    assert all(can_still_match(text, ["yes"]) for text in texts)  # a search does not give it up
