"""Every experiment goes through one `evaluate`."""

from collections import Counter

import pytest
from scripted import gold, numbered_task, script_engines

import icl_engine as icl
from icl_engine.scoring.scorers import LabelScorer

pytestmark = pytest.mark.filterwarnings("ignore")
TASK = numbered_task(["yes", "no"], 12, 6)


def test_each_response_is_judged_once(engine, monkeypatch):
    script_engines(monkeypatch, lambda ask: gold(TASK, ask.prompt))
    judged, judge = Counter(), LabelScorer.judge
    monkeypatch.setattr(
        LabelScorer, "judge", lambda self, x, *rest: judged.update([x.text]) or judge(self, x, *rest)
    )
    run = icl.compare(engine, TASK, shots=[1, 2], seeds=[0, 1], placement="turns", reading=["free", "ranked"])
    assert judged == Counter(response["text"] for response in run.responses) and len(run.responses) == 30


@pytest.mark.parametrize("placement", ["turns", "system", "plain"])
def test_a_saved_condition_asks_what_the_run_asked(engine, monkeypatch, placement):
    asked = script_engines(monkeypatch, lambda ask: "yes")
    forms = {"template": "Q: {input}\nA: {answer}!", "label_words": "flipped", "placement": placement}
    settings = {"settings": ["di", "di+icl", "wrong-labels"], "demos": ["balanced", "bm25"]}
    run = icl.compare(engine, TASK, shots=3, seeds=1, **settings, **forms)
    first = [ask for ask in asked["Answering"] if ask.name.startswith("test example 0 ")]
    assert len(first) == 6
    for ask in first:
        assert run.prompt(TASK.test[0].text, ask.name.partition("), ")[2]) == ask.prompt
