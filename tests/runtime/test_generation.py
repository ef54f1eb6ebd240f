"""Greedy decoding and batching against transformers, which sees one prompt at a time."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from checkpoints import load_reference, make_checkpoint
from oracle import (
    branching_prompts,
    distance,
    edit_json,
    random_gains,
    random_tokens,
    reference_logits,
    reference_tokens,
)
from speakers import chat, chat_tokens, make_speaker, sentences
from transformers import AutoTokenizer

import icl_engine as icl
from icl_engine.errors import ArgumentError, MaskError, PromptError
from icl_engine.runtime import memory
from icl_engine.runtime.scheduling import scheduler

PROMPTS = branching_prompts()


def masks_for(engine, count):
    choices = [None, *(icl.Mask(random_gains(engine.config, seed)) for seed in (1, 2))]
    return [choices[i % 3] for i in range(count)]


def rows_for(engine, call):
    engine.forget()
    before = engine.decoder.rows_computed
    result = call()
    return engine.decoder.rows_computed - before, result


def distinct_prefixes(prompts):
    return len({tuple(prompt[: end + 1]) for prompt in prompts for end in range(len(prompt))})


@pytest.mark.parametrize("variant", [{}, {"model_type": "mistral", "sliding_window": 5}], ids=str)
def test_greedy_with_a_mask_for_each_prompt(tmp_path, variant):
    reference = load_reference(make_checkpoint(tmp_path, **variant))
    engines = [icl.Engine.load(tmp_path, "cpu", backend=name) for name in ("cpu-native", "reference")]
    prompts, masks = PROMPTS + PROMPTS[:2], masks_for(engines[0], 9)
    expected = [reference_tokens(reference, p, 9, m and m.gains) for p, m in zip(prompts, masks, strict=True)]
    assert expected[0] != expected[5] != expected[7] != expected[0]  # one prompt under each mask
    for engine in engines:
        made = engine.generate(prompts, 9, masks)
        assert [c.token_ids + [2] * (c.finish_reason == "stop") for c in made] == expected


def test_the_end_of_the_turn_is_left_out_and_finished_rows_leave(tmp_path):
    reference, engine = load_reference(make_speaker(tmp_path)), icl.Engine.load(tmp_path, "cpu")
    tokenizer, chats = AutoTokenizer.from_pretrained(tmp_path), [chat(text) for text in sentences(12)]
    prompts = [chat_tokens(tokenizer, each) for each in chats]
    expected = [reference_tokens(reference, prompt, 5) for prompt in prompts]
    rows, made = rows_for(engine, lambda: engine.generate(chats, 5))
    for completion, tokens in zip(made, expected, strict=True):
        kept = [token for token in tokens if token != tokenizer.eos_token_id]
        assert completion == icl.Completion(
            tokenizer.decode(kept), kept, "length" if kept == tokens else "stop"
        )
    assert {completion.finish_reason for completion in made} == {"stop", "length"}
    assert rows == distinct_prefixes(prompts) + sum(len(tokens) - 1 for tokens in expected)
    assert len(set(map(len, expected))) > 1


def test_a_prefix_is_computed_once_for_each_mask(tiny_engine):
    masks = masks_for(tiny_engine, 3)
    assert rows_for(tiny_engine, lambda: tiny_engine.next_token_logits(PROMPTS))[0] == distinct_prefixes(
        PROMPTS
    )
    rows, _ = rows_for(tiny_engine, lambda: tiny_engine.next_token_logits(PROMPTS * 3, masks * 7))
    assert rows == 3 * distinct_prefixes(PROMPTS)


def test_keys_and_values_never_serve_another_mask(tiny_engine, tiny_reference):
    mask = icl.Mask(torch.ones(3, 106))
    for seed in (1, 2):
        mask.gains[0] = random_gains(tiny_engine.config, seed)[0]  # the same object, changed between calls
        plain, masked = (reference_logits(tiny_reference, PROMPTS, gains) for gains in (None, mask.gains))
        assert distance(plain, masked) > 0.1
        assert distance(tiny_engine.next_token_logits(PROMPTS, mask), masked) < 1e-3
        assert distance(tiny_engine.next_token_logits(PROMPTS), plain) < 1e-3
        together = tiny_engine.next_token_logits(PROMPTS * 2, [None] * 7 + [mask] * 7)
        assert distance(together, torch.cat([plain, masked])) < 1e-3


@pytest.mark.parametrize(
    "sampling", [{}, {"temperature": 1.0, "top_k": 20, "top_p": 0.9, "seed": 3}], ids=str
)
def test_the_batch_and_the_budget_change_nothing(tiny, tiny_engine, monkeypatch, sampling):
    prompts = PROMPTS + [PROMPTS[0][:40] + random_tokens(4, seed) for seed in range(14)]
    masks = masks_for(tiny_engine, len(prompts))
    alone = [tiny_engine.generate([p], 6, m, **sampling)[0] for p, m in zip(prompts, masks, strict=True)]
    assert tiny_engine.generate(prompts, 6, masks, **sampling) == alone
    assert tiny_engine.generate(prompts[::-1], 6, masks[::-1], **sampling) == alone[::-1]

    budget = 64_000  # little more than the longest prompt
    monkeypatch.setattr(memory, "working_bytes", lambda _: budget)
    monkeypatch.setattr(memory, "step_rows", lambda _: 13)
    monkeypatch.setattr(scheduler, "MOST_SEQUENCES", 4)
    small = icl.Engine.load(tiny, "cpu")
    assert small.generate(prompts, 6, masks, **sampling) == alone
    assert (
        distance(small.next_token_logits(prompts, masks), tiny_engine.next_token_logits(prompts, masks))
        < 1e-3
    )
    assert small.decoder.cache.nbytes <= budget < tiny_engine.decoder.cache.nbytes


@pytest.mark.parametrize("backend", ["cpu-native", "torch", "reference"])
@pytest.mark.parametrize("patched", [False, True])
@pytest.mark.parametrize("sampling", [{}, {"temperature": 1.0, "top_p": 0.9}], ids=str)
def test_responses_that_join_move_and_wait_again_are_as_alone(tiny, monkeypatch, backend, patched, sampling):
    engine = icl.Engine.load(tiny, "cpu", backend=backend)
    engine.end_tokens, prefix = list(range(0, engine.config.vocab, 11)), random_tokens(9)
    prompts = [prefix + random_tokens(1 + seed % 4, seed) for seed in range(18)]
    masks, vector = masks_for(engine, len(prompts)), torch.linspace(-1, 1, engine.config.hidden)
    kinds = [None, *(icl.Patch(1, vector, mode="add", at=at) for at in ("last", "all") if patched)]
    patches = [kinds[i // 2 % len(kinds)] for i in range(len(prompts))]
    alone = [
        engine.generate([prompt], 25, mask, patch=patch, **sampling)[0]
        for prompt, mask, patch in zip(prompts, masks, patches, strict=True)
    ]
    assert len({len(each.token_ids) for each in alone}) > 5

    monkeypatch.setattr(memory, "cache_slots", lambda _: 70)
    monkeypatch.setattr(scheduler, "LEAST_PAGE", 2)
    monkeypatch.setattr(scheduler, "EXPECTED_TOKENS", 2)
    engine.decoder.release()
    engine.decoder.reserve(70)
    engine.decoder.cache.fill_(torch.nan)
    engine.decoder._budget, waited, preempt = 70, [], scheduler.Scheduler.preempt
    monkeypatch.setattr(
        scheduler.Scheduler, "preempt", lambda self, some: waited.extend(some) or preempt(self, some)
    )
    assert engine.generate(prompts, 25, masks, patch=patches, **sampling) == alone
    assert waited and engine.decoder.cache.shape[3] == 70


def test_threads_take_turns(tiny_engine):
    with ThreadPoolExecutor(4) as pool:
        made = list(pool.map(lambda prompt: tiny_engine.generate([prompt], 6)[0], PROMPTS))
    assert made == tiny_engine.generate(PROMPTS, 6)


def test_the_context(tiny, tiny_engine, tmp_path):
    edit_json(shutil.copytree(tiny, tmp_path / "model") / "config.json", max_position_embeddings=20)
    engine, tokens = icl.Engine.load(tmp_path / "model", "cpu"), random_tokens(21)
    with pytest.raises(PromptError, match=r"prompt 1: it has 21 tokens.*20"):
        engine.generate([[5], tokens])
    made = engine.generate([tokens[:20], tokens[:17]], 10**9)
    assert made == tiny_engine.generate([tokens[:20]], 1) + tiny_engine.generate([tokens[:17]], 4)
    assert {completion.finish_reason for completion in made} == {"length"}


def test_nothing_asked(tiny_engine):
    assert tiny_engine.generate([]) == [] and tiny_engine.next_token_logits([]).shape == (
        0,
        tiny_engine.config.vocab,
    )
    assert tiny_engine.generate([[5]], 0) == [icl.Completion("", [], "length")]


def test_ids_in_arrays(tiny_engine):
    expected = tiny_engine.generate([[5, 6], [7, 8]], 2)
    for prompts in (np.array([[5, 6], [7, 8]]), torch.tensor([[5, 6], [7, 8]]), ((5, np.int64(6)), (7, 8))):
        assert tiny_engine.generate(prompts, np.int64(2)) == expected


@pytest.mark.parametrize(
    ("prompts", "named"),
    [
        ("the film", "must be a list"),
        (None, "must be a list"),
        (chat("good"), "prompt 0"),
        ([5, 6], "prompt 0"),
        (["good", ""], "prompt 1.*empty"),
        ([[]], "empty"),
        ([[5, 1.5]], "token ids"),
        ([[5, -1]], "-1 is outside"),
        ([[2**40]], "outside the vocabulary"),
        ([[{"role": "user"}]], "role and content"),
        ([[{"role": "user", "content": None}]], "role and content"),
        (["\ud800"], "Unicode"),
        ([chat("\ud800")], "Unicode"),
        ([[{"role": "\ud800", "content": "good"}]], "Unicode"),
        ([chat("\ufdd0")], "reserved"),
    ],
    ids=ascii,
)
def test_bad_prompts(tiny_engine, prompts, named):
    for ask in (tiny_engine.generate, tiny_engine.next_token_logits):
        with pytest.raises(PromptError, match=named):
            ask(prompts)


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("max_new_tokens", [-1, 1.5, None, True]),
        ("temperature", [-1, float("nan"), float("inf"), None, "1"]),
        ("top_k", [-1, 0.5]),
        ("top_p", [0, 1.1, float("nan"), None]),
        ("seed", [-1, "a"]),
    ],
)
def test_bad_decoding(tiny_engine, name, values):
    for value in values:
        with pytest.raises(ArgumentError, match=name):
            tiny_engine.generate([[5]], **{name: value})


@pytest.mark.parametrize(
    ("mask", "named"),
    [([None] * 2, "2 masks for 1"), (torch.ones(3, 106), "not Tensor"), ("mask.safetensors", "not str")],
)
def test_bad_masks(tiny_engine, mask, named):
    with pytest.raises(MaskError, match=named):
        tiny_engine.generate([[5]], mask=mask)
