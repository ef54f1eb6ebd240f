import pytest
from devices import error, sized


@pytest.mark.parametrize(
    ("rows", "heads", "kv_heads", "head_dim"), [(1, 1, 1, 6), (7, 9, 3, 12), (2, 40, 8, 128)]
)
@pytest.mark.parametrize("scale", [1e-3, 300])  # where epsilon matters, and where float16 squares overflow
@pytest.mark.parametrize("over", ["each-head", "all-heads"])
def test_matches_the_reference(target, rows, heads, kv_heads, head_dim, scale, over):
    config = sized(heads=heads, kv_heads=kv_heads, head_dim=head_dim)
    qkv, grad = scale * target.random(rows, config.qkv_width), target.random(rows, config.qkv_width)
    weight, expected = target.random(heads + kv_heads, head_dim).float(), grad.float().clone()
    target.reference(config).norm_heads_backward(expected, qkv, weight, over)
    target.ops(config).norm_heads_backward(grad, qkv, weight, over)
    normed = weight.numel()
    assert error(grad[:, :normed], expected[:, :normed]) < target.tolerance
    assert grad[:, normed:].float().equal(expected[:, normed:])
