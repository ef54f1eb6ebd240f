"""Prefix trees for the tests and benchmarks of attention."""

import numpy as np

from icl_engine.model.step import indices, keep_rows
from icl_engine.runtime.checks.inputs import prefix_tree
from icl_engine.runtime.scheduling.tree import MaskedPrompt, PrefixTree


def branching(prefix, tails):
    """A shared prefix, a tail of each length, and one prompt under another mask."""
    paths = [MaskedPrompt(0, indices([0] * prefix + [1 + i % 2] + [3 + i] * n)) for i, n in enumerate(tails)]
    return PrefixTree(sorted([*paths, MaskedPrompt(1, indices([0] * 3))], key=MaskedPrompt.order))


def grid_cell(prompts, shared, least, most):
    """One instruction, and for each prompt from `least` to `most` tokens of its own."""
    own = np.random.default_rng(0).integers(least, most + 1, prompts)
    return prefix_tree(shared, own.tolist())


def decoding(tree, made, page=16):
    """The spans and the positions of each prompt's `made`-th new token. Its pages lie apart, after the tree."""
    rows = indices(np.arange(len(tree.lengths)))
    spans = [keep_rows(tree.prompt_spans, rows)]
    for first in range(0, made, page):
        slots = tree.rows + first * len(rows) + rows * page
        lengths = np.full_like(rows, min(page, made - first))
        spans.append(np.stack([slots, lengths, tree.lengths + first, rows, rows + 1], 1))
    return indices(np.concatenate(spans)), tree.lengths + made - 1
