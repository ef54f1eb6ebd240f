"""Applying a wave's edits. All those of one layer and site are one table, with a line for each variant."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from icl_engine.model.backends.ops import Ops
from icl_engine.model.config import Site
from icl_engine.model.step import Indices, indices
from icl_engine.runtime.interventions.patches import Edit
from icl_engine.runtime.scheduling.depths import Variant


class _Table(NamedTuple):
    lines: Indices  # each variant's line of the table, or -1 if it has no edit here
    replaced: Tensor  # bool [lines, width]
    added: Tensor  # float32 [lines, width]


class Edits:
    def __init__(self, ops: Ops, variants: Sequence[Variant]) -> None:
        self.ops, self.count = ops, len(variants)
        by_place: dict[tuple[int, Site], dict[int, list[Edit]]] = defaultdict(lambda: defaultdict(list))
        for number, variant in enumerate(variants):
            for edit in variant.edits:
                by_place[edit.layer, edit.site][number].append(edit)
        self.tables = {(layer, site): self._table(site, edits) for (layer, site), edits in by_place.items()}

    def _table(self, site: Site, by_variant: Mapping[int, Sequence[Edit]]) -> _Table:
        shape = (len(by_variant), self.ops.config.width(site))
        lines, replaced, added = np.full(self.count, -1), np.zeros(shape, bool), np.zeros(shape, np.float32)
        for line, (variant, edits) in enumerate(by_variant.items()):
            lines[variant] = line
            for edit in edits:
                values = np.frombuffer(edit.values, np.float32)
                covered = line, slice(edit.column, edit.column + len(values))
                if edit.adds:
                    added[covered] += values
                else:
                    replaced[covered], added[covered] = True, values
        return _Table(indices(lines), *(torch.from_numpy(x).to(self.ops.device) for x in (replaced, added)))

    def apply(self, layer: int, site: Site, activations: Tensor, variants: Indices) -> None:
        """Edit the activations in place. `variants` has each row's variant."""
        if (table := self.tables.get((layer, site))) is None:
            return
        lines = table.lines[variants]
        if len(edited := np.flatnonzero(lines >= 0)):
            rows, own = self.ops.upload(indices(edited)), self.ops.upload(lines[edited])
            kept = activations[rows].masked_fill_(table.replaced[own], 0)
            activations[rows] = kept.add_(table.added[own])
