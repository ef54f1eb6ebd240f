"""The grid against full greedy decoding in transformers, and the searches against a table of outcomes."""

from itertools import product

import numpy as np
import pytest
import torch
from checkpoints import load_reference
from oracle import random_gains
from speakers import chat, make_speaker, matches, reference_responses, sentences, top_gains
from transformers import AutoTokenizer

import icl_engine as icl
from icl_engine.errors import ArgumentError, MaskError
from icl_engine.methods.search.trials import Trials
from icl_engine.runtime import memory

PS, ALPHAS = (0.05, 0.3, 0.5), (1.1, 1.6, 2.5)
CHATS = [chat(text) for text in sentences(30)]
SCORES = torch.rand(3, 106, generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def speaker(tmp_path_factory):
    return make_speaker(tmp_path_factory.mktemp("speaker"))


def decode_cells(folder, model, chats, scores, ps, alphas, count=20):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    return {
        cell: reference_responses(model, tokenizer, chats, top_gains(scores, *cell), count)
        for cell in product(ps, alphas)
    }


def expected_cells(responses, answers):
    accepted = [[answer] if isinstance(answer, str) else answer for answer in answers]
    return [(*cell, sum(map(matches, texts, accepted)) / len(texts)) for cell, texts in responses.items()]


@pytest.fixture(scope="module")
def responses(speaker):
    return decode_cells(speaker, load_reference(speaker), CHATS, SCORES, PS, ALPHAS)


def test_the_responses_hold_the_hard_cases(responses):
    said = {text for texts in responses.values() for text in texts}
    yes = {text for text in said if matches(text, ["yes"])}
    assert any(text.endswith(" ") for text in yes) and any(text.startswith(" ") for text in yes)
    assert any("." in text for text in yes) and "NO。" in said
    assert any(matches(text, ["É"]) for text in said)
    assert any(text.startswith("NO\n") and not matches(text, ["no"]) for text in said)


@pytest.mark.parametrize("backend", ["cpu-native", "torch", "reference"])
def test_accuracies_equal_full_decoding(speaker, responses, backend, monkeypatch):
    engine, by_cell = icl.Engine.load(speaker, "cpu", backend=backend), list(responses.values())
    said = [by_cell[i % len(by_cell)][i].strip() or "yes" for i in range(len(CHATS))]
    cases = [["Yes!"] * 30, ["no"] * 30, [("É", "éno", "no\nm")] * 30, [("ye", "yess", "n", "m")] * 30, said]
    for answers in cases if backend == "cpu-native" else cases[-1:]:
        expected = expected_cells(responses, answers)
        best = max(expected, key=lambda cell: cell[2])
        assert len({cell[2] for cell in expected}) > 1
        full = icl.grid_search(engine, CHATS, answers, SCORES, PS, ALPHAS, "full")
        assert (full.cells, full.best, full.trials) == (expected, best, 270)
        exact = icl.grid_search(engine, CHATS, answers, SCORES, PS, ALPHAS)
        assert exact.best == best
        assert all(cell.accuracy is None or cell in expected for cell in exact.cells)
    monkeypatch.setattr(memory, "working_bytes", lambda _: 60_000)
    small = icl.Engine.load(speaker, "cpu", backend=backend)
    assert icl.grid_search(small, CHATS, said, SCORES, PS[:1], ALPHAS, "full").cells == expected[:3]


@pytest.mark.parametrize("count", [1, 2, 3])
def test_a_response_cut_at_the_limit_is_judged_as_it_stands(speaker, count):
    responses = decode_cells(speaker, load_reference(speaker), CHATS, SCORES, PS[-1:], ALPHAS, count)
    answers, engine = [("y", "no", "é", "yes")] * 30, icl.Engine.load(speaker, "cpu")
    grid = icl.grid_search(engine, CHATS, answers, SCORES, PS[-1:], ALPHAS, "full", max_new_tokens=count)
    assert grid.cells == expected_cells(responses, answers) and grid.best


def test_a_wrong_answer_stops_at_once_and_all_wrong_has_no_winner(speaker):
    engine = icl.Engine.load(speaker, "cpu")
    grid = icl.grid_search(engine, CHATS, ["perhaps"] * 30, SCORES, PS, ALPHAS, "full")
    assert grid.best is None and [cell.accuracy for cell in grid.cells] == [0] * 9
    assert engine.decoder.outputs_computed < 2.5 * 270  # a space or half a character may come first


def test_smollm2(smol_engine, smol_reference):
    chats = [
        chat(f"{question} Answer in one word.", "What colour is grass?", "Green.", system="Be brief.")
        for question in ("What colour is snow?", "What colour is coal?", "What is two plus two?")
    ]
    answers, scores = ["white", ["black", "brown"], ["four", "4"]], random_gains(smol_engine.config)
    grid = (0.05,), (1.0, 2.5)
    responses = decode_cells(smol_engine.checkpoint.folder, smol_reference, chats, scores, *grid, 5)
    found = icl.grid_search(smol_engine, chats, answers, scores, *grid, "full", max_new_tokens=5)
    assert found.cells == expected_cells(responses, answers) and found.best


@pytest.fixture
def search_table(tiny_engine, monkeypatch):
    """Search where `table` [ps, alphas, prompts] says which trials are right."""

    def search(table, name, lengths=None):
        flat, tried = table.reshape(-1, table.shape[2]), set()

        def run(self, wanted, *_, **__):
            pairs = [(int(cell), int(prompt)) for cell, prompts in wanted.items() for prompt in prompts]
            assert pairs and not tried & set(pairs)
            tried.update(pairs)
            for pair in pairs:
                self.outcomes[pair] = flat[pair]

        monkeypatch.setattr(Trials, "run", run)
        lengths = [3] * table.shape[2] if lengths is None else lengths
        prompts = [[5] * 4 + [6 + i] * length for i, length in enumerate(lengths)]
        ps, alphas = np.arange(1, table.shape[0] + 1) / 20, 1 + np.arange(table.shape[1]) / 10
        grid = icl.grid_search(tiny_engine, prompts, ["a"] * len(prompts), SCORES, ps, alphas, name)
        assert [cell[:2] for cell in grid.cells] == list(product(ps, alphas))
        assert all(c.accuracy in (None, row.mean()) for c, row in zip(grid.cells, flat, strict=True))
        assert grid.trials == len(tried)
        return grid

    return search


def tables(count):
    """Noise, near-zero, near-one and equal cells, so that ties are common."""
    generator = np.random.default_rng(0)
    for number in range(count):
        shape = (*generator.integers(1, 6, 2), generator.choice([1, 2, 5, 17, 48]))
        table = (
            generator.random(shape) < (0, 0.02, 0.5, 0.97, 1, generator.random((*shape[:2], 1)))[number % 6]
        )
        if number % 5 == 0:
            table = generator.permuted(np.broadcast_to(table[0, 0], shape), axis=2)
        yield table, generator.integers(1, 30, shape[2])


def test_exact_has_the_winner_of_full(search_table):
    for table, lengths in tables(300):
        right = table.sum(2).ravel().tolist()
        full, exact = (search_table(table, name, lengths) for name in ("full", "exact"))
        assert full.best == (full.cells[right.index(max(right))] if max(right) else None)
        assert exact.best == full.best and exact.loss_bound == full.loss_bound == 0
        assert None not in [cell.accuracy for cell in full.cells]


def test_race_gives_a_fully_scored_winner_and_a_bound_that_holds(search_table):
    beyond = 0
    for table, lengths in tables(200):
        grid = search_table(table, "race", lengths)
        scored = [cell.accuracy for cell in grid.cells if cell.accuracy is not None]
        assert (grid.best.accuracy if grid.best else 0) == max(scored)
        assert 0 <= grid.loss_bound <= 1 - max(scored) + 1e-9
        beyond += table.mean(2).max() - max(scored) > grid.loss_bound + 1e-9
    assert beyond <= 10  # it is a 95% bound


def test_race_has_a_winner_once_any_cell_was_right(search_table):
    table = np.zeros((5, 5, 48), bool)
    table[2, 2, np.random.default_rng(0).permutation(48)[0]] = True  # on the first prompt that is tried
    assert search_table(table, "race").best == search_table(table, "full").best


def test_the_quick_searches_run_fewer_trials(search_table):
    rows, columns = np.ogrid[:10, :15]
    rates = 0.9 * np.exp(-((rows - 6) ** 2 + (columns - 4) ** 2) / 12)
    table = np.random.default_rng(0).random(96) < rates[..., None]
    full, exact, race = (search_table(table, name) for name in ("full", "exact", "race"))
    assert full.best == exact.best == race.best
    assert max(race.trials, exact.trials) < full.trials / 3


def test_the_default_grid_is_the_papers(tiny_engine):
    cells = icl.grid_search(tiny_engine, [[5]], ["a"], SCORES).cells
    assert [cell[:2] for cell in cells] == [(p / 100, a / 10) for p in range(5, 51, 5) for a in range(11, 26)]


@pytest.mark.parametrize(
    ("given", "error", "named"),
    [
        ({"search": "quick"}, ArgumentError, "search"),
        ({"prompts": [], "answers": []}, ArgumentError, "at least one prompt"),
        ({"answers": ["a", "b"]}, ArgumentError, "1 prompts"),
        ({"answers": [[]]}, ArgumentError, "answer 0"),
        ({"answers": [1]}, ArgumentError, "answer 0"),
        ({"ps": []}, ArgumentError, "empty"),
        ({"ps": 0.25}, ArgumentError, "ps"),
        ({"alphas": ["big"]}, ArgumentError, "alphas"),
        ({"ps": [25]}, MaskError, "fraction"),
        ({"alphas": [float("nan")]}, MaskError, "alpha"),
        ({"scores": SCORES.T}, MaskError, r"\[106, 3\].*\[3, 106\]"),
        ({"scores": SCORES / 0}, MaskError, "infinite"),
        ({"max_new_tokens": 0}, ArgumentError, "max_new_tokens"),
    ],
)
def test_bad_input(tiny_engine, given, error, named):
    with pytest.raises(error, match=named):
        icl.grid_search(tiny_engine, **{"prompts": [[5]], "answers": ["a"], "scores": SCORES} | given)
