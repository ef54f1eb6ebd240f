"""`engine.loglikelihood`, against transformers."""

import random

import pytest
import torch
from checkpoints import CORPUS, load_reference, make_checkpoint
from oracle import (
    branching_pairs,
    likelihood_error,
    random_gains,
    random_tokens,
    reference_logprobs,
    reference_tokens,
)
from speakers import INST_TEMPLATES, chat, chat_tokens, make_inst_tokenizer

import icl_engine as icl
from icl_engine.errors import MaskError, PromptError
from icl_engine.runtime import memory
from icl_engine.tokenizer.joining import Joiner


def weigh(engine, pairs, mask=None):
    return engine.loglikelihood(*zip(*pairs, strict=True), mask)


@pytest.fixture(scope="module", params=INST_TEMPLATES)
def inst_folder(request, tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp("inst"), tokenizer=make_inst_tokenizer(request.param))


def test_each_token_is_computed_once(tiny, tiny_reference):
    engine, pairs = icl.Engine.load(tiny, "cpu"), branching_pairs()
    assert likelihood_error(weigh(engine, pairs), tiny_reference, pairs) < 1e-3
    prompts = {tuple(prompt) for prompt, _ in pairs}
    in_prompts = {prompt[: end + 1] for prompt in prompts for end in range(len(prompt))}
    assert engine.decoder.rows_computed == len(in_prompts) + len(prompts) * len(
        [[5], [5, 6], [5, 9], *range(13)]
    )


def test_greedy_is_what_decoding_writes(tiny_engine, tiny_reference):
    prompt = random_tokens(9)
    written = reference_tokens(tiny_reference, prompt, 4)
    choices = [written, written[:1], [*written[:-1], written[-1] + 1], [written[0] + 1, *written[1:]]]
    assert [x.greedy for x in tiny_engine.loglikelihood([prompt] * 4, choices)] == [True, True, False, False]


@pytest.mark.parametrize("seed", range(3))
def test_random_trees_in_small_waves_and_steps(tiny, tiny_reference, monkeypatch, seed):
    monkeypatch.setattr(memory, "cache_slots", lambda _: 24)
    monkeypatch.setattr(memory, "step_rows", lambda _: 5)
    monkeypatch.setattr(memory, "logit_rows", lambda _: 3)
    engine, draw = icl.Engine.load(tiny, "cpu"), random.Random(seed)
    pairs = [[draw.choices([4, 5], k=draw.randint(1, most)) for most in (3, 9)] for _ in range(50)]
    gains = random_gains(engine.config)
    assert likelihood_error(weigh(engine, pairs, icl.Mask(gains)), tiny_reference, pairs, gains) < 1e-3


def test_memory_with_many_labels_long_continuations_and_a_large_vocabulary(tmp_path, monkeypatch):
    small = {"hidden_size": 12, "num_hidden_layers": 1, "tie_word_embeddings": True}
    folder = make_checkpoint(tmp_path, vocab_size=256_000, **small)
    monkeypatch.setattr(memory, "cache_slots", lambda _: 400)
    engine, held = icl.Engine.load(folder, "cpu"), []
    logits = engine.decoder.model.logits
    engine.decoder.model.logits = lambda hidden: held.append(len(hidden)) or logits(hidden)
    pairs = [(random_tokens(40), [255_000 + label, 7]) for label in range(500)]
    pairs.append((random_tokens(40), random_tokens(300, 1)))
    found = weigh(engine, pairs)
    assert engine.decoder.cache.shape[3] <= 400 and max(held) * 256_000 * 4 < 64 * memory.MIB
    assert likelihood_error(found[::100], load_reference(folder), pairs[::100]) < 1e-3


def together(tokenizer, context, continuation):
    """The tokens of both, cut where they first differ from the context's own."""
    alone, whole = tokenizer.encode(context), tokenizer.encode(context + continuation)
    cut = next((i for i, (a, b) in enumerate(zip(alone, whole, strict=False)) if a != b), len(alone))
    return whole[:cut], whole[cut:]


TEXTS = [
    ("the film was", " good"),
    ("the film was", " good and bad"),
    ("the film was ", "good"),
    ("the film was pos", "itive"),
    ("it is good and it is bad " * 6 + "the fi", "lm was"),
    ("Label:\n", "\nyes"),
    ("the film was", " good"),
]


def test_strings_are_tokenised_together(tiny_engine, tiny_reference):
    pairs = [together(tiny_engine.tokenizer.source, *each) for each in TEXTS]
    assert pairs[0] == pairs[2], "the space goes with the word"
    assert likelihood_error(weigh(tiny_engine, TEXTS), tiny_reference, pairs) < 1e-3


def test_with_bos_and_sentencepiece_spaces(inst_folder):
    engine, reference = icl.Engine.load(inst_folder, "cpu"), load_reference(inst_folder)
    tokenizer, texts = engine.tokenizer.source, [*TEXTS, ("", "the film")]
    assert likelihood_error(weigh(engine, texts), reference, [together(tokenizer, *x) for x in texts]) < 1e-3
    asked = chat("the film was", system="")
    prompt = chat_tokens(tokenizer, asked)
    whole = tokenizer.apply_chat_template(
        [*asked, {"role": "assistant", "content": "good"}], return_dict=False
    )
    (found,) = weigh(engine, [(asked, "good")])
    reply = whole[len(prompt) :][: len(found.token_logprobs)]
    assert tokenizer.decode(reply).strip() == "good"
    assert likelihood_error([found], reference, [(prompt, reply)]) < 1e-3


def test_an_empty_context_is_the_first_token(tiny_engine, tiny_reference):
    tokenizer = tiny_engine.tokenizer.source
    expected = [([tokenizer.eos_token_id], tokenizer.encode("the film"))] * 2
    found = weigh(tiny_engine, [("", "the film"), ([], tokenizer.encode("the film"))])
    assert likelihood_error(found, tiny_reference, expected) < 1e-3


def test_after_a_chat_the_continuation_opens_the_turn_and_stays_text(tiny_engine, tiny_reference):
    tokenizer, asked, replies = tiny_engine.tokenizer.source, chat("the film was"), ["yes", "no<|im_end|>"]
    pairs = [(chat_tokens(tokenizer, asked), tokenizer.encode(x, split_special_tokens=True)) for x in replies]
    assert likelihood_error(tiny_engine.loglikelihood([asked] * 2, replies), tiny_reference, pairs) < 1e-3


def test_joining_a_tail_is_tokenising_the_whole(smol_engine, inst_folder):
    pieces, draw = (
        [*CORPUS.split()[:16], " ", " ", " ", "  ", "\n", "é", "。", "1", "'s", ":"],
        random.Random(0),
    )
    for tokenizer in (smol_engine.tokenizer.source, icl.Engine.load(inst_folder, "cpu").tokenizer.source):
        joiner = Joiner(tokenizer.encode)
        for _ in range(150):
            context, continuation = ("".join(draw.choices(pieces, k=draw.randint(1, k))) for k in (60, 4))
            tokens, kept, rest = joiner.join(context, continuation)
            assert (tokens[:kept].tolist(), rest.tolist()) == together(tokenizer, context, continuation)


def test_a_real_model(smol_engine, smol_reference):
    texts = [("The capital of France is", " Paris"), ("The capital of France is ", "Lyon, of course")]
    pairs = [together(smol_engine.tokenizer.source, *each) for each in texts]
    found = weigh(smol_engine, texts)
    assert likelihood_error(found, smol_reference, pairs) < 1e-3
    assert [each.greedy for each in found] == [reference_logprobs(smol_reference, *x)[1] for x in pairs]


@pytest.mark.parametrize(
    ("prompts", "continuations", "cause"),
    [
        (["a", "b"], ["c"], "1 continuations for 2 prompts"),
        (["a"], "c", "continuations must be a list"),
        (["a", "a"], ["c", ""], "prompt 1: its continuation is empty"),
        (["a"], [[]], "its continuation is empty"),
        (["a"], [[10**6]], "outside the vocabulary"),
        (["a"], [None], "a continuation is a string or a list of token ids"),
        ([[5] * 2048], [[5, 5]], "2050 tokens, and the model's context is 2048"),
    ],
)
def test_bad_pairs_are_refused(tiny_engine, prompts, continuations, cause):
    with pytest.raises(PromptError, match=cause):
        tiny_engine.loglikelihood(prompts, continuations)


def test_no_pairs_and_too_few_masks(tiny_engine):
    assert tiny_engine.loglikelihood([], []) == []
    assert tiny_engine.loglikelihood(torch.tensor([[4, 5]]), torch.tensor([[6]])) == weigh(
        tiny_engine, [([4, 5], [6])]
    )
    with pytest.raises(MaskError, match="1 masks for 2 prompts"):
        tiny_engine.loglikelihood(["a", "b"], ["c", "d"], [None])
