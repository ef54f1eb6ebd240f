"""The `torch` backend's tiles against the reference's one dense mask, and its float16 against transformers."""

import random

import pytest
import torch
from checkpoints import SMOL, load_reference, make_checkpoint
from devices import error, sized
from families import FAMILIES, make_family
from gradients import gain_gradient
from oracle import branching_prompts, random_gains, random_tokens, reference_logits
from trees import decoding, grid_cell

import icl_engine as icl
from icl_engine.model.backends import tiled_attention, tiles
from icl_engine.model.backends.reference import ReferenceOps
from icl_engine.model.backends.torch_ops import TorchOps
from icl_engine.model.checkpoint.checkpoint import Checkpoint
from icl_engine.model.config import Rope
from icl_engine.model.step import indices
from icl_engine.runtime import targets
from icl_engine.runtime.checks.cases import CASES
from icl_engine.runtime.checks.comparison import check_kernel
from icl_engine.runtime.checks.inputs import sample_config
from icl_engine.runtime.scheduling.tree import MaskedPrompt, PrefixTree

CPU = torch.device("cpu")
MISTRAL = sized(4096, 14336, 32, 8, 128)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("operation", [name for name in CASES if not name.startswith("fused")])
def test_every_operation_matches_the_reference(operation, dtype):
    config = sized(head_norm="all-heads", rope=Rope((1.0,) * 4), window=90, activation="gelu")
    assert check_kernel(operation, TorchOps(sample_config(config), CPU, dtype), dtype).outcome == "agrees"


def test_a_dropped_mask_would_be_noticed(monkeypatch):
    swiglu = TorchOps.swiglu
    monkeypatch.setattr(TorchOps, "swiglu", lambda ops, gate_up, _, name: swiglu(ops, gate_up, None, name))
    assert check_kernel("swiglu", TorchOps(sized(), CPU, torch.float32), torch.float32).error > 0.1


@pytest.mark.parametrize("seed", range(60))
def test_attention_over_random_trees_however_they_are_cut(seed, monkeypatch):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    for module in (tiles, tiled_attention):
        monkeypatch.setattr(module, "TILE_BYTES", draw.choice([1, 20_000, 200_000, 2**27]))
    monkeypatch.setattr(tiles, "_CALL_COST", draw.choice([0, 10**8]))
    layer = {"window": draw.choice([1, 5, 4096]), "score_cap": draw.choice([None, None, 2.0])}
    config = sized(heads=draw.choice([2, 6]), **layer)
    paths = [indices(draw.choices([1, 1, 1, 2], k=draw.randint(1, 40))) for _ in range(draw.randint(1, 12))]
    tree = PrefixTree(sorted((MaskedPrompt(draw.randrange(2), x) for x in paths), key=MaskedPrompt.order))
    ours, reference, (spec,) = (
        TorchOps(config, CPU, torch.float32),
        ReferenceOps(config, CPU, torch.float32),
        config.specs,
    )
    if draw.random() < 0.3:
        ours.replace("fused_attention")
        ours.replace("fused_attention_backward")
    qkv, cache = 2 * torch.randn(tree.rows, config.qkv_width), torch.randn(2, 2, tree.rows + 1, 12)
    cache[:, :, -1] = torch.nan

    grad, rotation, step = torch.randn(tree.rows, config.width("heads")), torch.randn(tree.rows, 8), tree.step
    found, expected = (
        ops.attention_backward(
            grad, qkv, cache, ops.plan_backward(step.spans, step.positions), spec, None, rotation
        )
        for ops in (ours, reference)
    )
    assert error(found, expected) < 1e-5

    rows = indices(sorted(draw.sample(range(tree.rows), draw.randint(1, tree.rows))))
    step, cache[:, :, rows[-1] + 1 :] = step.part(rows, None), torch.nan
    found, expected = (
        ops.attention(qkv[rows], cache, ops.plan_attention(step.spans, step.positions), spec).output
        for ops in (ours, reference)
    )
    assert error(found, expected) < 1e-5


@pytest.mark.parametrize(
    ("tree", "is_decoding", "share_of_dense"),
    [((256, 4000, 16, 48), True, 0.5), ((256, 30, 900, 1100), True, 0.07), ((32, 64, 16, 48), False, 0.5)],
)
def test_tiles_spare_most_scores_and_read_each_key_a_few_times(tree, is_decoding, share_of_dense):
    tree = grid_cell(*tree)
    spans, positions = decoding(tree, 1) if is_decoding else (tree.step.spans, tree.step.positions)
    height, calls = tiles.tile(spans, positions, 10**6, MISTRAL, 2, fused=True)
    keys, read = tree.rows + len(positions) * is_decoding, sum(call.slots.size for call in calls)
    assert keys <= read < 3 * keys and read * height < share_of_dense * keys * len(positions)
    assert (
        max(call.slots.size for call in calls) * (2 * 8 * 128 * 2 + height * 4 * 2) < 1.2 * tiles.TILE_BYTES
    )
    assert all(call.slots.shape[1] % 16 == 0 for call in calls)


@pytest.fixture
def in_half(with_card):
    """Gives an engine as a T4 would have it."""
    with_card("torch", "float16")
    return icl.Engine.load


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_in_float16(in_half, family, tmp_path):
    reference = load_reference(make_family(tmp_path / "model", family))
    engine, prompts = in_half(tmp_path / "model"), branching_prompts()
    gains = random_gains(engine.config)
    found = engine.next_token_logits(prompts, icl.Mask(gains))
    assert error(found, reference_logits(reference, prompts, gains)) < 0.015
    assert error(found, reference_logits(reference, prompts)) > 0.1
    model = engine.decoder.model
    assert model.layers[0].ffn.down.dtype == engine.decoder.cache.dtype == torch.float16


def plain_half(source):
    engine = icl.Engine(Checkpoint(source), "cpu", backend="reference")
    engine.ops = ReferenceOps(engine.config, CPU, torch.float16)
    return engine


def test_gains_that_overflow_plain_float16_on_the_default_model(in_half, smol_reference):
    """Its residual reaches 26,000 with no mask, and float16 ends at 65,504."""
    engine = in_half(SMOL)
    prompts = [engine.tokenise([[{"role": "user", "content": "Is it a good film?"}]])[0].tolist()]
    gains = torch.ones(engine.config.layers, engine.config.neurons)
    gains[11] = 3.0
    expected = reference_logits(smol_reference, prompts, gains)
    assert error(engine.next_token_logits(prompts, icl.Mask(gains)), expected) < 0.005
    with pytest.raises(icl.Error, match="not finite"):
        plain_half(SMOL).next_token_logits(prompts, icl.Mask(gains))


def test_gradients_too_small_for_float16_keep_their_digits(in_half, tmp_path):
    folder, tokens = make_checkpoint(tmp_path / "model"), random_tokens(9)
    expected = gain_gradient(load_reference(folder), [(tokens, [8])])

    def distance(engine):
        logits_backward = engine.decoder.model.logits_backward
        engine.decoder.model.logits_backward = lambda grad, hidden: logits_backward(grad * 1e-8, hidden)
        return error(
            -1e8 * targets.gain_gradient(engine, [targets.Target(indices(tokens), indices([8]))])[1], expected
        )

    assert distance(in_half(folder)) < 0.01 and distance(plain_half(folder)) > 0.5


def test_what_does_overflow_is_an_error(in_half, tiny):
    engine, texts = in_half(tiny), ["the film", "the good"]
    block = engine.decoder.model.layers[0]
    block.attention_norm.weight *= 1e6  # so that the keys and values exceed float16
    for call in (
        lambda: engine.generate(texts),
        lambda: engine.loglikelihood(texts, [" yes", " no"]),
        lambda: engine.activations(texts),
        lambda: icl.neuron_scores(engine, texts),
        lambda: icl.neuron_scores(engine, texts, "attribution", ["yes", "no"]),
        lambda: icl.neuron_scores(engine, texts[:1], "lape", others=[texts[1:]]),
    ):
        with pytest.raises(icl.Error, match="not finite"):
            call()


def test_a_shared_prefix_is_computed_once_for_each_mask(tiny):
    engine = icl.Engine.load(tiny, "cpu", backend="torch")
    masks = [icl.Mask(random_gains(engine.config, seed)) for seed in range(2)] * 4
    engine.next_token_logits([[5] * 50 + [6 + index] for index in range(8)], masks)
    assert engine.decoder.rows_computed == 2 * 50 + 8
