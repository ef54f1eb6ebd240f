"""Ranking many labels by bounds, against scoring every label to its end."""

from dataclasses import replace

import numpy as np
import pytest
from families import SHORT_CONTEXT, make_family
from patching import random_patch
from scripted import numbered_task
from speakers import sentences

import icl_engine as icl
from icl_engine.choices import MANY_LABELS
from icl_engine.evaluation import condition
from icl_engine.execution.labels import LabelTokens
from icl_engine.execution.local import ranking
from icl_engine.execution.local.ranking import PROBABILITY_ERROR, LabelTree
from icl_engine.execution.opening import open_engine_session
from icl_engine.execution.session import Ask
from icl_engine.execution.store import open_store
from icl_engine.runtime import memory
from icl_engine.runtime.sampling import Decoding
from icl_engine.scoring.ranking import probabilities

pytestmark = pytest.mark.filterwarnings("ignore")
LABELS = tuple(dict.fromkeys(("yes", "NO", "m", "yes it is", "NOT", *sentences(MANY_LABELS, seed=3))))
RANKED = (0.0,) * len(LABELS)


def assert_ranked_alike(found, exact):
    assert np.allclose(np.sort(found)[:, -2:], np.sort(exact)[:, -2:], atol=1e-4)
    assert np.allclose(
        np.take_along_axis(exact, np.argsort(found)[:, -2:], 1), np.sort(exact)[:, -2:], atol=1e-4
    )
    assert np.abs(probabilities(found) - probabilities(exact)).max() <= PROBABILITY_ERROR


@pytest.mark.parametrize("seed", range(40))
def test_the_bounds_hold_for_any_model_and_offsets(monkeypatch, seed):
    """In some of these models nearly all of a prefix's probability goes on to a label, which is the worst case."""
    draw = np.random.default_rng(seed)
    own = ({(*draw.integers(3, size=draw.integers(1, 5)).tolist(), 9) for _ in range(2)} for _ in range(20))
    tree = LabelTree(LabelTokens(tuple(map(tuple, own))))
    true = np.zeros((8, len(tree.prefixes)))
    for node, children in tree.children.items():
        shares = draw.dirichlet([0.3] * len(children) + [[1e-3, 1, 30][seed % 3]], 8)[:, :-1]
        true[:, children] = true[:, [node]] + np.log(shares + 1e-30)

    def score(decoder, prompts, gains, tree, parents, logprobs):
        for index, node in parents:
            logprobs[index, tree.children[node]] = true[index, tree.children[node]]

    monkeypatch.setattr(ranking, "_score_children", score)
    readings = [np.zeros(20), draw.normal(size=20) * 4][seed % 2 : 1 + seed % 4]
    found = np.array(ranking.bounded_logprobs(None, [None] * 8, [], tree, readings))
    exact = tree.by_label(np.where(tree.is_whole, true[:, tree.node], -np.inf))
    assert not np.allclose(found, exact)
    for offsets in readings:
        assert_ranked_alike(found - offsets, exact - offsets)


def scores(engine, prompts, rankings, intervention=None):
    asks = [Ask("", x, Decoding(0), intervention, labels=LABELS, rankings=rankings) for x in prompts]
    engine.forget()
    before = engine.decoder.rows_computed
    with open_store(None) as store, open_engine_session(engine, store) as session:
        found = np.array([x.label_logprobs for x in session.answer(asks, "")])
    return found, engine.decoder.rows_computed - before


@pytest.mark.parametrize(
    "prompt", [lambda text: [{"role": "user", "content": text}], lambda text: f"{text}\nLabel:"]
)
@pytest.mark.parametrize("kind", ["mask", "patch"])
def test_the_two_best_are_exact_under_a_mask_or_a_patch(tiny_engine, prompt, kind):
    prompts, mask = (
        list(map(prompt, sentences(6))),
        icl.Mask(np.random.default_rng(0).uniform(0.5, 1.5, (3, 106))),
    )
    given = mask if kind == "mask" else random_patch(tiny_engine.config, 0)
    (exact, all_rows), (found, rows) = (scores(tiny_engine, prompts, x, given) for x in ((), (RANKED,)))
    assert_ranked_alike(found, exact)
    assert rows < all_rows
    assert not np.allclose(
        np.sort(exact)[:, -2:], np.sort(scores(tiny_engine, prompts, (RANKED,))[0])[:, -2:], atol=0.1
    )


def test_no_round_computes_a_prompt_again_where_memory_is_short(tiny, tiny_engine, monkeypatch):
    prompts = [f"{index} {text * 3}\nLabel:" for index, text in enumerate(sentences(30))]
    expected, rows = scores(tiny_engine, prompts, (RANKED,))
    monkeypatch.setattr(memory, "cache_slots", lambda _: 600)
    found, more_rows = scores(icl.Engine.load(tiny, "cpu"), prompts, (RANKED,))
    assert np.allclose(found, expected) and more_rows <= rows + 30


def test_labels_that_make_a_prompt_long_under_longrope(tmp_path):
    engine = icl.Engine.load(make_family(tmp_path, "phi3"), "cpu")
    prompts = ["1" * length + "\nLabel:" for length in range(SHORT_CONTEXT - 20, SHORT_CONTEXT)]
    assert_ranked_alike(scores(engine, prompts, (RANKED,))[0], scores(engine, prompts, ())[0])


@pytest.mark.parametrize("reading", [["ranked"], ["calibrated"], ["free", "ranked", "calibrated"]])
def test_a_run_has_the_winners_of_exact_ranking_in_fewer_rows(tiny_engine, monkeypatch, reading):
    task = numbered_task(LABELS, train=6, test=8)
    task = replace(
        task, test=tuple(replace(x, text=text) for x, text in zip(task.test, sentences(8), strict=True))
    )

    def run():
        tiny_engine.forget()
        before = tiny_engine.decoder.rows_computed
        found = icl.compare(
            tiny_engine, task, shots=2, seeds=0, reading=reading, placement="turns", max_new_tokens=3
        )
        assert any("within 0.01" in note for note in found.notes) == (len(LABELS) >= condition.MANY_LABELS)
        return found.responses, tiny_engine.decoder.rows_computed - before

    found, rows = run()
    monkeypatch.setattr(condition, "MANY_LABELS", 1000)
    exact, all_rows = run()
    assert rows < all_rows or "calibrated" in reading
    for own, other in zip(found, exact, strict=True):
        assert own["response"] == other["response"]
        for name in set(reading) - {"free"}:
            assert own[name]["label"] == other[name]["label"]
            assert own[name]["probabilities"] == pytest.approx(
                other[name]["probabilities"], abs=PROBABILITY_ERROR
            )
