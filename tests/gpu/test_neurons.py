"""Scoring and the grid through the Triton operations, against transformers in float32."""

import pytest
import torch
from checkpoints import hooked, load_reference, make_checkpoint
from devices import error, interpreted_in
from oracle import random_gains
from speakers import chat, chat_tokens, make_speaker, matches, reference_responses, sentences, top_gains
from torch.nn.functional import cross_entropy
from transformers import AutoTokenizer

import icl_engine as icl
from icl_engine.methods import scores
from icl_engine.model.checkpoint.checkpoint import Checkpoint
from icl_engine.runtime import memory
from icl_engine.runtime.targets import answer_targets, gain_gradient

FINAL_WORD = "<|im_end|>\n<|im_start|>assistant\n"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp("llama"), head_dim=16, num_hidden_layers=2)


def chats_for(target):
    if target.on_gpu:
        return [chat(query, "the film was good", "yes") for query in sentences(30)]
    return [chat(query, system="") for query in ("the film", "the good", "bad")]


def loss_on_last(reference, tokens, count):
    logits = reference(torch.tensor([tokens[:-1]])).logits[0, -count:]
    return cross_entropy(logits, torch.tensor(tokens[-count:]), reduction="sum")


def check_final_word(target, folder):
    reference, tokenizer, chats = (
        load_reference(folder),
        AutoTokenizer.from_pretrained(folder),
        chats_for(target),
    )
    gates, count = (
        [layer.mlp.gate_proj.weight for layer in reference.model.layers],
        len(tokenizer.encode(FINAL_WORD)),
    )
    losses = (loss_on_last(reference, chat_tokens(tokenizer, each), count) for each in chats)
    gradients = torch.stack([torch.stack(torch.autograd.grad(loss, gates)) for loss in losses])
    found = icl.neuron_scores(target.engine(Checkpoint(folder)), chats)
    assert error(found, gradients.var(0, correction=0).sum(-1)) < 2 * target.model_tolerance


@interpreted_in("float32")
def test_final_word_scores(target, folder):
    check_final_word(target, folder)


@interpreted_in()
def test_final_word_scores_with_little_memory(target, folder, monkeypatch):
    monkeypatch.setattr(memory, "working_bytes", lambda _: 1)
    monkeypatch.setattr(scores, "SHARD_PROMPTS", 7)
    check_final_word(target, folder)


@interpreted_in("float16")
def test_the_gradient_that_tunes_gains(target, folder):
    engine, reference, chats = (
        target.engine(Checkpoint(folder)),
        load_reference(folder),
        chats_for(target)[1:],
    )
    gains = random_gains(engine.config).requires_grad_()
    targets = answer_targets(engine, chats, ["yes"] * len(chats))
    with hooked(reference, gains):
        loss = sum(loss_on_last(reference, each.tokens.tolist(), len(each.predicted)) for each in targets)
    found_loss, gradient = gain_gradient(engine, targets, gains.detach())
    assert found_loss == pytest.approx(loss.item(), rel=target.model_tolerance)
    assert error(gradient, torch.autograd.grad(loss, gains)[0]) < 2 * target.model_tolerance


@pytest.mark.gpu
@pytest.mark.parametrize(
    "options",
    [
        {"method": "cgvst", "weight": "up"},
        {"statistic": "abs-sum"},
        {"method": "lape"},
        {"method": "attribution"},
    ],
)
def test_the_other_methods_agree_with_the_cpu_between_generations(folder, options):
    chats = [chat(query, "the film was good", "yes") for query in sentences(30)]
    engine, on_cpu = (
        icl.Engine.load(folder, "cuda", "float32"),
        icl.Engine.load(folder, "cpu", backend="reference"),
    )
    options = options | {"answers": ["yes"] * len(chats)} if "attribution" in options.values() else options
    before = engine.generate(chats, 4)
    found, expected = (icl.neuron_scores(each, chats, **options) for each in (engine, on_cpu))
    assert error(found, expected) < (0.05 if "lape" in options.values() else 1e-3)  # lape counts signs
    assert engine.generate(chats, 4) == before


@interpreted_in("float32")
def test_the_grid(target, tmp_path):
    folder = make_speaker(tmp_path)
    engine, reference = target.engine(Checkpoint(folder)), load_reference(folder)
    if target.on_gpu:
        prompts, ps, alphas = [chat(query) for query in sentences(60)], [0.1, 0.5], [1.0, 2.0, 3.0]
    else:
        prompts, ps, alphas = [chat(query, system="") for query in ("bad", "a")], [0.5], [1.0, 3.0]
    ranking = random_gains(engine.config)
    responses = [
        reference_responses(
            reference, engine.tokenizer.source, prompts, top_gains(ranking, p, alpha), count=5
        )
        for p in ps
        for alpha in alphas
    ]
    answers = [response.strip() or "never" for response in responses[-1]]
    expected = [
        sum(matches(r, [a]) for r, a in zip(row, answers, strict=True)) / len(prompts) for row in responses
    ]
    assert expected[-1] - expected[0] >= 0.4
    grid = icl.grid_search(engine, prompts, answers, ranking, ps, alphas, "full", max_new_tokens=5)
    near_ties = {torch.float32: 0, torch.float16: 0.07, torch.bfloat16: 0.25}[target.dtype]
    assert [cell.accuracy for cell in grid.cells] == pytest.approx(expected, abs=near_ties)
    assert grid.best[:2] == (ps[-1], alphas[-1])
