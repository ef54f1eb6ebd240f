"""Prompts that go through the model together, and what a pass needs to know of them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from torch import Tensor

from icl_engine.model.backends.ops import Ops
from icl_engine.model.step import Indices, indices
from icl_engine.runtime.interventions.gains import CallGains, gain_table
from icl_engine.runtime.scheduling.depths import Depths, Variants
from icl_engine.runtime.scheduling.edits import Edits
from icl_engine.runtime.scheduling.tree import MaskedPrompt, PrefixTree


@dataclass(frozen=True)
class Wave:
    """Only one whose members are sorted has a `tree`."""

    ops: Ops
    members: list[int]  # indices of the call's prompts
    prompts: list[MaskedPrompt]  # of each member, with its row of `table`
    gains: CallGains
    used: list[int]  # the call's mask for each row of `table`
    gain_marks: np.ndarray

    @classmethod
    def of(
        cls,
        ops: Ops,
        members: list[int],
        prompts: Sequence[MaskedPrompt],
        gains: CallGains,
        marks: np.ndarray,
    ) -> Self:
        """`prompts`, `gains` and their `marks` are the whole call's."""
        used, rows = np.unique([prompts[index].gain_row for index in members], return_inverse=True)
        own = [replace(prompts[i], gain_row=row) for row, i in zip(rows.tolist(), members, strict=True)]
        return cls(ops, members, own, gains, used.tolist(), marks[:, used])

    @cached_property
    def places(self) -> dict[int, int]:
        return {index: place for place, index in enumerate(self.members)}

    @cached_property
    def tree(self) -> PrefixTree:
        return PrefixTree(self.prompts, self.ops.config.is_long)

    @cached_property
    def table(self) -> Tensor | None:
        return gain_table(self.gains, self.used, self.ops.device)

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
        if self.is_patched or some_agree(self.gain_marks):
            return Depths.of(self.tree, self.variants, self.gain_marks)
        return Depths.unshared(self.tree.rows)

    @property
    def spared(self) -> int:
        return self.depths.spared(self.ops.config.layers)

    @property
    def is_layerwise(self) -> bool:
        return self.is_patched or self.spared > 0

    @property
    def work(self) -> int:
        """Passes of a row through a layer."""
        return self.tree.rows * self.ops.config.layers - self.spared


def some_agree(gain_marks: np.ndarray) -> bool:
    """Whether two masks are the same in the first layer."""
    return len(set(gain_marks[0].tolist())) < gain_marks.shape[1]
