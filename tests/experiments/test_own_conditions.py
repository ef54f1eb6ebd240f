"""Templates, label words, placements, orders, a caller's demonstrations and masks, as conditions of `compare`."""

import json
import re
from dataclasses import replace
from itertools import permutations
from statistics import fmean

import pytest
import torch
from checkpoints import load_reference
from oracle import random_gains, reference_logprobs
from scripted import Scripted, gold, numbered_task, script_engines
from speakers import reference_responses, write_task

import icl_engine as icl
from icl_engine.cli.main import main
from icl_engine.errors import ArgumentError, MaskError

pytestmark = pytest.mark.usefixtures("no_charts", "own_calibrations")
TASK = numbered_task(["yes", "no"], 12, 6)
ONE = {"shots": 2, "seeds": 0}


@pytest.fixture(scope="module")
def films(tmp_path_factory):
    return write_task(tmp_path_factory.mktemp("task"), test=6)


def rows(run):
    return {row["condition"]: row for row in run.results}


def copier(prompt):
    """Gives the word that the prompt shows for a row of the query's class."""
    *shown, (query, _) = re.findall(r"row (\d+)\.\W+(?:Label:)? ?(\w*)", prompt + " ")
    return next((word for number, word in shown if int(number) % 2 == int(query) % 2), "yes")


def test_each_template_is_measured_from_its_own_zero_shot():
    model = Scripted(lambda prompt: gold(TASK, prompt) if "=>" in prompt or prompt.count("Q:") > 1 else "?")
    templates = ["{input} => {answer}\n", "Q: {input}\nA: {answer}", "original"]
    run = icl.compare(model, TASK, settings="icl", template=templates, placement="user", **ONE)
    assert [(x["condition"], x["measured_from"], x["accuracy"], x["gain"]) for x in run.results] == [
        ("icl random 2-shot (template 1)", "zero-shot (template 1)", 1, 0),
        ("icl random 2-shot (template 2)", "zero-shot (template 2)", 1, 1),
        ("icl random 2-shot (original template)", "zero-shot (original template)", 0, 0),
    ]
    assert re.search(r"Templates.*icl random 2-shot \(template 2\) +0.0 to 100.0", repr(run), re.DOTALL)
    assert "from 0.0% to 100.0%" in " ".join(repr(run).split()) and len(run.to_pandas()) == 6

    fixed = icl.compare(
        model, TASK, template=templates, baseline="zero-shot (template 1)", placement="user", **ONE
    )
    halved = Scripted(
        lambda prompt: gold(TASK, prompt) if "=>" in prompt else ("?", "yes")[prompt.count("Q:") > 1]
    )
    said = " ".join(repr(icl.compare(halved, TASK, template=templates[:2], placement="user", **ONE)).split())
    assert "The highest score is in another form: 100.0% under zero-shot (template 1)." in said
    assert [x["gain"] for x in fixed.results] == [0, 0, -1, 0, -1, -1]


@pytest.mark.parametrize(("template", "query", "label"), [
    ("{input}={answer}\n", "{}=", "{}"),
    ("{input}\nIt was {answer}.", "{}\nIt was", " {}."),
    ("{input}\nA:\n{answer}", "{}\nA:\n", "{}"),
])  # fmt: skip
def test_a_label_is_ranked_as_the_template_writes_it(engine, template, query, label):
    task = replace(TASK, test=TASK.test[:1], instruction="")
    run = icl.compare(
        engine, task, settings="zero-shot", template=template, placement="plain", reading="ranked"
    )
    encode, reference = engine.tokenizer.encode_text, load_reference(engine.name)
    prompt = encode(query.format(task.test[0].text))
    totals = [
        torch.stack(
            [
                reference_logprobs(reference, prompt, encode(label.format(x) + "\n"))[0].sum()
                for x in (word, word.title())
            ]
        ).logsumexp(0)
        for word in task.labels
    ]
    found = torch.tensor(list(run.responses[0]["ranked"]["probabilities"].values())).log()
    assert (found[0] - found[1]).item() == pytest.approx((totals[0] - totals[1]).item(), abs=2e-3)


def test_a_completion_ends_where_the_template_says():
    task = replace(TASK, kind="open", labels=())
    model = Scripted(lambda prompt: f" {gold(TASK, prompt)}</a>\nrow 3. <a> no</a>", api="completions")
    assert icl.compare(model, task, template="{input} <a> {answer}</a>\n", **ONE).results[1]["accuracy"] == 1


def test_other_and_flipped_label_words():
    model, options = Scripted(copier), {"demos": "balanced", "placement": "user", **ONE}
    run = icl.compare(model, TASK, label_words=["original", ["foo", "bar"], "flipped"], **options)
    found = {
        name: (row["accuracy"], row["label_space"], row["discrimination"]) for name, row in rows(run).items()
    }
    assert found == {
        "zero-shot (original labels)": (0.5, 0, 0),
        "icl balanced 2-shot (original labels)": (1, 0, 0.5),
        "zero-shot (foo/bar labels)": (0, 0, 0),
        "icl balanced 2-shot (foo/bar labels)": (1, 1, 0),
        "zero-shot (flipped labels)": (0.5, 0, 0),
        "icl balanced 2-shot (flipped labels)": (1, 0, 0.5),
    }
    stubborn = icl.compare(
        Scripted(lambda prompt: gold(TASK, prompt)), TASK, label_words="flipped", **options
    )
    assert [row["accuracy"] for row in stubborn.results] == [0, 0]
    for condition in ("icl balanced 2-shot (foo/bar labels)", "icl balanced 2-shot (flipped labels)"):
        assert [x.label for x in run.predict(["row 40.", "row 41."], condition, model=model)] == ["yes", "no"]
    assert [x["label"] for x in run.errors[1]["labels"]] == ["foo", "bar"]


@pytest.mark.parametrize(
    ("given", "names"),
    [
        ("foo,bar", ["foo/bar"]),
        (["foo", "bar"], ["foo/bar"]),
        ([0, 1], ["0/1"]),
        ({"no": "bar"}, ["yes/bar"]),
        (["no=bar, yes=foo", "flipped"], ["foo/bar", "flipped"]),
        (["original,flipped"], ["original", "flipped"]),
    ],
)
def test_ways_to_give_label_words(given, names):
    run = icl.compare(Scripted(), TASK, settings="zero-shot", label_words=given)
    assert [row["label_words"] for row in run.results] == names


def test_a_list_of_labels_in_the_instruction_is_reworded_and_any_other_mention_is_warned_of():
    model = Scripted()
    icl.compare(model, replace(TASK, instruction="One of: yes, no."), settings="zero-shot", label_words="a,b")
    assert model.prompts[0].startswith("One of: a, b.")
    with pytest.warns(UserWarning, match="The instruction names yes"):
        icl.compare(
            model, replace(TASK, instruction="Say yes if so."), settings="zero-shot", label_words="a,b"
        )


def test_several_placements_are_the_single_runs_side_by_side(engine, films, tmp_path):
    both = icl.compare(
        engine, films, placement=["turns", "plain"], reading=["free", "ranked"], out=tmp_path, **ONE
    )
    figures = ("placement", "reading", "setting", "accuracy", "gain_interval", "format")
    alone = [
        icl.compare(engine, films, placement=x, reading=["free", "ranked"], **ONE) for x in ("turns", "plain")
    ]
    assert sorted([x[key] for key in figures] for x in both.results) == sorted(
        [x[key] for key in figures] for run in alone for x in run.results
    )
    assert alone[0].config["placement"] == "turns" and both.config["placement"] == ["turns", "plain"]
    loaded = icl.load_run(tmp_path)
    assert loaded.prompt("it", "icl random 2-shot (plain)") == alone[1].prompt("it", "icl")


def last_label(prompt):
    return ["?", *re.findall(r"Label: (\w+)", prompt)][-1]


@pytest.mark.filterwarnings("ignore:A .-shot prompt is run in all")
def test_orders(tmp_path):
    model, task = Scripted(last_label), replace(TASK, test=TASK.test[::2])  # every answer is yes
    run = icl.compare(model, task, shots=[1, 3], seeds=[0, 1], orders=6, placement="user", out=tmp_path)
    one, three = run.results[1:]
    assert (one["orders"], one["order_accuracies"], three["orders"]) == (1, None, 6)
    shown = [
        re.findall(r"row \d+\.\nLabel: \w+", x)
        for x in model.prompts
        if x.count("row") == 4 and "row 12." in x
    ]
    by_seed = shown[:6], shown[6:]
    for own, scores in zip(by_seed, three["order_accuracies"], strict=True):
        assert sorted(map(tuple, own)) == sorted(permutations(own[0]))
        assert scores == [float(each[-1].endswith("yes")) for each in own]
    assert three["seed_accuracies"] == pytest.approx(list(map(fmean, three["order_accuracies"])))
    assert three["accuracy"] == three["gain"] == pytest.approx(fmean(three["seed_accuracies"]))
    assert three["n"] == 3 and 0 < three["accuracy"] < 1
    assert any("1-shot prompt is run in all" in note for note in run.notes)

    frame = icl.load_run(tmp_path).to_pandas(each_run=True).query("shots == 3")
    assert (
        frame.pivot(index="seed", columns="order", values="accuracy").values.tolist()
        == three["order_accuracies"]
    )
    assert re.search(r"Orders.*icl random 3-shot +0.0 to 100.0", repr(run), re.DOTALL)

    measured = icl.compare(model, task, shots=[2, 3], seeds=[0, 1], orders=5, baseline="icl random 2-shot")
    zero, two, three = measured.results
    assert (two["orders"], three["orders"], zero["seed_accuracies"]) == (2, 5, [0])
    assert (
        three["gain"] == pytest.approx(three["accuracy"] - two["accuracy"])
        and zero["gain"] == -two["accuracy"]
    )


def test_a_function_has_its_own_name_and_its_own_results(tmp_path):
    def same_class(query, pool, shots):
        assert query.answers == () and query.text not in [x.text for x in pool]
        return [x for x in pool if gold(TASK, x.text) == gold(TASK, query.text)][:shots]

    def other_class(query, pool, shots):
        return [at for at, x in enumerate(pool) if gold(TASK, x.text) != gold(TASK, query.text)][:shots]

    def random(query, pool, shots, seed):
        return pool[seed : seed + shots]

    other_class.__name__, model = "same_class", Scripted(last_label)
    options = {"settings": "icl", "shots": 1, "seeds": [0, 1], "out": tmp_path}
    task = replace(TASK, train=(*TASK.train, TASK.test[0]))
    for function, accuracy in ((same_class, 1), (other_class, 0)):
        with pytest.warns(UserWarning, match="repeats a test text"):
            (row,) = icl.compare(model, task, demos=function, **options).results
        assert (row["condition"], row["accuracy"], row["seeds"]) == ("icl same_class 1-shot", accuracy, [0])

    run = icl.compare(
        model, TASK, demos=[same_class, other_class, random, "random", lambda q, p, k: p[:k]], **options
    )
    assert run.config["demos"] == ["same_class", "same_class-2", "random-2", "random", "custom"]
    assert [row["accuracy"] for row in run.results[:2]] == [1, 0] and run.results[2]["seeds"] == [0, 1]
    with pytest.raises(ArgumentError, match="from a function"):
        run.prompt("row 40.", "icl custom 1-shot")


@pytest.mark.parametrize("choice", ["bm25", "balanced"])
def test_a_new_text_gets_the_prompt_that_a_test_row_got(engine, monkeypatch, choice):
    asked = script_engines(monkeypatch, lambda ask: "yes")
    run = icl.compare(
        engine, TASK, settings="icl", demos=choice, template="{input}! {answer}", placement="turns", **ONE
    )
    assert run.prompt(TASK.test[-1].text, choice) == asked["Answering"][-1].prompt


def test_masks_as_conditions(engine, films, tmp_path):
    found = icl.amplify(engine, films, method="random-fixed", reading="free", shots=2, out=tmp_path / "found")
    other = icl.Mask(random_gains(engine.config))
    run = icl.compare(
        engine, films, masks={"a": tmp_path / "found", "b/c": other}, out=tmp_path / "out", **ONE
    )
    assert list(rows(run))[:3] == ["zero-shot", "zero-shot with mask a", "zero-shot with mask b/c"]
    assert {row["measured_from"] for row in run.results} == {"zero-shot"} and len(run.results) == 6

    def said(results, condition):
        return [x["response"] for x in results.responses if x["condition"] == condition]

    assert said(run, "zero-shot with mask a") == said(found, "amplified") != said(run, "zero-shot")
    loaded, name = icl.load_run(tmp_path / "out"), "icl random 2-shot with mask b/c"
    prompts = [loaded.prompt(x.text, name) for x in icl.load_task(films).test]
    reference = load_reference(engine.name)
    assert said(run, name) == reference_responses(reference, engine.tokenizer.source, prompts, other.gains)
    assert loaded.masks["b/c"].gains.equal(other.gains)
    assert (
        loaded.predict(["it is"], "zero-shot with mask a")[0].label
        == found.predict(["it is"], "amplified")[0].label
    )

    icl.compare(engine, films, settings="zero-shot", placement="turns", out=tmp_path / "out")
    assert len(list((tmp_path / "out/earlier/1").glob("mask-*"))) == 2 and not list(
        (tmp_path / "out").glob("mask*")
    )


def test_the_command_and_a_study_file_agree(engine, films, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "study").mkdir()
    icl.Mask(random_gains(engine.config)).save("study/m.safetensors")
    flags = ["--template", r"A, {input}\nB: {answer}", "--template", "original", "--label-words", "flipped"]
    flags += "--orders 2 --shots 2 --seeds 0 --demos bm25 --test 2 --placement turns,user".split()  # noqa: SIM905
    assert (
        main(
            [
                "decompose",
                str(films),
                "--model",
                engine.name,
                "--masks",
                "x=study/m.safetensors",
                "--json",
                *flags,
            ]
        )
        == 0
    )
    alone = json.loads(capsys.readouterr().out)
    assert alone["config"]["template"] == {"template 1": "A, {input}\nB: {answer}", "original": None}
    section = {
        "template": ["A, {input}\nB: {answer}", "original"],
        "label_words": "flipped",
        "orders": 2,
        "test": 2,
    }
    section |= {
        "shots": 2,
        "seeds": 0,
        "demos": "bm25",
        "placement": ["turns", "user"],
        "masks": {"x": "m.safetensors"},
    }
    study = {"tasks": [str(films)], "models": [engine.name], "decompose": section}
    (tmp_path / "study/s.yaml").write_text(json.dumps(study))
    assert main(["run", "study/s.yaml", "--json"]) == 0
    studied = json.loads(capsys.readouterr().out)["results"]
    assert len(studied) == 16 and all(
        a.items() <= b.items() for a, b in zip(alone["results"], studied, strict=True)
    )
    assert main(["run", "study/s.yaml", "--dry-run", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["total"]["prompts"] == 4 * 2 * (1 + 2) * 2


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"template": "{input}"}, "after that {answer} once"),
        ({"template": "{answer} {input}"}, "after that {answer} once"),
        ({"template": "{imput} {answer}"}, "did you mean 'input'"),
        ({"template": "{input.__class__} {answer}"}, "no field"),
        ({"template": "{input!r} {answer}"}, "bare name"),
        ({"template": "{input} } {answer}"}, "no partner"),
        ({"template": [3]}, "template is a text"),
        ({"template": []}, "empty"),
        ({"label_words": ["a", "b", "c"]}, "needs 2 label words, for yes, no"),
        ({"label_words": "a,A."}, "differ in more than case"),
        ({"label_words": "a,"}, "must be filled"),
        ({"label_words": {"maybe": "a"}}, "must be one of yes, no"),
        ({"orders": 0}, "orders must be"),
        ({"placement": ["turns", "nowhere"]}, "placement must be one of"),
        ({"demos": lambda query: []}, r"must take \(query, pool, shots\)"),
        ({"demos": lambda q, p, k: p[:1]}, "gave 1 demonstrations for 5 shots"),
        ({"demos": lambda q, p, k: [q] * k}, "not in the pool"),
        ({"demos": lambda q, p, k: [-1] * k}, "not in the pool"),
        ({"demos": lambda q, p, k: None}, "gave None"),
        ({"masks": [icl.Mask([[1.0]])]}, "needs the model's weights"),
        ({"masks": ["a/m.safetensors", "b/m.safetensors"]}, "two of the masks are called 'm'"),
    ],
)
def test_what_is_refused_before_any_request(options, cause):
    model = Scripted()
    with pytest.raises(ArgumentError, match=cause):
        icl.compare(model, TASK, **options)
    assert not model.prompts


def test_a_mask_that_is_none_or_of_another_model(engine):
    for mask, cause in (
        (icl.Mask([[1.0]]), "x: the mask is for another model"),
        (3, "not a int"),
        ("no", "cannot read"),
    ):
        with pytest.raises(MaskError, match=cause):
            icl.compare(engine, TASK, masks={"x": mask})
