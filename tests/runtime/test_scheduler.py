"""The scheduler on a cache whose slots hold what a key depends on: its mask, its kind of RoPE and all its tokens."""

import random
from types import SimpleNamespace

import pytest
import torch

from icl_engine.model.step import POSITION, indices
from icl_engine.runtime.interventions.gains import TopGains, gain_ids_by_layer, gain_table
from icl_engine.runtime.interventions.mask import ranks, top_count, top_gains
from icl_engine.runtime.scheduling import scheduler
from icl_engine.runtime.scheduling.prefixes import PrefixCache
from icl_engine.runtime.scheduling.request import Request
from icl_engine.runtime.scheduling.reuse import fill_borrowed
from icl_engine.runtime.scheduling.scheduler import Scheduler
from icl_engine.runtime.scheduling.tree import MaskedPrompt, Reused
from icl_engine.runtime.scheduling.waves import Call


def keys_of(prompt, generated, long):
    """What each token's slot must hold. A reused token has its source's key, with the distance that it was moved."""
    keys = []
    for position, token in enumerate([*prompt.tokens.tolist(), *generated]):
        if piece := next((x for x in prompt.reused if 0 <= position - x.position < x.length), None):
            source = keys_of(MaskedPrompt(prompt.gain_row, piece.source_tokens), [], long)
            keys.append(hash((source[piece.start + position - piece.position], piece.position - piece.start)))
        else:
            keys.append(hash((prompt.gain_row, long, *keys, token)))
    return keys


class Model:
    def __init__(self, budget, long_from=10**9):
        self.budget, self.rows, self.batches, self.spans = budget, 0, [], []
        config = SimpleNamespace(layers=1, neurons=1, context=10**6, is_long=lambda n: n >= long_from)
        self.ops = SimpleNamespace(config=config)
        self.release()

    @property
    def capacity(self):
        return len(self.slots)

    def release(self):
        self.slots, self.prefixes = [], PrefixCache()

    def reserve(self, slots):
        self.slots += [None] * (slots - len(self.slots))

    def move(self, sources, targets, distances):
        for source, target, distance in zip(sources, targets, distances.tolist(), strict=True):
            self.slots[target] = hash((self.slots[source], distance))

    def compute(self, step, used, rows):
        for row in rows:
            position = step.positions[row]
            keys = sorted(
                (first + i, slot + i)
                for slot, length, first, begin, end in step.spans.tolist()
                if begin <= row < end
                for i in range(min(length, position + 1 - first))
            )
            assert [at for at, _ in keys] == list(range(position + 1)) and keys[-1][1] == step.slots[row]
            read = (self.slots[slot] for _, slot in keys[:-1])
            self.slots[step.slots[row]] = hash(
                (used[step.gain_rows[row]], step.long, *read, int(step.tokens[row]))
            )
            self.rows += 1

    def prefill(self, prefill):
        fill_borrowed(prefill, self.prefill, self.move)
        self.compute(prefill.step, prefill.wave.used, prefill.rows)
        prefill.keep()

    def generate(self, prompts, lengths, limit):
        """Every response is checked, token by token, to have read its own prompt and nothing else."""
        gains = [torch.full((1, 1), 2.0 + row) for row in range(3)]
        requests = [Request(index, prompt) for index, prompt in enumerate(prompts)]
        plan = Scheduler(Call(self.ops, gains), self, requests, limit)
        while plan.has_work:
            if prefill := plan.admit():
                self.prefill(prefill)
                batch, slots = prefill.wave.requests, prefill.step.slots[prefill.wave.tree.last_rows]
            elif decode := plan.next_step():
                self.compute(decode.step, decode.wave.used, range(len(decode.places)))
                batch, slots = plan.running, decode.step.slots
                self.batches.append(len(batch))
                self.spans.append(decode.step.spans)
            else:
                continue
            assert len(plan.running) <= scheduler.MOST_SEQUENCES
            for request, slot in zip(batch, slots, strict=True):
                expected = keys_of(request.prompt, request.generated, self.ops.config.is_long(request.length))
                assert self.slots[slot] == expected[-1]
                request.generated.append(self.slots[slot] % 3)
            plan.finish({request for request in batch if len(request.generated) == lengths[request.index]})
        assert [len(request.generated) for request in requests] == lengths


def reusing(*demonstrations, query, gain_row=0):
    """Each demonstration is a context and its own tokens. Every text opens with the token 1."""
    tokens, pieces = [1], []
    for context, own in demonstrations:
        pieces.append(Reused(len(tokens), len(own), indices([1, *context, *own]).tobytes(), 1 + len(context)))
        tokens += own
    return MaskedPrompt(gain_row, indices([*tokens, *query]), reused=tuple(pieces))


def test_every_token_reads_its_own_sequence_however_little_room_there_is(monkeypatch):
    for seed in range(300):
        draw = random.Random(seed)
        for name, most in (("MOST_SEQUENCES", 9), ("LEAST_PAGE", 4), ("EXPECTED_TOKENS", 6)):
            monkeypatch.setattr(scheduler, name, draw.randint(1, most))

        def text(least, most, draw=draw):
            return draw.choices([1, 1, 2], k=draw.randint(least, most))

        long_from = draw.choice([10**9, 10**9, 6, 12])
        model, pool = Model(draw.randint(1, 140), long_from), [(text(0, 2), text(1, 3)) for _ in range(4)]
        for _ in range(3):
            prompts = [
                reusing(*draw.sample(pool, 2), query=text(1, 1), gain_row=row)
                if long_from > 100 and draw.random() < seed % 2 / 2
                else MaskedPrompt(row, indices(text(1, 8)))
                for row in draw.choices(range(1 + seed % 3), k=draw.randint(1, 14))
            ]
            limit = draw.randint(1, 20)
            model.generate(prompts, [draw.choice([1, limit, draw.randint(1, limit)]) for _ in prompts], limit)
        assert model.capacity <= max(model.budget, 8 + 6 + 2 * 20)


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


def test_a_prefix_that_fills_the_budget_leaves_its_queries_room_to_run_together():
    model = Model(320)
    model.generate(sharing(40, prefix=400), [2] * 40, 2)
    assert model.rows == 400 + 2 * 40 and min(model.batches) >= 20 and model.capacity < 450


def test_waves_that_decode_together_hold_and_read_their_prefix_once(monkeypatch):
    monkeypatch.setattr(scheduler, "MOST_SEQUENCES", 8)
    model = Model(300)
    model.generate(sharing(20, prefix=200), [2 + index % 7 for index in range(20)], 9)
    assert min(model.batches[:8]) >= 6
    for spans, batch in zip(model.spans, model.batches, strict=True):
        assert spans[spans[:, POSITION] == 0].tolist() == [[0, 200, 0, 0, batch]]


def rows_for(model, *prompts):
    before = model.rows
    model.generate(prompts, [1] * len(prompts), 1)
    return model.rows - before


def test_what_was_read_least_lately_gives_way_from_its_end():
    model = Model(256)
    first, second, third = (MaskedPrompt(0, indices([token] * 100)) for token in (1, 2, 3))
    assert [rows_for(model, x) for x in (first, second, first, third, first)] == [100, 100, 1, 100, 1]
    assert rows_for(model, second) == 3 * 100 - 256 + 256 // 16 and model.capacity == 256


def test_a_long_prompt_gets_long_runs_of_slots_after_many_short_ones():
    model, draw = Model(2048), random.Random(0)
    model.compute = lambda *_: None

    def prefill(length):
        prompt = MaskedPrompt(0, indices([0, *draw.choices(range(50), k=length)]))
        (only,) = Scheduler(Call(model.ops, [None]), model, [Request(0, prompt)]).prefills()
        only.keep()
        return only

    for _ in range(1500):
        prefill(draw.randint(5, 40))
    assert len(prefill(800).step.spans) < 800 / 16


@pytest.mark.parametrize(("budget", "fits"), [(480, True), (200, False)])
def test_an_encoding_outlasts_the_prompts_that_read_it_and_goes_once_the_pool_does_not_fit(budget, fits):
    model, draw = Model(budget), random.Random(0)
    pool = [([50 + index] * 20, [10 + index] * 10) for index in range(24)]
    for call in range(10):
        rows_for(model, *(reusing(*draw.sample(pool, 3), query=[100 * call + i]) for i in range(20)))
    assert (model.rows == 2 + 24 * 30 + 200) == fits and model.capacity == budget
    assert (
        rows_for(model, reusing(pool[0], query=[7])) <= 32
        and rows_for(model, reusing(pool[0], query=[8])) == 1
    )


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

    assert slots(256) <= slots(257) <= slots(1000) <= 4 * slots(256) < 40_000


def test_long_prompts_after_short_ones_still_fill_the_batch(monkeypatch):
    monkeypatch.setattr(scheduler, "MOST_SEQUENCES", 8)
    prompts = [MaskedPrompt(0, indices([index] * (1 if index < 16 else 60))) for index in range(48)]
    model = Model(10**6)
    model.generate(prompts, [2 + index % 5 for index in range(48)], 6)
    assert len(model.slots) < 5000 and min(model.batches[:-4]) >= 6
