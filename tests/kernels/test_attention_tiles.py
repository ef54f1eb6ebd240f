"""How much of what attention computes on short prompts is of use. The interpreter counts the scores."""

import pytest
import torch
from devices import sized
from trees import decoding, grid_cell
from triton.runtime import interpreter

from icl_engine.model.step import indices

pytestmark = pytest.mark.parametrize("target", [("cpu", "float16")], indirect=True)
LLAMA_2, MISTRAL = 1, 4  # query heads for each key/value head


def useful_share(target, monkeypatch, group, spans, positions):
    """Pairs of a query and a key that it sees, over all that are computed."""
    scores, dot = [], interpreter.InterpreterBuilder.create_dot

    def counted(builder, left, right, *rest):
        scores.append(left.data.shape[0] * right.data.shape[1])
        return dot(builder, left, right, *rest)

    monkeypatch.setattr(interpreter.InterpreterBuilder, "create_dot", counted)
    config = sized(heads=group, kv_heads=1, head_dim=128)
    ops, cache = target.ops(config), torch.zeros(2, 1, spans[:, :2].sum(1).max(), 128, dtype=target.dtype)
    qkv = target.random(len(positions), config.qkv_width)
    ops.attention(qkv, cache, ops.plan_attention(spans, indices(positions)), config.specs[0])
    # A tile's second product is of its weights and its values.
    return group * (positions + 1).sum() / sum(scores[::2])


@pytest.mark.parametrize(
    ("group", "own", "floor"),
    [(LLAMA_2, (16, 48), 0.4), (LLAMA_2, (4, 12), 0.36), (MISTRAL, (16, 48), 0.65), (MISTRAL, (4, 12), 0.6)],
)
def test_prefill(target, monkeypatch, group, own, floor):
    step = grid_cell(640 // sum(own), 64, *own).step
    assert useful_share(target, monkeypatch, group, step.spans, step.positions) > floor


@pytest.mark.parametrize(
    ("group", "own", "floor"),
    [(LLAMA_2, (16, 48), 0.12), (LLAMA_2, (4, 12), 0.2), (MISTRAL, (16, 48), 0.35), (MISTRAL, (4, 12), 0.5)],
)
def test_decode(target, monkeypatch, group, own, floor):
    assert useful_share(target, monkeypatch, group, *decoding(grid_cell(32, 64, *own), 4)) > floor
