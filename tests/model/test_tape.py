"""The backward pass against autograd through transformers."""

import pytest
import torch
from checkpoints import hooked, load_reference, make_checkpoint
from oracle import branching_prompts, distance, random_gains

import icl_engine as icl
from icl_engine.model.step import indices
from icl_engine.model.tape import Tape
from icl_engine.runtime.scheduling.tree import MaskedPrompt, PrefixTree

PATHS = sorted((MaskedPrompt(0, indices(tokens)) for tokens in branching_prompts()), key=MaskedPrompt.order)
VARIANTS = {
    "llama": {},
    "mistral": {"model_type": "mistral", "sliding_window": 9, "head_dim": 22},
    "bfloat16-tied": {"dtype": torch.bfloat16, "tie_word_embeddings": True},
}


@pytest.fixture(scope="module", params=VARIANTS)
def folder(request, tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp("tape"), **VARIANTS[request.param])


@pytest.fixture(params=["cpu-native", "torch", "reference"])
def model(request, folder):
    return icl.Engine.load(folder, "cpu", backend=request.param).decoder.model


def logits_of(reference, path, gains):
    with hooked(reference, gains):
        return reference(torch.from_numpy(path.tokens)[None].long()).logits[0]


def is_close(found, expected):
    return distance(found, expected) < 1e-3 * expected.abs().max()


@pytest.mark.parametrize("masked", [False, True])
def test_the_gains_gradient_summed_over_a_tree(folder, model, masked):
    reference, tree = load_reference(folder), PrefixTree(PATHS)
    gains = random_gains(model.config, spread=0.8 * masked).requires_grad_()
    logits = torch.stack([logits_of(reference, path, gains)[-1] for path in PATHS])
    grad = torch.randn(logits.shape, generator=torch.Generator().manual_seed(0))
    logits.backward(grad)

    def gradient(tape):
        layers = list(tape.backward(tree.last_rows, tape.logits_backward(tree.last_rows, grad)))
        assert [layer.layer for layer in layers] == [2, 1, 0]
        return torch.stack([layer.gains for layer in reversed(layers)])

    tape = Tape(model, tree.step, gains.detach() if masked else None)
    assert distance(tape.logits(tree.last_rows), logits) < 1e-3
    assert is_close(gradient(tape), gains.grad)
    assert is_close(gradient(Tape(model, tree.step)), gains.grad) != masked


def test_each_prompts_own_weight_gradient_from_one_shared_tape(folder, model):
    reference, tree, gains = load_reference(folder), PrefixTree(PATHS), random_gains(model.config)
    tape = Tape(model, tree.step, gains)
    for index, path in enumerate(PATHS):
        reference.zero_grad()
        logits, rows = logits_of(reference, path, gains)[-3:], tree.rows_of(index)
        grad = torch.randn(logits.shape, generator=torch.Generator().manual_seed(index))
        logits.backward(grad)
        for found in tape.backward(rows[-3:], tape.logits_backward(rows[-3:], grad), rows):
            layer = reference.model.layers[found.layer]
            expected = torch.cat([layer.mlp.gate_proj.weight.grad, layer.mlp.up_proj.weight.grad])
            assert is_close(found.gate_up.T @ layer.post_attention_layernorm(found.middle), expected)
