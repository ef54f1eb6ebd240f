"""What the parts of a block are given, besides their activations."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, Literal

from torch import Tensor

from icl_engine.model.backends.ops import Plan, Weight
from icl_engine.model.config import Site

# What a hook is shown: a site, or the rotated queries, from which attention's weights are worked out.
Tap = Site | Literal["queries"]
# A hook is called with the activations of each tap inside a block. It may read them, or edit a site's in place.
# In a backward pass it is called with each site's gradient, which it may only read.
Hook = Callable[[Tap, Tensor], None]
LayerHook = Callable[[int, Tap, Tensor], None]  # a hook of the whole model, which is also told the layer
SUBLAYERS: tuple[Site, Site] = ("attention_output", "ffn_output")  # what a block adds to the residual
# The activations that a block keeps for its backward pass, by name. Each has a row for each row of the step.
# The tape moves rows in place, so no tensor may be saved under two names.
Saved = dict[str, Tensor]
# What takes a gradient back through a weight: `Ops.linear_backward` or `Ops.linear_backward16`.
Product = Callable[[Tensor, Weight], Tensor]


def no_hook(tap: Tap, values: Tensor) -> None:
    """The hook of a pass in which nothing is read or edited."""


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
    hook: Hook = no_hook
    # This is called with `qkv` and attention's output, and computes anew the heads that are cut off from some keys.
    cut: Callable[[Tensor, Tensor], None] | None = None
