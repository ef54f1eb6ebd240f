"""Both experiments on a model with no chat template, and `amplify` in each placement."""

import json
from dataclasses import replace

import pytest
from checkpoints import load_reference
from judging import prompts_of
from patching import together
from speakers import make_speaker, reference_responses, write_task

import icl_engine as icl
from icl_engine.cli.main import main
from icl_engine.errors import ArgumentError
from icl_engine.methods import finders, teaching
from icl_engine.methods.catalog import METHODS
from icl_engine.tasks.demonstrations.selector import Selector
from icl_engine.tasks.task import end_of_answer

SAID = "has no chat template, so its prompts are plain text"
CELLS = {"ps": [0.1, 0.4], "alphas": [1.2, 2.0]}
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = make_speaker(tmp_path_factory.mktemp("base"))
    (folder / "chat_template.jinja").unlink()
    return icl.Engine.load(folder, "cpu")


@pytest.fixture(scope="module")
def task(tmp_path_factory):
    return icl.load_task(write_task(tmp_path_factory.mktemp("task")))


def check_responses(run, engine, task, placement):
    reference, ended_by_a_line = load_reference(engine.name), 0
    for row, shots, gains in (
        ("zero-shot", 0, None),
        ("few-shot", 2, None),
        ("amplified", 0, run.mask and run.mask.gains),
    )[: 2 if run.patch else 3]:  # a vector's responses have a test of their own
        prompts = prompts_of(task, Selector(task, shots).plan(task.test), placement)
        expected = reference_responses(reference, engine.tokenizer.source, prompts, gains)
        if placement == "plain":
            ended_by_a_line += sum("\n" in text for text in expected)
            expected = [text.split("\n")[0] for text in expected]
        assert [each["response"] for each in run.responses if each["condition"] == row] == expected
    assert run.config["placement"] == placement and (ended_by_a_line or placement != "plain")


@pytest.mark.parametrize("method", METHODS)
def test_amplify_takes_plain_text_and_says_so(base, task, method):
    options = CELLS if METHODS[method].grid else {"passes": 2} if method == "i2cl" else {}
    with pytest.warns(UserWarning, match=SAID):
        run = icl.amplify(base, task, method=method, shots=2, **options)
    assert any(SAID in note for note in run.notes)
    assert all(x.vector.any() for x in together(run.patch)) if run.patch else not run.mask.gains.eq(1).all()
    check_responses(run, base, task, "plain")


@pytest.mark.parametrize(("placement", "method"), [("plain", "tuned"), ("system", "lape"), ("user", "cgvst")])
def test_a_chat_model_in_another_placement(engine, task, placement, method):
    run = icl.amplify(
        engine, task, method=method, shots=2, placement=placement, **CELLS if method != "tuned" else {}
    )
    assert not any(SAID in note for note in run.notes)
    check_responses(run, engine, task, placement)


def test_distilled_learns_each_response_and_then_what_ends_it(base, engine, task, monkeypatch):
    taught = []
    monkeypatch.setattr(
        teaching,
        "_tuned_on",
        lambda _, __, rows, unlabelled: taught.append([x.target for x in rows]) or finders.Found(None),
    )
    # As in Gemma and Phi, whose templates end a turn with another token than EOS.
    monkeypatch.setattr(engine, "end_tokens", [0, *engine.end_tokens])
    for model, ending in ((base, "\n"), (engine, "<|im_end|>")):
        taught.clear()
        icl.amplify(model, replace(task, kind="open", labels=()), method="distilled", shots=2, test=1)
        said = [model.tokenizer.source.decode(each.tokens[each.predicted]) for each in taught[0]]
        assert len(said) == 14 and all(text.endswith(ending) and text.count(ending) == 1 for text in said)


def test_an_answer_ends_with_what_no_training_answer_holds(task):
    def with_answer(answer):
        return end_of_answer(replace(task, train=[icl.Example("a", (answer,))]))

    assert [with_answer(x) for x in ("a b", "a\nb", "a\n\nb")] == [
        "\n",
        "\n\n",
        f"\n\n{task.input_names[0]}:",
    ]


def test_decompose_takes_plain_text_and_says_so(base, engine, task):
    found = icl.compare(base, task, shots=2, seeds=[0])
    named = icl.compare(engine, task, shots=2, seeds=[0], placement="plain")
    assert found.responses == named.responses and found.config["placement"] == "plain"
    assert [any(SAID in note for note in run.notes) for run in (found, named)] == [True, False]


@pytest.mark.parametrize("experiment", [icl.amplify, icl.compare])
def test_a_chat_placement_is_refused(base, task, experiment):
    with pytest.raises(ArgumentError, match="no chat template, so it takes the placement plain, not system"):
        experiment(base, task, placement="system")


def test_a_study_of_a_base_model_and_a_chat_model(base, engine, tmp_path, no_charts, capsys):
    study = {
        "tasks": [str(write_task(tmp_path))],
        "models": [base.name, engine.name],
        "amplify": {"methods": ["random-fixed"], "test": 4},
        "decompose": {"seeds": [0], "settings": ["di"], "test": 4},
    }
    (tmp_path / "study.yaml").write_text(json.dumps(study))
    assert main(["run", str(tmp_path / "study.yaml"), "--out", str(tmp_path / "out"), "--json"]) == 0
    runs = json.loads(capsys.readouterr().out)["runs"]
    assert [run["placement"] for run in runs] == ["plain", "plain", "turns", "system"]
