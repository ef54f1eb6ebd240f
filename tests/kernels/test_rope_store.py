import pytest
import torch
from devices import error, sized


@pytest.mark.parametrize(
    ("rows", "heads", "kv_heads", "head_dim", "pairs"),
    [
        (1, 1, 1, 2, 1),
        (7, 9, 3, 12, 6),
        (5, 32, 8, 128, 64),
        (3, 5, 5, 80, 40),
        (5, 24, 8, 128, 48),
        (7, 9, 3, 12, 1),
        (7, 9, 3, 12, 0),
    ],
)
def test_matches_the_reference_and_writes_no_other_slot(target, rows, heads, kv_heads, head_dim, pairs):
    config = sized(heads=heads, kv_heads=kv_heads, head_dim=head_dim)
    qkv, cache = target.random(rows, config.qkv_width), target.random(2, kv_heads, 11, head_dim)
    angles = 100 * torch.rand(rows, pairs, device=target.device)
    rotation = torch.cat([angles.cos(), angles.sin()], 1)
    slots, others = torch.randperm(11).int().to(target.device).split([rows, 11 - rows])
    expected_qkv, expected_cache = qkv.float().clone(), cache.float().clone()
    target.reference(config).rope_store(expected_qkv, rotation, slots, expected_cache)

    target.ops(config).rope_store(qkv, rotation, slots, cache)
    assert error(qkv, expected_qkv) < target.tolerance
    assert error(cache, expected_cache) < target.tolerance
    assert cache[:, :, others].float().equal(expected_cache[:, :, others])
