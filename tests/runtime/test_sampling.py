"""Draws against the distribution that transformers' own processors give."""

import pytest
import torch
from oracle import reference_logits
from scipy.stats import chisquare
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from icl_engine.model.backends import draws
from icl_engine.model.backends.draws import Sampling
from icl_engine.model.step import indices
from icl_engine.runtime.sampling import Decoding

LOGITS = torch.randn(1, 23, generator=torch.Generator().manual_seed(0))


def shares(logits, temperature, top_k=0, top_p=1.0):
    logits = TemperatureLogitsWarper(temperature)(None, logits)
    logits = TopKLogitsWarper(top_k)(None, logits) if top_k else logits
    return TopPLogitsWarper(top_p)(None, logits)[0].double().softmax(-1)


def assert_drawn_from(tokens, expected):
    counts, possible = torch.bincount(tokens, minlength=len(expected)), expected > 0
    assert (counts > 0).equal(possible)
    assert chisquare(counts[possible], expected[possible] * len(tokens)).pvalue > 1e-4


@pytest.fixture(scope="module")
def streams():
    return torch.tensor([Decoding(seed=i % 100).noise_offset(indices([i // 100])) for i in range(20_000)])


@pytest.mark.parametrize(
    "settings", [(1.0,), (2.5,), (0.7, 5), (1.0, 99), (1.0, 0, 0.6), (3.0, 0, 0.6), (0.8, 8, 0.75)], ids=str
)
def test_the_distribution(tiny_engine, streams, settings):
    drawn = tiny_engine.ops.draw(LOGITS.repeat(len(streams), 1), Sampling(*settings), streams)
    assert_drawn_from(drawn, shares(LOGITS, *settings))


def test_one_steps_draw_says_nothing_of_the_next(tiny_engine, streams):
    logits = torch.zeros(len(streams), 7)
    first, second = (tiny_engine.ops.draw(logits, Sampling(1.0), streams + 7 * step) for step in (0, 1))
    assert_drawn_from(7 * first + second, torch.full((49,), 1 / 49, dtype=torch.float64))


def test_the_engine_draws_by_seed(tiny_engine, tiny_reference):
    settings = {"temperature": 0.5, "top_k": 6, "top_p": 0.8}
    drawn = [tiny_engine.generate([[5, 6]], 1, seed=seed, **settings)[0].token_ids[0] for seed in range(150)]
    assert_drawn_from(torch.tensor(drawn), shares(reference_logits(tiny_reference, [[5, 6]]), **settings))


def test_prompts_and_steps_do_not_share_their_noise(tiny_engine):
    made = tiny_engine.generate([[5], [6]], 8, temperature=1e6)  # the logits count for nothing
    assert len({token for completion in made for token in completion.token_ids}) > 12


@pytest.mark.parametrize("settings", [{"temperature": 1e-40}, {"top_k": 1}, {"top_p": 1e-9}], ids=str)
def test_the_limits_are_greedy(tiny_engine, settings):
    assert tiny_engine.generate([[5]], 6, **{"temperature": 2.0} | settings) == tiny_engine.generate([[5]], 6)


@pytest.mark.parametrize("sampling", [Sampling(1.0), Sampling(0.7, 5, 0.9)])
def test_drawing_a_few_rows_at_a_time_gives_the_same_tokens(sampling, monkeypatch):
    logits, counters = torch.randn(37, 50, generator=torch.Generator().manual_seed(0)), torch.arange(37) * 50
    together = draws.draw(logits, sampling, counters)
    monkeypatch.setattr(draws, "DRAW_BYTES", 7000)
    assert draws.draw(logits, sampling, counters).equal(together) and len(together.unique()) > 10
