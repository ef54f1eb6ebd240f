import numpy as np
import pytest
import torch
from devices import error, sized
from trees import branching, decoding, grid_cell

from icl_engine.model.step import LENGTH, SLOT, indices, keep_rows, ranges


def attend(ops, qkv, cache, spans, positions):
    plan = ops.plan_attention(spans, positions)
    return ops.attention(qkv.to(ops.dtype), cache.to(ops.dtype), plan, ops.config.specs[0]).output


def distance(target, config, cache, spans, positions, reference_config=None):
    qkv = 2 * target.random(len(positions), config.qkv_width)
    expected = attend(target.reference(reference_config or config), qkv, cache.nan_to_num(), spans, positions)
    return error(attend(target.ops(config), qkv, cache, spans, positions), expected)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "window", "prefix"),
    [
        (6, 2, 12, 4096, 5),
        (2, 2, 80, 7, 20),
        (20, 1, 2, 1, 0),
        (1, 1, 256, 4096, 70),
        (4, 1, 128, 70, 260),  # enough rows for wide blocks
        (3, 1, 16, 4096, 260),
    ],
)
def test_prefill_matches_the_reference(target, heads, kv_heads, head_dim, window, prefix):
    config = sized(heads=heads, kv_heads=kv_heads, head_dim=head_dim, window=window)
    tree = branching(prefix, [0, 1, 9, 4])
    cache = target.random(2, kv_heads, tree.rows + 1, head_dim)
    cache[:, :, -1] = torch.nan
    assert distance(target, config, cache, tree.step.spans, tree.step.positions) < target.tolerance


@pytest.mark.parametrize("rows", [[0], [140], [3, 77, 141, 150]])
def test_single_rows_read_a_long_prefix(target, rows):
    tree, rows = branching(140, [0, 1, 9]), indices(rows)
    cache, step = target.random(2, 2, tree.rows, 12), tree.step
    assert (
        distance(target, sized(), cache, keep_rows(step.spans, rows), step.positions[rows]) < target.tolerance
    )


def test_keys_of_a_later_step_are_not_read(target):
    tree = branching(30, [5])
    step, cache = tree.step.part(indices(range(13)), None), target.random(2, 2, tree.rows, 12)
    cache[:, :, len(step.tokens) :] = torch.nan
    assert distance(target, sized(), cache, step.spans, step.positions) < target.tolerance


@pytest.mark.parametrize("window", [6, 8])
def test_a_window_off_by_one_would_be_noticed(target, window):
    step, cache = branching(12, [2]).step, target.random(2, 2, 18, 12)
    assert distance(target, sized(window=7), cache, step.spans, step.positions, sized(window=window)) > 0.1


@pytest.mark.parametrize("layer", [{"score_scale": 0.1}, {"score_cap": 1.5, "window": 9}], ids=str)
def test_a_scale_and_a_cap_of_the_scores(target, layer):
    step, cache = branching(12, [2]).step, target.random(2, 2, 18, 12)
    assert distance(target, sized(**layer), cache, step.spans, step.positions) < target.tolerance
    without = sized(window=layer.get("window", 4096))
    assert distance(target, without, cache, step.spans, step.positions, sized(**layer)) > 0.1


def test_a_row_in_no_span_gets_zeros(target):
    config, cache = sized(), target.random(2, 2, 1, 12)
    qkv, spans = target.random(9, config.qkv_width), indices([[0, 1, 0, 0, 1]])
    found = attend(target.ops(config), qkv, cache, spans, indices(np.zeros(9)))
    assert found[0].equal(cache[1].repeat_interleave(3, 0).flatten())
    assert (found[1:] == 0).all()


@pytest.mark.parametrize(("heads", "window"), [(1, 4096), (1, 25), (3, 120)])
def test_rows_read_pages_that_lie_apart(target, heads, window):
    """A block has more spans than are packed at a time, and some are long. What no span holds is NaN."""
    config, tree = sized(heads=heads, kv_heads=1, window=window), grid_cell(19, 70, 1, 80)
    spans, positions = decoding(tree, 35)
    cache = target.random(2, 1, tree.rows + 19 * 48, 12)
    cache[:, :, np.setdiff1d(np.arange(cache.shape[2]), ranges(spans[:, SLOT], spans[:, LENGTH]))] = torch.nan
    assert distance(target, config, cache, spans, positions) < target.tolerance
