"""Ranked and calibrated reading against transformers, and `--baseline`."""

import json
from dataclasses import replace

import pytest
import torch
from checkpoints import load_reference, make_checkpoint, make_tokenizer
from judging import prompts_of
from oracle import edit_json, reference_logprobs
from scripted import Scripted, gold, numbered_task
from speakers import chat, chat_tokens, make_inst_tokenizer, write_task

import icl_engine as icl
from icl_engine.cli.main import main
from icl_engine.execution.labels import LabelTokens
from icl_engine.tasks.demonstrations.selector import Selector

pytestmark = pytest.mark.filterwarnings("ignore:.*hold no label", "ignore:.*training rows cover")
EVERY = ["free", "ranked", "calibrated"]
# Two share their first token, and one starts another.
LABELS = ("good", "good film", "NO")
SPELLINGS = [["good", "Good"], ["good film", "Good film"], ["NO", "no", "No"]]
TASK = numbered_task(LABELS, train=5, test=3)


def label_logprobs(model, tokenizer, prompts, ends, gains=None, lead=""):
    """[prompts, labels]"""

    def of_label(prompt, forms):
        responses = [[*tokenizer.encode(lead + form), end] for form in forms for end in ends]
        return torch.stack(
            [reference_logprobs(model, prompt, x, gains)[0].sum() for x in responses]
        ).logsumexp(0)

    encoded = [tokenizer.encode(x) if isinstance(x, str) else chat_tokens(tokenizer, x) for x in prompts]
    return torch.tensor([[of_label(prompt, forms) for forms in SPELLINGS] for prompt in encoded])


def assert_read(run, condition, test, training, seed=None):
    responses = [x for x in run.responses if x["condition"] == condition and seed in (None, x["seed"])]
    for reading, logprobs in (("ranked", test), ("calibrated", test - training.mean(0))):
        found = torch.tensor(
            [[x[reading]["probabilities"][label] for label in LABELS] for x in responses]
        ).double()
        assert (found.log() - logprobs.double().log_softmax(1)).abs().max() < 1e-3
        assert [x[reading]["label"] for x in responses] == [LABELS[i] for i in logprobs.argmax(1)]
        assert [x[reading]["score"] for x in responses] == [
            x[reading]["label"] in x["answers"] for x in responses
        ]


@pytest.mark.parametrize("placement", ["turns", "plain"])
def test_decompose_reads_whole_labels_in_every_spelling(tiny_engine, tiny_reference, placement):
    options = {"shots": 2, "seeds": [0, 1], "placement": placement, "max_new_tokens": 6}
    run, tokenizer = icl.compare(tiny_engine, TASK, reading=EVERY, **options), tiny_engine.tokenizer.source
    ends, lead = ([tokenizer.eos_token_id], "") if placement == "turns" else (tokenizer.encode("\n"), " ")
    for condition, shots, seed in [("zero-shot", 0, 0), ("icl random 2-shot", 2, 1)]:
        plans = (Selector(TASK, shots, seed).plan(rows) for rows in (TASK.test, TASK.train))
        logprobs = (
            label_logprobs(tiny_reference, tokenizer, prompts_of(TASK, x, placement), ends, lead=lead)
            for x in plans
        )
        assert_read(run, condition, *logprobs, seed)
    assert [(row["reading"], row["placement"]) for row in run.results] == [
        (x, placement) for x in EVERY for _ in "ab"
    ]
    for row in run.results[2:]:
        scores = [x[row["reading"]]["score"] for x in run.responses if x["condition"] == row["condition"]]
        assert row["accuracy"] == pytest.approx(sum(scores) / len(scores))
        assert (row["label_space"], row["format"], row["discrimination"]) == (
            0,
            0,
            pytest.approx(row["gain"]),
        )
    assert run.results[:2] == icl.compare(tiny_engine, TASK, **options).results


def test_amplify_reads_under_the_mask_and_any_end_token_counts(tmp_path):
    edit_json(make_checkpoint(tmp_path) / "generation_config.json", eos_token_id=[2, 0])
    engine, model = icl.Engine.load(tmp_path, "cpu"), load_reference(tmp_path)
    run = icl.amplify(engine, TASK, method="random-fixed", shots=2, max_new_tokens=6)
    prompts = [[chat(x.text) for x in rows] for rows in (TASK.test, TASK.train)]
    masked, plain = (
        [label_logprobs(model, engine.tokenizer.source, each, [2, 0], gains) for each in prompts]
        for gains in (run.mask.gains, None)
    )
    assert (masked[0] - plain[0]).abs().max() > 0.1
    assert_read(run, "amplified", *masked)
    assert_read(run, "zero-shot", *plain)


def test_a_label_ends_as_the_template_and_the_tokenizer_have_it(tmp_path):
    engine = icl.Engine.load(make_checkpoint(tmp_path / "a", tokenizer=make_inst_tokenizer("llama-2")), "cpu")
    tokenizer, asked = engine.tokenizer.source, chat("it is", system="")
    whole = tokenizer.apply_chat_template([*asked, {"role": "assistant", "content": "1"}], return_dict=False)
    assert LabelTokens.of(engine, ["1"], None).responses == [
        tuple(whole[len(chat_tokens(tokenizer, asked)) :])
    ]

    (tokenizer := make_tokenizer()).add_tokens(["\n\n"])
    engine = icl.Engine.load(make_checkpoint(tmp_path / "b", tokenizer=tokenizer), "cpu")
    assert [tokenizer.decode(x) for x in LabelTokens.of(engine, ["1"], "Label:").responses] == [
        " 1\n",
        " 1\n\n",
    ]


def test_the_labels_ride_on_the_prompt_that_is_answered(tiny):
    def rows_computed(reading):
        engine = icl.Engine.load(tiny, "cpu")
        icl.compare(engine, TASK, settings="zero-shot", reading=reading, placement="turns")
        branches = {
            x[:end] for x in LabelTokens.of(engine, LABELS, None).responses for end in range(1, len(x))
        }
        return engine.decoder.rows_computed, len(branches)

    (free, branches), (both, _) = rows_computed("free"), rows_computed(["free", "ranked"])
    assert both - free == len(TASK.test) * branches


def test_calibration_reads_no_label_and_no_test_row(tiny_engine):
    def first_row(task):
        run = icl.compare(tiny_engine, task, settings="zero-shot", reading="calibrated", placement="turns")
        return run.responses[0]["calibrated"]["probabilities"]

    relabelled = tuple(replace(x, answers=("NO",)) for x in TASK.train)
    assert first_row(replace(TASK, train=relabelled, test=TASK.test[:1])) == pytest.approx(
        first_row(TASK), abs=1e-4
    )
    assert first_row(replace(TASK, train=TASK.train[:2])) != pytest.approx(first_row(TASK), abs=1e-4)


def test_calibration_needs_inputs_besides_the_demonstrations(tiny_engine):
    options = {"reading": "calibrated", "seeds": 0, "placement": "turns"}
    assert icl.compare(tiny_engine, TASK, shots=3, train=3, **options).results[1]["n"] == 3
    with pytest.raises(icl.Error, match="needs training inputs besides the demonstrations"):
        icl.compare(tiny_engine, TASK, shots=5, **options)


def test_only_labels_can_be_ranked(tiny_engine):
    with pytest.raises(icl.Error, match="need a task with labels"):
        icl.compare(tiny_engine, replace(TASK, kind="open", labels=()), reading="ranked")


def test_a_label_that_does_not_fit_the_context_names_its_row(tmp_path):
    engine = icl.Engine.load(make_checkpoint(tmp_path, max_position_embeddings=40), "cpu")
    task = numbered_task(("yes", "x" * 30), train=2, test=2)
    with pytest.raises(icl.Error, match=r"test example 0 .*context is 40"):
        icl.compare(engine, task, settings="zero-shot", reading="ranked", placement="turns")


def test_the_command_its_folder_and_its_page(tiny, tmp_path, capsys):
    flags = [
        write_task(tmp_path, test=4),
        "--model",
        tiny,
        "--out",
        tmp_path / "run",
        "--seeds",
        "0,1",
        "--shots",
        "1,2",
    ]
    flags += [
        "--settings",
        "icl",
        "--reading",
        "calibrated,ranked",
        "--baseline",
        "di",
        "--placement",
        "turns",
    ]
    assert main(["decompose", *map(str, flags)]) == 0
    shown, run = " ".join(capsys.readouterr().out.split()), icl.load_run(tmp_path / "run")
    assert shown.startswith("On films, read by ranked likelihood, icl random") and "gain over di" in shown
    assert run.data == json.loads((tmp_path / "run/results.json").read_text())
    frame = run.to_pandas()
    assert frame.condition.tolist() == ["di", "icl random 1-shot", "icl random 2-shot"] * 2
    assert frame.reading.tolist() == ["ranked"] * 3 + ["calibrated"] * 3
    assert frame.gain[5] == pytest.approx(frame.accuracy[5] - frame.accuracy[3])
    assert {(x["response"], x["score"]) for x in run.responses} == {(None, None)}
    assert "icl random 2-shot, calibrated" in (tmp_path / "run/report.html").read_text()

    lines = [
        json.dumps({key: x for key, x in each.items() if key != "ranked"}) + "\n" for each in run.responses
    ]
    (tmp_path / "run/responses.jsonl").write_text("".join(lines))
    with pytest.raises(icl.Error, match="does not hold the responses"):
        icl.load_run(tmp_path / "run")


class TestBaseline:
    TASK = numbered_task(("yes", "no"), train=10, test=10)

    def run(self, **options):
        def respond(prompt):
            """Right with demonstrations; always yes where the labels are listed; else no label."""
            return (
                gold(self.TASK, prompt)
                if prompt.count("row ") > 1
                else "yes"
                if "one of" in prompt
                else "Hm."
            )

        return icl.compare(Scripted(respond), self.TASK, seeds=[0, 1], **options)

    def test_the_factors_are_measured_from_it(self):
        usual, moved = self.run(), self.run(baseline="di")
        assert (usual.results[1]["label_space"], usual.results[1]["discrimination"]) == (1, 0)
        assert "--baseline" in repr(usual) and "--baseline" not in repr(moved)
        zero_shot, icl_row = moved.results
        assert moved.baseline["condition"] == icl_row["measured_from"] == "di"
        assert (icl_row["label_space"], icl_row["discrimination"], zero_shot["label_space"]) == (0, 0.5, -0.5)
        assert "raised accuracy from 50.0% to 100.0%" in " ".join(repr(moved).split())

    @pytest.mark.parametrize("name", ["icl", "icl random 5-shot"])
    def test_it_may_have_more_seeds_than_a_row(self, name):
        zero_shot, itself = self.run(baseline=name).results
        assert (zero_shot["gain"], zero_shot["seed_accuracies"], itself["gain"]) == (-1, [0], 0)

    @pytest.mark.parametrize(
        ("name", "cause"), [("icl", "name one: icl random 1-shot"), ("zeroshot", "did you mean")]
    )
    def test_it_must_be_one_condition(self, name, cause):
        with pytest.raises(icl.Error, match=cause):
            self.run(baseline=name, shots=[1, 2])
