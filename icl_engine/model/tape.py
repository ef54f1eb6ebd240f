"""A forward pass that is kept, and the backward passes over it."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from icl_engine.model.backends.ops import Gains
from icl_engine.model.config import Config
from icl_engine.model.layers.batch import LayerHook, Saved, no_hook
from icl_engine.model.step import Indices, Step, indices
from icl_engine.model.transformer import Transformer


@dataclass(frozen=True)
class FfnGradient:
    layer: int
    gate_up: Tensor  # the gradient of the gate and up products, [rows, gate_up_width]
    gains: Tensor  # the gradient of the gains, [neurons]
    middle: Tensor  # the residual that the FFN reads through `Block.ffn_norm`


def saved_per_row(config: Config) -> int:
    """Return how many numbers a tape holds for each row, its keys and values included."""
    names = config.names
    normed_outputs = sum(norms.after is not None for norms in (names.attention_norms, names.ffn_norms))
    residuals = 1 if config.specs[0].parallel else 2
    in_each = (residuals + normed_outputs) * config.hidden + 2 * config.qkv_width + config.gate_up_width
    return config.layers * in_each + sum(config.qkv_width for spec in config.specs if spec.head_norm)


class Tape:
    """A forward pass over a whole prefix tree (row i has slot i), kept for backward passes.

    A `hook` may scale and shift the sublayers' outputs. `backward` must then be given the scales.
    """

    def __init__(
        self, model: Transformer, step: Step, gains: Tensor | None = None, hook: LayerHook | None = None
    ) -> None:
        self.model, self.step, self.gains = model, step, gains  # gains: [layers, neurons]
        self.cache = model.new_cache(len(step.tokens))
        self.saved: list[Saved] = [{} for _ in model.layers]
        self.saved_by_norm: Saved = {}
        self.order = step.slots.copy()  # which of the tree's rows lies in each place
        batch = model.prepare(replace(step, gain_rows=np.zeros_like(step.gain_rows), outputs=step.slots))
        self.gain_rows = batch.gain_rows
        table = None if gains is None else gains[:, None]
        self.hidden = model.forward(batch, self.cache, table, [*self.saved, self.saved_by_norm], hook)

    def logits(self, rows: Indices) -> Tensor:
        return self.model.logits(self.hidden[self.model.ops.upload(rows)])

    def logits_backward(self, rows: Indices, grad_logits: Tensor) -> Tensor:
        """Return the gradient of `hidden[rows]`, which `backward` takes, given that of `logits(rows)`."""
        return self.model.logits_backward(grad_logits, self.hidden[self.model.ops.upload(rows)])

    def backward(
        self,
        rows: Indices,
        grad_read: Tensor,
        path: Indices | None = None,
        in_16_bits: bool = False,
        hook: LayerHook | None = None,
        scales: Tensor | None = None,
    ) -> Iterator[FfnGradient]:
        """Yield each FFN's gradients, last layer first, given the gradient of `hidden[rows]`. It can be left early.

        `path` is the rows of one prompt: the pass then covers that prompt alone. Prompts must come in the tree's
        order, and no pass over the whole tree after them. `in_16_bits` lets the products round their operands.
        `hook` is called with a layer, a site and its gradient. Attention's sites come after the layer is yielded.
        `scales` [layers, 2] is what the forward pass multiplied attention's and the FFN's outputs by.
        """
        model, ops, spans, positions = self.model, self.model.ops, self.step.spans, self.step.positions
        self._bring_to_front(self.step.slots if path is None else path)
        if path is not None:
            rows = indices(np.searchsorted(path, rows))
            spans, positions = indices([[0, len(path), 0, 0, len(path)]]), positions[path]
        count, product = len(positions), ops.linear_backward16 if in_16_bits else ops.linear_backward
        plan = ops.plan_backward(spans, positions)
        rotations = model.rotations(ops.upload(positions), self.step.long)

        # A row may be read twice. A product sums its gradients, since index_add_ on CUDA has no fixed order.
        distinct, inverse = np.unique(rows, return_inverse=True)
        spread = ops.upload(indices(inverse == np.arange(len(distinct))[:, None])).to(ops.dtype)
        grad_hidden, grad = torch.zeros_like(self.hidden[:count]), torch.zeros_like(self.hidden[:count])
        grad_hidden[ops.upload(indices(distinct))] = spread @ grad_read
        model.norm.add_backward(grad_hidden, _first_rows(self.saved_by_norm, count), grad)

        for index in reversed(range(len(model.layers))):
            block, cache = model.layers[index], self.cache[index]
            saved = _first_rows(self.saved[index], count)
            gains = None if self.gains is None else Gains(self.gains[index, None], self.gain_rows[:count])
            # The last FFN has a gradient in only a few rows, too few for rounding errors to average out.
            to_gates = ops.linear_backward if block is model.layers[-1] else product
            in_layer = partial(hook, index) if hook else no_hook
            of_attention, of_ffn = (None, None) if scales is None else scales[index]
            grad_gate_up, grad_gains = block.backward_to_gates(grad, saved, gains, to_gates, in_layer, of_ffn)
            yield FfnGradient(index, grad_gate_up, grad_gains, saved[block.ffn_norm.input_name])
            if index or hook:
                block.backward_to_input(
                    grad, grad_gate_up, saved, plan, rotations[index], cache, product, in_layer, of_attention
                )

    def _bring_to_front(self, path: Indices) -> None:
        """Write a prompt's rows over those of the one before it, which leaves what they share where it is."""
        if not len(stale := np.flatnonzero(self.order[: len(path)] != path)):
            return
        places, moved = slice(stale[0], len(path)), path[stale[0] :]
        assert (self.order[moved] == moved).all(), "the prompt's rows were written over"
        self.order[places], read = moved, self.model.ops.upload(moved)
        self.cache[:, :, :, places] = self.cache.index_select(3, read)
        for saved in (self.saved_by_norm, *self.saved):
            for values in saved.values():
                values[places] = values.index_select(0, read)


def _first_rows(saved: Saved, count: int) -> Saved:
    return {name: values[:count] for name, values in saved.items()}
