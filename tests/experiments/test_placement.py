"""With no placement given, a local model's is chosen on training rows."""

from dataclasses import replace

import pytest
from scripted import Scripted, gold, numbered_task, script_engines

import icl_engine as icl

TASK, TRIAL = numbered_task(["yes", "no"], 40, 10), "Choosing the placement"


def shown(run):
    return " ".join(repr(run).split())


def follows_turns_alone(ask):
    return gold(TASK, ask.prompt) if len(ask.prompt) > 2 else "Text: more"


def test_turns_is_taken_where_it_is_clearly_better(engine, monkeypatch):
    asked = script_engines(monkeypatch, follows_turns_alone)
    run = icl.compare(engine, TASK, shots=2, seeds=0)
    assert run.config["placement"] == "turns" and run.results[1]["accuracy"] == 1 and not run.notes
    assert "Placement turns, as it beat system (100.0% against 0.0% on 24 training rows)" in shown(run)
    assert len(asked[TRIAL]) == 2 * 24


def test_the_trial_reads_no_test_text(engine, monkeypatch):
    asked = script_engines(monkeypatch, follows_turns_alone)
    with pytest.warns(UserWarning, match="10 training rows repeat a test text"):
        run = icl.compare(engine, replace(TASK, train=TASK.train + TASK.test), shots=2, seeds=0)
    assert run.repeated_rows == 10
    assert not [x for x in TASK.test for ask in asked[TRIAL] if x.text in str(ask.prompt)]


def test_the_winner_is_taken_however_small_its_lead_and_a_tie_keeps_system(engine, monkeypatch):
    def script(ask):
        slips = len(ask.prompt) == 2 and ask.name.startswith(("training example 1 ", "training example 2 "))
        return "?" if slips else gold(TASK, ask.prompt)

    script_engines(monkeypatch, script)
    run = icl.compare(engine, TASK, shots=2, seeds=0)
    assert "Placement turns, as it beat system (100.0% against 91.7%" in shown(run)
    script_engines(monkeypatch, lambda ask: gold(TASK, ask.prompt))
    assert "Placement system, as turns was not better" in shown(icl.compare(engine, TASK, shots=2, seeds=0))


def test_a_given_placement_stands_with_a_warning(engine, monkeypatch):
    asked = script_engines(monkeypatch, follows_turns_alone)
    with pytest.warns(
        UserWarning, match="icl random 2-shot, 100% of the responses hold no label.*--placement"
    ):
        run = icl.compare(engine, TASK, shots=2, seeds=0, placement="system")
    assert TRIAL not in asked and "Placement system" in shown(run) and "hold no label" in run.notes[0]


@pytest.mark.parametrize("options", [{"settings": "di"}, {"shots": 40}])
def test_with_no_demonstrations_or_no_row_to_spare_there_is_no_trial(engine, monkeypatch, options):
    script_engines(monkeypatch, lambda _: "yes")
    run = icl.compare(engine, TASK, seeds=0, **options)
    assert run.placement_trial is None and run.config["placement"] == "system"


def test_a_training_row_too_long_is_left_out_of_the_trial(engine):
    rows = (*TASK.train[:3], icl.Example("it " * engine.config.context, "yes"))
    assert icl.compare(engine, replace(TASK, train=rows), shots=1, seeds=0).placement_trial["rows"] < 4


def test_a_remote_model_pays_for_no_trial_and_is_warned_too():
    with pytest.warns(UserWarning, match="hold no label"):
        run = icl.compare(model := Scripted(lambda _: "Text: more"), TASK, shots=2, seeds=0)
    assert len(model.prompts) == 2 * 10 and "Placement system" in shown(run)
