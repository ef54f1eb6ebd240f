"""The scheduler on a cache whose slots hold what a key depends on: its mask, its kind of RoPE and all its tokens."""

import random
from types import SimpleNamespace

import pytest
import torch

from icl_engine.model.step import indices
from icl_engine.runtime.interventions.gains import TopGains, gain_ids_by_layer, gain_table
from icl_engine.runtime.interventions.mask import ranks, top_count, top_gains
from icl_engine.runtime.scheduling import scheduler
from icl_engine.runtime.scheduling.request import Request
from icl_engine.runtime.scheduling.scheduler import Scheduler
from icl_engine.runtime.scheduling.tree import MaskedPrompt


class Model:
    def __init__(self, budget, long_from=10**9):
        self.budget, self.slots, self.rows, self.batches = budget, [], 0, []
        config = SimpleNamespace(layers=1, neurons=1, context=10**6, is_long=lambda n: n >= long_from)
        self.ops = SimpleNamespace(config=config)

    def reserve(self, slots):
        self.slots = [None] * slots

    def move(self, sources, first):
        assert first + len(sources) <= len(self.slots)
        self.slots[first : first + len(sources)] = [self.slots[slot] for slot in sources]

    def compute(self, step, used, cached_rows=0):
        for row in range(cached_rows, len(step.tokens)):
            position, own = step.positions[row], (used[step.gain_rows[row]], step.long)
            keys = sorted(
                (first + i, slot + i)
                for slot, length, first, begin, end in step.spans.tolist()
                if begin <= row < end
                for i in range(min(length, position + 1 - first))
            )
            assert [at for at, _ in keys] == list(range(position + 1)) and keys[-1][1] == step.slots[row]
            for _, slot in keys[:-1]:
                own += self.slots[slot][-1:]
                assert self.slots[slot] == own
            self.slots[step.slots[row]] = (*own, step.tokens[row])
            self.rows += 1

    def generate(self, prompts, lengths, limit):
        """Every response is checked, token by token, to have read its own prompt and nothing else."""
        gains = [torch.full((1, 1), 2.0 + row) for row in range(3)]
        plan = Scheduler(self.ops, self, gains, limit)
        plan.add(requests := [Request(index, prompt) for index, prompt in enumerate(prompts)])
        while plan.has_work:
            if prefill := plan.admit():
                self.compute(prefill.step, prefill.wave.used, prefill.cached_rows)
                batch, slots = prefill.wave.requests, prefill.step.slots[prefill.wave.tree.last_rows]
            elif decode := plan.next_step():
                self.compute(decode.step, decode.wave.used)
                batch, slots = plan.running, decode.step.slots
                self.batches.append(len(batch))
            else:
                continue
            assert len(plan.running) <= scheduler.MOST_SEQUENCES
            for request, slot in zip(batch, slots, strict=True):
                tokens = (*prompts[request.index].tokens, *request.generated)
                assert self.slots[slot] == (
                    prompts[request.index].gain_row,
                    self.ops.config.is_long(len(tokens)),
                    *tokens,
                )
                request.generated.append(hash(self.slots[slot]) % 1000)
            plan.finish({request for request in batch if len(request.generated) == lengths[request.index]})
        assert [len(request.generated) for request in requests] == lengths


def test_every_token_reads_its_own_sequence_however_little_room_there_is(monkeypatch):
    for seed in range(300):
        draw = random.Random(seed)
        for name, most in (("MOST_SEQUENCES", 9), ("LEAST_PAGE", 4), ("EXPECTED_TOKENS", 6)):
            monkeypatch.setattr(scheduler, name, draw.randint(1, most))
        prompts = [
            MaskedPrompt(draw.randrange(1 + seed % 3), indices(draw.choices([1, 1, 2], k=draw.randint(1, 8))))
            for _ in range(draw.randint(1, 14))
        ]
        limit, model = draw.randint(1, 20), Model(draw.randint(1, 70), draw.choice([10**9, 10**9, 6, 12]))
        model.generate(prompts, [draw.choice([1, limit, draw.randint(1, limit)]) for _ in prompts], limit)
        assert len(model.slots) <= max(model.budget, 8 + 2 * limit)


def sharing(count, prefix=20):
    return [MaskedPrompt(0, indices([7] * prefix + [index])) for index in range(count)]


def test_a_high_limit_costs_short_answers_nothing():
    low, high = Model(8000), Model(8000)
    low.generate(sharing(48), [2] * 48, 20)
    high.generate(sharing(48), [2] * 48, 4096)
    assert (high.rows, high.batches) == (low.rows, low.batches) == (20 + 2 * 48, [48])


def test_waiting_prompts_join_long_responses(monkeypatch):
    monkeypatch.setattr(scheduler, "MOST_SEQUENCES", 16)
    model = Model(10_000)
    model.generate(sharing(78), [60 if index % 13 == 0 else 2 for index in range(78)], 1024)
    assert len(model.batches) < 70 and model.batches.count(6) > 45


def test_a_prefix_is_computed_once_for_all_waves():
    model = Model(30)
    model.generate(sharing(50), [1] * 50, 1)
    assert model.rows == 20 + 50


def test_once_memory_has_run_out_fewer_prompts_start(monkeypatch):
    monkeypatch.setattr(scheduler, "EXPECTED_TOKENS", 8)
    monkeypatch.setattr(scheduler, "LEAST_PAGE", 2)
    model = Model(400)
    model.generate(sharing(100, prefix=1), [40] * 100, 40)
    assert model.rows < 1.2 * 100 * 41


@pytest.mark.parametrize("layers", [None, [2, 3]])
def test_a_searchs_masks_are_those_of_its_cells(layers):
    ranked = ranks(torch.rand(4, 11, generator=torch.Generator().manual_seed(0)), layers)
    cells = [(p, alpha) for p in (0, 0.05, 0.1, 0.5, 1) for alpha in (1, 1.1, 2.5)]
    top = TopGains(ranked, [top_count(ranked, p) for p, _ in cells], [float(alpha) for _, alpha in cells])
    plain, used = [top_gains(ranked, *cell) for cell in cells], [1, 4, 5, 10, 14]
    assert gain_table(top, used, "cpu").equal(gain_table(plain, used, "cpu"))
    assert (gain_ids_by_layer(top, 4, 11) == gain_ids_by_layer(plain, 4, 11)).all()


@pytest.mark.parametrize("limit", [1, 20])
def test_the_cache_is_as_large_as_the_call_can_use(limit):
    def slots(count):
        model = Model(10**6)
        model.generate(sharing(count), [min(limit, 2)] * count, limit)
        return len(model.slots)

    assert slots(256) <= slots(257) == slots(1000) <= 2 * slots(256) < 20_000


def test_long_prompts_after_short_ones_still_fill_the_batch(monkeypatch):
    monkeypatch.setattr(scheduler, "MOST_SEQUENCES", 8)
    prompts = [MaskedPrompt(0, indices([index] * (1 if index < 16 else 60))) for index in range(48)]
    model = Model(10**6)
    model.generate(prompts, [2 + index % 5 for index in range(48)], 6)
    assert len(model.slots) < 2000 and min(model.batches[:-4]) >= 6
