"""Prefixes that are kept between calls: what they save, and that they never change an answer."""

import random
import sys
from contextlib import contextmanager, suppress

import pytest
import torch
from families import make_family
from oracle import distance, random_gains, random_tokens, reference_logits
from patching import SITES, random_patch
from speakers import chat

import icl_engine as icl
from icl_engine.model.step import indices
from icl_engine.runtime import memory
from icl_engine.runtime.interventions.gains import TopGains
from icl_engine.runtime.interventions.mask import ranks
from icl_engine.runtime.sampling import Decoding
from icl_engine.runtime.scheduling.passes import Draft
from icl_engine.runtime.scheduling.tree import MaskedPrompt

PREFIX = random_tokens(60)


def rows_for(engine, call, *arguments, **options):
    before = engine.decoder.rows_computed
    call(*arguments, **options)
    return engine.decoder.rows_computed - before


@pytest.mark.parametrize("backend", ["cpu-native", "torch", "reference"])
def test_the_next_call_computes_only_what_is_new(tiny, tiny_reference, backend):
    engine = icl.Engine.load(tiny, "cpu", backend=backend)
    assert rows_for(engine, engine.next_token_logits, [[*PREFIX, 5, 6]]) == 62
    assert rows_for(engine, engine.generate, [[*PREFIX, 7, 8]], 1) == 2
    assert rows_for(engine, engine.loglikelihood, [[*PREFIX, 7, 8]], [[9, 10]]) == 2
    assert rows_for(engine, engine.activations, [PREFIX[:30], PREFIX]) == 2
    prompts = [PREFIX[:30], [*PREFIX, 7, 9]]
    assert distance(engine.next_token_logits(prompts), reference_logits(tiny_reference, prompts)) < 1e-3
    engine.forget()
    assert engine.decoder.cache is None and rows_for(engine, engine.next_token_logits, [PREFIX]) == 60


def test_masks_and_patches_keep_prefixes_by_their_values(tiny_engine):
    def rows(**options):
        return rows_for(tiny_engine, tiny_engine.next_token_logits, [PREFIX], **options)

    config = tiny_engine.config
    mask, patch = icl.Mask(random_gains(config)), random_patch(config, 0, at="all")
    assert [rows(), rows(mask=mask), rows(patch=patch), rows(mask=mask, patch=patch)] == [60] * 4
    assert [
        rows(),
        rows(mask=icl.Mask(random_gains(config))),
        rows(patch=random_patch(config, 0, at="all")),
    ] == [1] * 3
    assert rows(patch=random_patch(config, 0)) == 1
    mask.gains.numpy()[0, 0] += 1  # torch does not notice this change
    patch.vector[0] += 1
    assert [rows(mask=mask), rows(patch=patch)] == [60, 60]


def test_a_searchs_cells_keep_prefixes_by_their_ranking(tiny_engine):
    def rows(seed, count, alpha):
        gains = TopGains(ranks(random_gains(tiny_engine.config, seed), None), [count], [alpha])
        with tiny_engine.computing() as decoder:
            return rows_for(tiny_engine, decoder.next_logits, [MaskedPrompt(0, indices(PREFIX))], gains)

    assert [rows(0, 9, 2.0), rows(0, 9, 2.0), rows(1, 9, 2.0), rows(0, 8, 2.0), rows(0, 9, 3.0)] == [
        60,
        1,
        60,
        60,
        60,
    ]


def test_keys_from_a_draft_and_from_the_model_never_serve_each_other(tiny):
    def logits(engine, prompt, drafted):
        seen = []
        with engine.computing("int8") as cheap, engine.computing() as decoder:
            given = [MaskedPrompt(0, indices(prompt))], [None], Decoding(1), lambda *_: False
            draft = Draft(cheap.model, 4) if drafted else None
            decoder.generate(*given, on_logits=lambda _, x: seen.append(x), draft=draft)
        return seen[0]

    engine, fresh = icl.Engine.load(tiny, "cpu"), icl.Engine.load(tiny, "cpu")
    for length, drafted in [(40, True), (60, True), (50, False), (30, True), (60, False), (60, True)]:
        fresh.forget()
        assert logits(engine, PREFIX[:length], drafted).equal(logits(fresh, PREFIX[:length], drafted))
    assert not logits(engine, PREFIX, True).equal(logits(engine, PREFIX, False))


def test_scoring_takes_the_memory_of_kept_prefixes(tiny_engine):
    tiny_engine.generate([PREFIX], 1)
    icl.neuron_scores(tiny_engine, [chat("good"), chat("bad")], "final-word")
    assert (
        tiny_engine.decoder.cache is None and rows_for(tiny_engine, tiny_engine.generate, [PREFIX], 1) == 60
    )


def test_forgetting_loads_no_weights(tiny_engine):
    engine = icl.Engine(tiny_engine.checkpoint, "cpu")
    engine.forget()
    assert not engine.decoders


def test_a_prompt_that_ran_beside_one_that_failed_is_computed_anew(tiny_engine):
    prompts, huge = [[5, 6, 7], [8, 9, 10]], icl.Mask(torch.full((3, 106), 3e38))
    expected = tiny_engine.next_token_logits(prompts[1:])
    tiny_engine.forget()
    with pytest.raises(icl.Error, match="not finite"):
        tiny_engine.next_token_logits(prompts, [huge, None])
    assert tiny_engine.next_token_logits(prompts[1:]).equal(expected)


@contextmanager
def interrupted_at(count):
    """Ctrl-C comes at that line of all that the scheduler and the decoder run."""

    def trace(frame, event, _):
        nonlocal count
        if "scheduling" not in frame.f_code.co_filename and "decoder" not in frame.f_code.co_filename:
            return None
        if event == "line" and not (count := count - 1):
            raise KeyboardInterrupt
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        with suppress(KeyboardInterrupt):
            yield
    finally:
        sys.settrace(before)


def random_call(draw, config, masks, patches):
    """Return a function of an engine. Prompts grow from two stems, so that they share prefixes of all lengths."""
    count = draw.randint(1, 5)
    prompts = [
        random_tokens(90, draw.randrange(2))[: draw.choice([1, 20, 45, 79, 81, 90])]
        + draw.choices([5, 6], k=draw.randrange(3))
        for _ in range(count)
    ]
    given = {
        "mask": draw.choices(masks, [4, 1, 1, 1], k=count),
        "patch": draw.choices(patches, [8, 1, 1, 1], k=count),
    }
    site, limit, scored = draw.choice(SITES), draw.randint(1, 9), [draw.choices([5, 6], k=3) for _ in prompts]
    return draw.choice(
        [
            lambda engine: engine.next_token_logits(prompts, **given),
            lambda engine: engine.activations(prompts, site, **given),
            lambda engine: torch.tensor(
                [x.token_logprobs for x in engine.loglikelihood(prompts, scored, **given)]
            ),
            lambda engine: torch.tensor(
                [t for x in engine.generate(prompts, limit, **given) for t in (*x.token_ids, -1)]
            ),
        ]
    )


@pytest.mark.filterwarnings(
    "ignore::pytest.PytestUnraisableExceptionWarning"
)  # Ctrl-C within a generator's clean-up
@pytest.mark.parametrize(
    ("family", "backend", "dtype", "slots"),
    [
        ("llama", "cpu-native", "float32", 10**5),
        ("llama", "cpu-native", "int8", 250),
        ("gemma2", "cpu-native", "bfloat16", 60),
        ("phi3", "cpu-native", "float32", 400),
        ("ministral", "torch", "float32", 250),
        ("qwen3", "reference", "float32", 600),
    ],
)
def test_any_history_gives_a_fresh_engines_answers(tmp_path, monkeypatch, family, backend, dtype, slots):
    """The compiled CPU backend gives the same bits."""
    monkeypatch.setattr(memory, "cache_slots", lambda _: slots)
    engine = icl.Engine.load(make_family(tmp_path, family), "cpu", dtype, backend=backend)
    draw, config, fresh_rows = random.Random(slots), engine.config, 0
    fresh = icl.Engine.load(tmp_path, "cpu", dtype, backend=backend)
    masks = [None, *(icl.Mask(random_gains(config, seed)) for seed in (0, 0, 1))]
    masks[2].gains[-1] *= 2  # it shares its lower layers with the one before
    everywhere = random_patch(config, 1, "heads", "add", "all")
    patches = [None, random_patch(config, 0), everywhere, (everywhere, random_patch(config, 1, "neurons"))]
    for _ in range(120):
        call, event = random_call(draw, config, masks, patches), draw.randrange(24)
        if event == 0:
            draw.choice(masks[1:]).gains[draw.randrange(config.layers)].uniform_(
                0.5, 1.5, generator=torch.manual_seed(1)
            )
        elif event == 1:
            everywhere.vector.neg_()
        elif event == 2:
            with pytest.raises(icl.Error):
                engine.generate([PREFIX, [config.vocab]])
        elif event == 3:
            with suppress(icl.Error):
                engine.generate([PREFIX, random_tokens(45, 1)], 2, [icl.Mask(masks[1].gains * 1e38), None])
        elif event < 7:
            with interrupted_at(int(2 ** draw.uniform(3, 11))):
                call(engine)
        fresh.decoder.release()
        expected, fresh_rows = call(fresh), fresh.decoder.rows_computed
        assert distance(call(engine), expected) <= (0 if backend == "cpu-native" else 1e-3)
    assert engine.decoder.capacity <= max(slots, 120)
    assert slots < 10**5 or engine.decoder.rows_computed < 0.8 * fresh_rows
