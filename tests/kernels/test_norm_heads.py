import pytest
import torch
from devices import error, sized


@pytest.mark.parametrize(
    ("rows", "heads", "kv_heads", "head_dim"), [(1, 1, 1, 2), (7, 9, 3, 12), (2, 40, 8, 128)]
)
@pytest.mark.parametrize("scale", [1e-3, 300])  # where epsilon matters, and where float16 squares overflow
@pytest.mark.parametrize("over", ["each-head", "all-heads"])
def test_matches_the_reference(target, rows, heads, kv_heads, head_dim, scale, over):
    config = sized(heads=heads, kv_heads=kv_heads, head_dim=head_dim)
    qkv, weight = (
        scale * target.random(rows, config.qkv_width),
        target.random(heads + kv_heads, head_dim).float(),
    )
    expected = target.reference(config).norm_heads(qkv.float(), weight, over)
    found, normed = target.ops(config).norm_heads(qkv, weight, over), weight.numel()
    assert error(found[:, :normed], expected[:, :normed]) < target.tolerance
    assert torch.equal(found[:, normed:], qkv[:, normed:])
