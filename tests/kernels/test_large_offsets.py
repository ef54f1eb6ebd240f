"""Tensors of over 2**31 elements. On a CPU, only the pages that are touched take memory."""

import pytest
import torch
from devices import error, only, sized

from icl_engine.kernels.fused_swiglu import fused_swiglu
from icl_engine.model.backends.ops import Gains
from icl_engine.model.step import indices


@only("float16")
def test_the_end_of_a_large_cache(target):
    config, capacity = sized(heads=2, kv_heads=1, head_dim=16), 2**26 + 8
    ops, qkv = target.ops(config), target.random(3, config.qkv_width)
    rotation, positions = target.random(3, 16).float(), indices([0, 1, 2])
    results = []
    for slots in (3, capacity):
        cache, rotated = qkv.new_empty(2, 1, slots, 16), qkv.clone()
        ops.rope_store(rotated, rotation, ops.upload(positions + slots - 3), cache)
        plan = ops.plan_attention(indices([[slots - 3, 3, 0, 0, 3]]), positions)
        results.append(ops.attention(rotated, cache, plan, config.specs[0]).output)
    assert results[0].equal(results[1])


@pytest.mark.gpu
@pytest.mark.parametrize("target", [("cuda", "bfloat16")], indirect=True)
def test_the_last_of_many_rows(target):
    width, rows = 1024, 2**20 + 3
    config = sized(hidden=2 * width, neurons=width)
    ops, reference, gains = target.ops(config), target.reference(config), target.gains(3, rows, width)
    wide = torch.randn(rows, 2 * width, device=target.device, dtype=target.dtype)
    weight, norm = target.random(2 * width, 2 * width) / 45, target.random(2 * width).float()
    last, last_gains = wide[-3:].float(), Gains(gains.table, gains.rows[-3:])

    def close(found, expected):
        return error(found[-3:], expected) < target.tolerance

    assert close(ops.add_norm(wide, None, norm), reference.add_norm(last, None, norm))
    expected = reference.gated(last, weight.float(), last_gains, "silu")
    assert close(fused_swiglu(wide, weight, gains.table, gains.rows, False), expected)
    active = ops.swiglu(wide, gains, "silu")
    assert close(active, reference.swiglu(last, last_gains, "silu"))
    expected = reference.swiglu_backward(active[-3:].float(), last, last_gains, "silu")[0]
    assert close(ops.swiglu_backward(active, wide, gains, "silu")[0], expected)
