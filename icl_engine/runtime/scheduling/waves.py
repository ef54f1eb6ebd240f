"""A wave: requests that go through the model together, and what a pass needs to know of them."""

from dataclasses import replace
from functools import cached_property

import numpy as np
from torch import Tensor

from icl_engine.model.backends.ops import Ops
from icl_engine.model.step import indices
from icl_engine.runtime.interventions.gains import CallGains, gain_table, share_first_layer
from icl_engine.runtime.scheduling.depths import Depths, Variants
from icl_engine.runtime.scheduling.edits import Edits
from icl_engine.runtime.scheduling.request import Request
from icl_engine.runtime.scheduling.tree import PrefixTree


class Wave:
    """`gains` and `gain_ids` are those of the whole call. A wave has a `tree` only if its requests are sorted."""

    def __init__(self, ops: Ops, requests: list[Request], gains: CallGains, gain_ids: np.ndarray) -> None:
        used, rows = np.unique([request.prompt.gain_row for request in requests], return_inverse=True)
        self.ops, self.requests, self.gains, self.gain_ids = ops, requests, gains, gain_ids[:, used]
        self.used: list[int] = used.tolist()  # which of the call's masks each row of `table` holds
        self.gain_rows = indices(rows)  # each request's row of `table`
        self.prompts = [replace(requests[i].to_prefill, gain_row=row) for i, row in enumerate(rows.tolist())]

    @cached_property
    def places(self) -> dict[Request, int]:
        return {request: place for place, request in enumerate(self.requests)}

    @cached_property
    def tree(self) -> PrefixTree:
        return PrefixTree(self.prompts, self.ops.config.is_long)

    @cached_property
    def table(self) -> Tensor | None:
        return gain_table(self.gains, self.used, self.ops.device)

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
        if self.is_patched or share_first_layer(self.gain_ids):
            return Depths.of(self.tree, self.variants, self.gain_ids)
        return Depths.unshared(self.tree.rows)

    @property
    def skipped(self) -> int:
        return self.depths.skipped(self.ops.config.layers)

    @property
    def is_layerwise(self) -> bool:
        return self.is_patched or self.skipped > 0

    @property
    def work(self) -> int:
        """How many times the wave takes a row through a layer."""
        return self.tree.rows * self.ops.config.layers - self.skipped
