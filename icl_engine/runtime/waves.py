"""Cutting a call's prompts into waves that fit the KV memory, so that each shares as much as it can."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from torch import Tensor

from icl_engine.model.ops import Ops
from icl_engine.model.step import Indices, indices
from icl_engine.runtime.depths import Depths, Variants, mark_gains
from icl_engine.runtime.edits import Edits
from icl_engine.runtime.gains import gain_table
from icl_engine.runtime.tree import MaskedPrompt, PrefixTree, in_groups

MOST_SEQUENCES = 256  # in a wave: bounds the logits and the table of gains
MOST_IN_A_SWEEP = 4096  # where nothing is decoded: one prompt may come with a patch for each head


@dataclass(frozen=True)
class Wave:
    ops: Ops
    members: list[int]  # indices of the prompts, in the tree's order
    prompts: list[MaskedPrompt]  # of each member, with its row of `table`
    gains: list[Tensor | None]
    gain_marks: np.ndarray

    @cached_property
    def tree(self) -> PrefixTree:
        return PrefixTree(self.prompts, self.ops.config.is_long)

    @cached_property
    def table(self) -> Tensor | None:
        return gain_table(self.gains, self.ops.device)

    @cached_property
    def gain_rows(self) -> Indices:
        return indices([prompt.gain_row for prompt in self.prompts])

    @cached_property
    def variants(self) -> Variants:
        return Variants.of(self.prompts)

    @cached_property
    def edits(self) -> Edits:
        return Edits(self.ops, self.variants.distinct)

    @cached_property
    def is_patched(self) -> bool:
        return any(prompt.edits for prompt in self.prompts)

    @cached_property
    def depths(self) -> Depths:
        if self.is_patched or _some_agree(self.gain_marks):
            return Depths.of(self.tree, self.variants, self.gain_marks)
        return Depths.unshared(self.tree.rows)

    @property
    def spared(self) -> int:
        return self.depths.spared(self.ops.config.layers)

    @property
    def work(self) -> int:
        """Passes of a row through a layer."""
        return self.tree.rows * self.ops.config.layers - self.spared


def _some_agree(gain_marks: np.ndarray) -> bool:
    return len(set(gain_marks[0].tolist())) < gain_marks.shape[1]


class Waves:
    """`budget` is a wave's slots, of which each prompt needs `extra` for its response. None is for no decoding."""

    def __init__(
        self,
        ops: Ops,
        prompts: Sequence[MaskedPrompt],
        gains: Sequence[Tensor | None],
        budget: int,
        extra: int | None,
    ) -> None:
        self.ops, self.prompts, self.gains, self.budget, self.extra = ops, prompts, gains, budget, extra or 0
        self.gain_marks = mark_gains(gains, ops.config.layers, ops.config.neurons)
        self.is_sweep = _some_agree(self.gain_marks) or any(prompt.edits for prompt in prompts)
        is_wide = self.is_sweep and extra is None and len(gains) <= MOST_SEQUENCES
        self.most = MOST_IN_A_SWEEP if is_wide else MOST_SEQUENCES

    def __iter__(self) -> Iterator[Wave]:
        groups = self._by_variant(range(len(self.prompts)))
        if self.is_sweep and len(groups) > 1 and (by_text := self._by_text()):
            groups = min(groups, by_text, key=self._work)
        return map(self._wave, groups)

    def _by_variant(self, members: Sequence[int]) -> list[list[int]]:
        """One mask's prompts after another's, which shares the most tokens."""
        prompts = [self.prompts[index] for index in members]
        groups = in_groups(prompts, self.budget, self.most, self.extra, self.ops.config.is_long)
        return [[members[place] for place in group] for group in groups]

    def _by_text(self) -> list[list[int]] | None:
        """A few texts at a time, under all their masks and patches, which shares the most layers."""
        variants = len({(prompt.gain_row, prompt.everywhere) for prompt in self.prompts})
        if variants == 1:
            return None
        texts = [MaskedPrompt(0, prompt.tokens) for prompt in self.prompts]
        rows = max(self.budget // variants, 2 * max(len(text.tokens) for text in texts))
        count = max(1, self.most // variants) * variants
        return [group for few in in_groups(texts, rows, count) for group in self._by_variant(few)]

    def _work(self, groups: list[list[int]]) -> int:
        return sum(self._wave(members).work for members in groups)

    def _wave(self, members: list[int]) -> Wave:
        used, rows = np.unique([self.prompts[index].gain_row for index in members], return_inverse=True)
        own = [replace(self.prompts[i], gain_row=row) for row, i in zip(rows.tolist(), members, strict=True)]
        return Wave(self.ops, members, own, [self.gains[index] for index in used], self.gain_marks[:, used])
