"""What the parts of a block are given, besides their activations."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic

from torch import Tensor

from icl_engine.model.backends.ops import Plan, Weight
from icl_engine.model.config import Site

# A hook is called with the activations of each site inside a block. It may read them, or edit them in place.
Hook = Callable[[Site, Tensor], None]
# The activations that a block keeps for its backward pass, by name. Each has a row for each row of the step.
# The tape moves rows in place, so no tensor may be saved under two names.
Saved = dict[str, Tensor]
# What takes a gradient back through a weight: `Ops.linear_backward` or `Ops.linear_backward16`.
Product = Callable[[Tensor, Weight], Tensor]


@dataclass(frozen=True)
class Batch(Generic[Plan]):
    """A `Step` on the model's device."""

    tokens: Tensor
    positions: Tensor
    slots: Tensor
    gain_rows: Tensor
    plan: Plan
    long: bool = False
    outputs: tuple[Tensor, Plan] | None = None  # the rows that are read and their plan; None for all
    copied: tuple[Tensor, Tensor] | None = None  # slots of this step, and others that get a copy of each
    hook: Hook | None = None
