"""The decomposition experiment: its responses against transformers, and its figures against counts."""

import json
import re
import shutil
import zlib
from dataclasses import replace
from unittest.mock import Mock, patch

import numpy as np
import pytest
import yaml
from checkpoints import CHATML, load_reference
from scripted import Scripted
from speakers import chat, factors, reference_responses, write_task
from transformers import AutoTokenizer

import icl_engine as icl
from icl_engine.choices import GOLD_LABEL_DEMOS
from icl_engine.errors import ArgumentError, TaskError
from icl_engine.model.backends.backend import ROUNDINGS
from icl_engine.tasks.demonstrations.choosing import choose_demonstrations
from icl_engine.tasks.demonstrations.retrieval import Retriever

SETTINGS = ["zero-shot", "di", "icl", "di+icl", "wrong-labels"]


pytestmark = pytest.mark.usefixtures("no_charts")


@pytest.fixture(scope="module")
def respond(engine):
    model, tokenizer = load_reference(engine.name), AutoTokenizer.from_pretrained(engine.name)
    return lambda prompts: reference_responses(model, tokenizer, prompts)


@pytest.fixture(scope="module")
def task(tmp_path_factory):
    return icl.load_task(write_task(tmp_path_factory.mktemp("task"), test=10))


def said(run, condition, seed=0):
    return [r["response"] for r in run.responses if (r["condition"], r["seed"]) == (condition, seed)]


def solved(examples, swap=False):
    labels = {"yes": "no", "no": "yes"} if swap else {}
    return [f"Text: {x.text}\nLabel: {labels.get(x.answers[0], x.answers[0])}" for x in examples]


def test_each_setting_and_its_factors(engine, task, respond):
    run = icl.compare(engine, task, settings=SETTINGS, shots=2, seeds=[0, 1], placement="system")
    gold, figures = [x.answers[0] for x in task.test], []
    assert [row["setting"] for row in run.results] == SETTINGS
    for row in run.results:
        setting, by_seed = row["setting"], []
        assert (row["demos"], row["shots"], row["seeds"]) == (
            (None, 0, [0]) if setting in ("zero-shot", "di") else ("random", 2, [0, 1])
        )
        instruction = task.instruction + " Answer with one of these labels only: yes, no." * ("di" in setting)
        for seed in row["seeds"]:
            (shown,) = choose_demonstrations(task, task.test[:1], "random", row["shots"], seed)
            system = "\n\n".join([instruction, *solved(shown, setting == "wrong-labels")])
            responses = respond([chat(f"Text: {x.text}\nLabel:", system=system) for x in task.test])
            assert said(run, row["condition"], seed) == responses
            by_seed.append(factors(gold, said(run, "zero-shot"), responses, strict=False))
        figures.append({name: np.mean([each[name] for each in by_seed]) for name in by_seed[0]})
        assert {name: row[name] for name in figures[-1]} == pytest.approx(figures[-1])
        gain = row["label_space"] + row["format"] + row["discrimination"]
        assert gain == pytest.approx(row["accuracy"] - run.baseline["accuracy"])
    assert len({str(each) for each in figures}) > 2


def test_known_responses_give_known_factors(task):
    # Each pair is the response with no demonstration, and with one. Test rows 1, 4 and 7 are "no".
    pairs = [("?", "yes"), ("é", "no"), ("no", "Yes."), ("yes", "?"), ("é", "It is no"), ("no", "yes")]
    pairs += [("no", "yes"), ("no", "no"), ("no", "no"), ("no", "yes")]
    by_text = {x.text: pair for x, pair in zip(task.test, pairs, strict=True)}
    model = Scripted(lambda text: by_text[re.findall("Text: (.*)", text)[-1]][text.count("Text:") - 1])
    (row,) = icl.compare(model, task, settings="icl", shots=1, seeds=0).results
    expected = {"accuracy": 0.8, "gain": 0.6, "label_space": 0, "format": 0.2, "discrimination": 0.4}
    assert {name: row[name] for name in expected} == pytest.approx(expected)
    assert (row["isif"], row["new_isif"]) == pytest.approx((0.9, 0.3))
    assert row["transitions"] == pytest.approx({"r2r": 1 / 6, "w2w": 1 / 6, "w2r": 4 / 6, "r2w": 0})


@pytest.mark.parametrize("placement", ["turns", "user", "plain", "system-cues"])
def test_each_placement(engine, task, respond, placement):
    (shown,) = choose_demonstrations(task, task.test[:1], "random", 1, 0)
    prompts = []
    for query in task.test:
        question = f"Text: {query.text}\nLabel:"
        whole = "\n\n".join([task.instruction, *solved(shown), question])
        cues = [
            "Here are some solved examples.",
            "That was the last example. Now answer the one that follows.",
        ]
        forms = {
            "turns": chat(query.text, shown[0].text, shown[0].answers[0]),
            "user": chat(whole, system=""),
            "plain": whole,
            "system-cues": chat(
                question, system="\n\n".join([task.instruction, cues[0], *solved(shown), cues[1]])
            ),
        }
        prompts.append(forms[placement])
    run = icl.compare(engine, task, shots=1, seeds=0, placement=placement)
    expected = [text.rstrip() if placement == "plain" else text for text in respond(prompts)]
    assert said(run, "icl random 1-shot") == expected and run.config["placement"] == placement


def test_examples_that_a_completion_model_invents_are_not_its_answer(task):
    run = icl.compare(Scripted(lambda _: " fine\n\nText: more\nLabel: yes", api="completions"), task, seeds=0)
    assert {(r["response"], r["category"]) for r in run.responses} == {(" fine", "oos")}


def embed(texts):
    vectors = np.array(
        [np.random.default_rng(zlib.crc32(t.encode())).normal(size=8) for t in texts], np.float32
    )
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


@pytest.mark.parametrize("choice", ["random", "retrieval", *GOLD_LABEL_DEMOS])
def test_each_choice_of_demonstrations(engine, task, respond, monkeypatch, choice):
    monkeypatch.setattr(Retriever, "embed", lambda _, texts: embed(texts))
    options = {"settings": "icl", "demos": choice, "shots": [1, 3], "seeds": [0, 1], "test": 4}
    run = icl.compare(Scripted(lambda text: text), task, **options)
    classes, seeds = choice.rpartition("-")[0], [0, 1] if choice.endswith("random") else [0]
    assert [(r["demos"], r["shots"], r["seeds"]) for r in run.results] == [(choice, k, seeds) for k in (1, 3)]
    assert run.results[0]["uses_gold_label"] == bool(classes) == ("gold label" in str(run.notes))
    records = [r for r in run.responses if r["condition"].endswith("3-shot")]
    for record in records:
        shown = record["response"].split("\n\n")[1:-1]
        pool = [
            x
            for x in task.train
            if not classes or (list(x.answers) == record["answers"]) == (classes == "homo")
        ]
        assert len(set(shown)) == 3 and set(shown) <= set(solved(pool))
        if choice.endswith("retrieval"):
            order = np.argsort(embed([x.text for x in pool]) @ embed([record["text"]])[0])
            assert shown == solved(pool[i] for i in order[-3:])
    assert len({record["response"] for record in records}) == 4 * len(seeds)
    parts = [record["response"].rsplit("\n\n", 1) for record in records[:4]]
    expected = respond([chat(question, system=system) for system, question in parts])
    assert (
        said(
            icl.compare(engine, task, **options | {"shots": 3, "seeds": 0, "placement": "system"}),
            records[0]["condition"],
        )
        == expected
    )


def test_zero_shot_runs_once_and_conditions_share_prefixes(engine, task):
    model, options = Scripted(), {"settings": ["icl", "zero-shot", "di"], "shots": [1, 2], "seeds": [0, 1]}
    icl.compare(model, task, **options)
    assert len(model.prompts) == len(set(model.prompts)) == 10 * (2 + 2 * 2)
    prompts = engine.tokenise([chat(q, system=s) for s, q in (p.rsplit("\n\n", 1) for p in model.prompts)])
    before = engine.decoder.rows_computed
    icl.compare(engine, task, max_new_tokens=1, placement="system", **options)
    prefixes = {tokens[: end + 1].tobytes() for tokens in prompts for end in range(len(tokens))}
    assert engine.decoder.rows_computed - before == len(prefixes)


def test_sampling_has_a_run_for_each_seed(engine, task):
    sampling = {"temperature": 1.0, "top_k": 3, "top_p": 0.9, "max_new_tokens": 4}
    run = icl.compare(engine, task, settings="zero-shot", seeds=[0, 7], **sampling)
    prompts = [chat(f"Text: {x.text}\nLabel:") for x in task.test]
    for seed in (0, 7):
        assert said(run, "zero-shot", seed) == [
            c.text for c in engine.generate(prompts, seed=seed, **sampling)
        ]
    assert said(run, "zero-shot", 0) != said(run, "zero-shot", 7) and run.results[0]["gain"] == 0


def test_stored_responses_serve_no_other_model_template_or_sampling(engine, tiny_engine, task, tmp_path):
    other = shutil.copytree(engine.name, tmp_path / "model")
    (other / "chat_template.jinja").write_text(CHATML.replace("<|im_end|>", " and "))
    cases = [(engine, {}), (tiny_engine, {}), (other, {}), (engine, {"max_new_tokens": 2})]
    cases += [
        (engine, {"temperature": 1.0} | more) for more in ({}, {"top_k": 2}, {"top_p": 0.7}, {"seeds": 1})
    ]
    seen = set()
    for model, options in cases:
        options = {"settings": "zero-shot", "seeds": 0} | options
        run = icl.compare(model, task, out=tmp_path / "run", **options)
        assert run.responses == icl.compare(model, task, **options).responses
        seen.add(tuple(r["response"] for r in run.responses))
    assert len(seen) == len(cases)
    assert json.loads((tmp_path / "run" / "results.json").read_text()) == run.data


@pytest.mark.parametrize(
    ("dtype", "computed"), [("bfloat16", [1, 1, 0]), ("int8", [1, 1, 0]), ("float32", [1, 0, 0])]
)
def test_stored_responses_serve_no_cpu_that_rounds_otherwise(
    engine, task, tmp_path, monkeypatch, dtype, computed
):
    engine, calls = icl.Engine.load(engine.name, "cpu", dtype), []
    for rounding in (True, False, True):
        for name, each in ROUNDINGS.items():
            monkeypatch.setitem(ROUNDINGS, name, each._replace(applies=Mock(return_value=rounding)))
        with patch.object(engine, "complete", wraps=engine.complete) as complete:
            icl.compare(engine, task, settings="zero-shot", seeds=0, out=tmp_path)
        calls.append(complete.call_count)
    assert calls == computed


def task_from(folder, rows, **described):
    (folder / "rows.jsonl").write_text("".join(json.dumps({"text": t, "answer": a}) + "\n" for t, a in rows))
    described |= {"files": {"train": "rows.jsonl"}, "input": "text", "answer": "answer", "split": "halves"}
    (folder / "task.yaml").write_text(json.dumps(described))
    return icl.load_task(folder / "task.yaml")


def test_spans(engine, tmp_path):
    rows = [(f"{name} saw Rome", [[name, "person"], ["Rome", "place"]]) for name in ("Ada", "Bo", "Cy", "Di")]
    task = task_from(tmp_path, rows, kind="spans", labels=["person", "place"])
    script = {
        ("Cy", 0): "What a trip",
        ("Di", 0): "Person: Di\nFood: Rome",
        ("Cy", 1): "Person: Cy\nPlace: Rome",
        ("Di", 1): "Person: Di, Rome",
    }
    model = Scripted(lambda text: script[re.findall(r"Text: (\w+)", text)[-1], text.count("Text:") - 1])
    zero_shot, row = icl.compare(model, task, shots=1, seeds=0, out=tmp_path / "run").results
    expected = {
        "accuracy": 0.75,
        "format": 0.5,
        "label_space": 0.5,
        "discrimination": -0.5,
        "indistinguishable": 1,
    }
    assert {name: row[name] for name in expected} == pytest.approx(expected)
    assert (row["metric"], zero_shot["accuracy"]) == ("f1", pytest.approx(1 / 3))
    assert [row["accuracy"] for row in icl.compare(engine, task, shots=1, seeds=0).results] == [0, 0]


def test_open_answers(tmp_path):
    task = task_from(tmp_path, [(f"q{i}", f"a{i}") for i in range(8)], kind="open")
    script = {"q4": "A4.", "q5": "It is a5", "q6": "a66", "q7": "a7"}
    model = Scripted(lambda text: script[re.findall(r"q\d", text)[-1]])
    row = icl.compare(model, task, shots=1, seeds=0).results[1]
    assert (row["accuracy"], row["contains"], row["label_space"]) == (0.5, 0.75, None)


@pytest.fixture
def stories(tmp_path):
    rows = [
        ("one", "the cat sat down"),
        ("two", "a dog ran off"),
        ("three", "the cat sat up"),
        ("four", "no"),
    ]
    return task_from(tmp_path, rows, kind="generation", max_new_tokens=8)


def test_generation_with_rewrites_that_a_user_edits(stories, tmp_path):
    model = Scripted(lambda text: "the cat sat" if "EDITED" in text else "nothing")
    rewriter = Scripted(lambda text: f" {text.splitlines()[-1].upper()}: {'passive' in text}\n", "rewriter")
    options = {
        "settings": "icl",
        "styles": ["original", "passive"],
        "shots": 2,
        "seeds": 0,
        "out": tmp_path / "run",
    }
    run = icl.compare(model, stories, rewriter=rewriter, **options)
    assert [(row["style"], row["accuracy"]) for row in run.results] == [("original", 0), ("passive", 0)]
    assert sum("Answer: THE CAT SAT DOWN: True\n" in prompt for prompt in model.prompts) == 2
    assert sum("Answer: the cat sat down\n" in prompt for prompt in model.prompts) == 2

    path = tmp_path / "run" / "rewrites.yaml"
    path.write_text(edited := path.read_text().replace("A DOG RAN OFF", "EDITED"))
    original, passive = icl.compare(model, stories, rewriter=rewriter, **options).results
    assert (original["accuracy"], passive["accuracy"]) == (0, pytest.approx((6 / 7 + 0) / 2))
    assert (len(set(rewriter.prompts)), len(set(model.prompts)), path.read_text()) == (2, 6 + 2, edited)

    path.write_text(commented := f"# Mine.\n{edited}")
    with pytest.warns(UserWarning, match="Moved the earlier rewrites.yaml"):
        icl.compare(model, stories, rewriter=rewriter, **options | {"styles": "formal"})
    assert [x.read_text() for x in tmp_path.glob("run/earlier/*/rewrites.yaml")] == [commented]
    assert "EDITED" in path.read_text() and "formal" in path.read_text()

    path.write_text("rewrites: [{style: passive}]")
    with pytest.raises(icl.Error, match=r"rewrites\.yaml"):
        icl.compare(model, stories, rewriter=rewriter, **options)


def test_the_engine_rewrites_for_itself(engine, stories, tmp_path):
    path, options = tmp_path / "mine.yaml", {"styles": ["active", "formal"], "shots": 1, "seeds": 0}
    run = icl.compare(engine, replace(stories, metric="bleu-2"), rewrites=path, **options)
    assert [entry["style"] for entry in yaml.safe_load(path.read_text("utf-8"))["rewrites"]] == options[
        "styles"
    ]
    assert {row["metric"] for row in run.results} == {"bleu-2"} and len(run.responses) == 6


@pytest.mark.parametrize(
    ("options", "error", "named"),
    [
        ({"settings": "few-shot"}, ArgumentError, "settings.*'few-shot'"),
        ({"settings": []}, ArgumentError, "settings is empty"),
        ({"demos": "nearest"}, ArgumentError, "demos"),
        ({"shots": -1}, ArgumentError, "shots"),
        ({"shots": 1.5}, ArgumentError, "shots"),
        ({"shots": 15}, TaskError, "15 shots.*has 14"),
        ({"shots": 6, "demos": "homo-retrieval"}, TaskError, "class 'no'"),
        ({"placement": "footer"}, ArgumentError, "placement"),
        ({"styles": "formal"}, ArgumentError, "generation"),
        ({"temperature": -1}, ArgumentError, "temperature"),
        ({"test": 0}, ArgumentError, "test"),
    ],
)
def test_bad_input_asks_nothing_and_leaves_no_folder(task, tmp_path, options, error, named):
    with pytest.raises(error, match=named):
        icl.compare(model := Scripted(), task, out=tmp_path / "run", **options)
    assert not model.prompts and not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "options", [{"settings": "di"}, {"settings": "wrong-labels"}, {"demos": "homo-random"}]
)
def test_what_needs_labels(stories, options):
    with pytest.raises(ArgumentError, match="labels"):
        icl.compare(Scripted(), stories, shots=1, **options)
