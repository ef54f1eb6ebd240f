"""Sharing by depth. Rows that follow the same tokens are the same up to the first layer whose gains or edits differ."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from icl_engine.model.step import Indices, indices
from icl_engine.runtime.interventions.patches import Edit
from icl_engine.runtime.scheduling.tree import MaskedPrompt, PrefixTree


class Variant(NamedTuple):
    """The mask and the edits of a row, which with its tokens decide its activations."""

    gain_row: int
    edits: tuple[Edit, ...]


@dataclass(frozen=True)
class Variants:
    """The variants of a tree's prompts. A prompt has one before its patched token, and another from there on."""

    distinct: list[Variant]
    before: Indices  # for each prompt, an index into `distinct`
    after: Indices
    patched_at: Indices

    @classmethod
    def of(cls, prompts: Sequence[MaskedPrompt]) -> Self:
        numbers: dict[Variant, int] = {}
        before = [numbers.setdefault(Variant(x.gain_row, x.all_token_edits), len(numbers)) for x in prompts]
        after = [numbers.setdefault(Variant(x.gain_row, x.edits), len(numbers)) for x in prompts]
        return cls(list(numbers), indices(before), indices(after), indices([x.patched_at for x in prompts]))

    def reaching(self, tree: PrefixTree) -> Indices:
        """Return each row's variant with every edit that can change it, those of earlier tokens included."""
        is_patched = tree.step.positions >= self.patched_at[tree.owners]
        return np.where(is_patched, self.after[tree.owners], self.before[tree.owners])

    def applied(self, tree: PrefixTree) -> Indices:
        """Return each row's variant with only the edits that are applied to that row itself."""
        is_patched = tree.step.positions == self.patched_at[tree.owners]
        return np.where(is_patched, self.after[tree.owners], self.before[tree.owners])


@dataclass(frozen=True)
class Depths:
    order: Indices  # the rows: those with the same tokens together, and the most alike of them side by side
    forks: Indices  # for each of those, the first layer in which it differs from the one before it

    @classmethod
    def unshared(cls, rows: int) -> Self:
        return cls(indices(np.arange(rows)), indices(np.zeros(rows)))

    @classmethod
    def of(cls, tree: PrefixTree, variants: Variants, gain_ids: np.ndarray, rows: Indices) -> Self:
        """Find the depths of the tree's `rows`, which are then counted from 0.

        `gain_ids` is what `gain_ids_by_layer` gives. A layer past the last stands for the final norm.
        """
        ids = _variant_ids(variants.distinct, gain_ids)  # [layers + 1, variants]
        ranks = np.lexsort(ids[::-1]).argsort()
        paths, of_rows = _paths(tree)[rows], variants.reaching(tree)[rows]
        order = np.lexsort((ranks[of_rows], paths))
        differing = np.diff(ids[:, of_rows[order]], axis=1) != 0
        forks = np.where(differing.any(0), differing.argmax(0), len(ids))
        forks[np.diff(paths[order]) != 0] = 0
        return cls(indices(order), indices(np.concatenate([[0], forks])))

    def skipped(self, layers: int) -> int:
        """Return how often a row skips a layer, because another row has the same result there."""
        return int(np.minimum(self.forks, layers).sum())

    def leaders(self, layer: int) -> Indices:
        """Return each row's leader: the first row that is the same as it throughout that layer."""
        opens, leaders = self.forks <= layer, np.empty_like(self.order)
        leaders[self.order] = np.minimum.reduceat(self.order, np.flatnonzero(opens))[np.cumsum(opens) - 1]
        return leaders


def _variant_ids(variants: Sequence[Variant], gain_ids: np.ndarray) -> np.ndarray:
    """Return ids [layers + 1, variants]. Variants that agree below a layer, and in their id there, agree in it."""
    ids = np.pad(gain_ids[:, [variant.gain_row for variant in variants]], ((0, 1), (0, 0)))
    numbers: dict[tuple[int, Edit], int] = {}
    for column, variant in enumerate(variants):
        for edit in variant.edits:
            before = int(ids[edit.fork, column])
            ids[edit.fork, column] = numbers.setdefault((before, edit), -1 - len(numbers))
    return ids


def _paths(tree: PrefixTree) -> Indices:
    """Return a number for each row of a tree that stands for its token and all those before it."""
    numbers: dict[tuple[int, int], int] = {}
    paths, stack = [], [-1]
    for token, position in zip(tree.symbols.tolist(), tree.step.positions.tolist(), strict=True):
        del stack[position + 1 :]  # rows are in depth-first order
        stack.append(numbers.setdefault((stack[-1], token), len(numbers)))
        paths.append(stack[-1])
    return indices(paths)
