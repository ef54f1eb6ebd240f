from dataclasses import replace

import pytest
import torch
from devices import error, only, sized
from trees import branching

from icl_engine.model.step import indices


def gradient(ops, step, qkv, grad, rotation):
    """Return the gradients of the queries, the keys and the values. Slots that no row writes hold NaN."""
    config, (spec,) = ops.config, ops.config.specs
    qkv, cache = (
        qkv.to(ops.dtype, copy=True),
        qkv.new_full((2, config.kv_heads, len(qkv) + 3, config.head_dim), torch.nan, dtype=ops.dtype),
    )
    ops.rope_store(qkv, rotation, ops.upload(step.slots), cache)
    attended = ops.attention(qkv, cache, ops.plan_attention(step.spans, step.positions), spec)
    plan = ops.plan_backward(step.spans, step.positions)
    found = ops.attention_backward(grad.to(ops.dtype), qkv, cache, plan, spec, attended, rotation)
    return found.split(
        [heads * config.head_dim for heads in (config.heads, config.kv_heads, config.kv_heads)], 1
    )


def drawn(target, config, rows, pairs):
    angles = 6 * torch.rand(rows, pairs, device=target.device)
    rotation = torch.cat([angles.cos(), angles.sin()], 1)
    return target.random(rows, config.qkv_width), target.random(rows, config.width("heads")), rotation


def distances(found, expected):
    return [error(*pair) for pair in zip(found, expected, strict=True)]


@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "pairs", "layer", "prefix"),
    [
        (6, 2, 12, 6, {}, 5),
        (2, 2, 80, 13, {"window": 7, "score_scale": 0.2}, 20),
        (20, 1, 6, 0, {"window": 2}, 0),
        (1, 1, 256, 128, {"score_cap": 1.5}, 37),
        (1, 1, 16, 8, {"window": 70}, 117),
    ],
    ids=str,
)
def test_matches_the_reference(target, heads, kv_heads, head_dim, pairs, layer, prefix):
    config = sized(heads=heads, kv_heads=kv_heads, head_dim=head_dim, **layer)
    step = branching(prefix, [0, 1, 9, 4]).step
    given = step, *drawn(target, config, len(step.tokens), pairs)
    ops = target.ops(config)
    ops.wide &= heads != 2  # the tiles of other cards than an H100
    found, expected = gradient(ops, *given), gradient(target.reference(config), *given)
    # The rotated queries and keys, the weights and their gradients are all rounded on the way.
    assert max(distances(found, expected)) < 4 * target.tolerance


@only("float32")
def test_a_wrong_window_cap_tree_or_rotation_would_be_noticed(target):
    layer, step = {"window": 7, "score_cap": 1.5}, branching(9, [2, 3]).step
    config = sized(**layer)
    qkv, grad, rotation = drawn(target, config, len(step.tokens), 6)
    found = gradient(target.ops(config), step, qkv, grad, rotation)

    def off_by(step=step, rotation=rotation, **changes):
        return distances(
            found, gradient(target.reference(sized(**layer | changes)), step, qkv, grad, rotation)
        )

    assert max(off_by()) < 4 * target.tolerance
    for changes in ({"window": 6}, {"window": 8}, {"score_cap": None}, {"rotation": rotation[:, :0]}):
        assert min(off_by(**changes)) > 0.1
    read_by_all = step.spans.copy()
    read_by_all[:, -1] = len(step.tokens)
    assert min(off_by(replace(step, spans=read_by_all))) > 0.1


@pytest.mark.gpu
@pytest.mark.parametrize("target", [("cuda", "bfloat16")], indirect=True)
def test_a_7b_layer_is_right_and_the_same_each_time(target):
    config, step = sized(heads=32, kv_heads=8, head_dim=128), branching(700, range(40)).step
    given = step, *drawn(target, config, len(step.tokens), 64)
    first, second = (gradient(target.ops(config), *given) for _ in range(2))
    assert max(distances(first, gradient(target.reference(config), *given))) < 4 * target.tolerance
    assert all(map(torch.equal, first, second))


@only("float32")
def test_a_key_in_two_spans_is_refused(target):
    with pytest.raises(ValueError, match="one span"):
        target.ops(sized()).plan_backward(indices([[0, 2, 0, 0, 2], [1, 2, 1, 2, 3]]), indices([0, 1, 2]))
