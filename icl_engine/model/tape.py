"""The backward pass. Weights are frozen, so it carries activation gradients alone."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from icl_engine.model.config import Config
from icl_engine.model.llama import Llama
from icl_engine.model.reference import Gains
from icl_engine.model.step import Indices, Step, indices


@dataclass(frozen=True)
class Saved:
    """One layer's activations, a row of each for each row of the step."""

    input: Tensor
    qkv: Tensor
    attended: Tensor
    log_sum_exp: Tensor | None
    middle: Tensor  # the residual between attention and the FFN
    gate_up: Tensor

    def select(self, rows: Tensor) -> "Saved":
        return Saved(*(None if t is None else t.index_select(0, rows) for t in vars(self).values()))  # type: ignore[arg-type]


@dataclass(frozen=True)
class FfnGradient:
    layer: int
    gate_up: Tensor  # [rows, 2 * neurons]
    gains: Tensor  # [neurons]
    middle: Tensor  # the FFN's input, before its norm


def saved_per_row(config: Config) -> int:
    """How many numbers a tape holds for each row, its keys and values included."""
    return config.layers * 2 * (config.hidden + config.qkv_width + config.neurons)


class Tape:
    """A forward pass over a whole prefix tree (row i has slot i), kept for any number of backward passes."""

    def __init__(self, model: Llama, step: Step, gains: Tensor | None = None) -> None:
        self.model, self.step, self.gains = model, step, gains  # gains: [layers, neurons]
        ops = model.ops
        self.cache, self.saved = model.new_cache(len(step.tokens)), []
        plan, slots = ops.plan_attention(step.spans, step.positions), ops.upload(step.slots)
        self.rotation = model.rotation(ops.upload(step.positions))
        residual, update = ops.embed(ops.upload(step.tokens), model.embedding), None
        for index, (layer, stored) in enumerate(zip(model.layers, self.cache, strict=True)):
            qkv = ops.linear(ops.add_norm(residual, update, layer.attention_norm), layer.qkv)
            ops.rope_store(qkv, self.rotation, slots, stored)
            attended, log_sum_exp = ops.attention(qkv, stored, plan)
            middle = residual.clone()
            x = ops.add_norm(middle, ops.linear(attended, layer.out), layer.ffn_norm)
            gate_up = ops.linear(x, layer.gate_up)
            update = ops.linear(ops.swiglu(gate_up, self._gains(index, len(x))), layer.down)
            self.saved.append(Saved(residual, qkv, attended, log_sum_exp, middle, gate_up))
            residual = middle.clone()
        self.hidden = ops.add_norm(residual, update, model.norm)
        self.residual = residual

    def _gains(self, layer: int, rows: int) -> Gains | None:
        if self.gains is None:
            return None
        return Gains(self.gains[layer, None], torch.zeros(rows, dtype=torch.int32, device=self.gains.device))

    def logits(self, rows: Indices) -> Tensor:
        return self.model.logits(self.hidden[self.model.ops.upload(rows)])

    def backward(
        self, rows: Indices, grad_logits: Tensor, path: Indices | None = None
    ) -> Iterator[FfnGradient]:
        """From the gradient of `logits(rows)`, each FFN's gradients, last layer first. Stop when you have enough.

        `path` is the rows of one prompt, ascending: the pass then covers that prompt alone.
        """
        model, ops, spans, positions = self.model, self.model.ops, self.step.spans, self.step.positions
        residual, rotation = self.residual, self.rotation
        if path is not None:
            chosen, rows = ops.upload(path), indices(np.searchsorted(path, rows))
            spans, positions = indices([[0, len(path), 0, 0, len(path)]]), positions[path]
            residual, rotation = residual[chosen], rotation[chosen]
        plan = ops.plan_backward(spans, positions)

        # A row may be read twice. A product sums its gradients, since index_add_ on CUDA has no fixed order.
        distinct, inverse = np.unique(rows, return_inverse=True)
        spread = torch.from_numpy(inverse == np.arange(len(distinct))[:, None]).to(ops.device, ops.dtype)
        grad_hidden, grad = torch.zeros_like(residual), torch.zeros_like(residual)
        grad_hidden[ops.upload(indices(distinct))] = spread @ ops.linear_backward(
            grad_logits.to(ops.dtype), model.head
        )
        ops.norm_backward(grad_hidden, residual, model.norm, grad)

        for index in reversed(range(len(model.layers))):
            layer, saved, stored = model.layers[index], self.saved[index], self.cache[index]
            if path is not None:
                saved, stored = saved.select(chosen), stored.index_select(2, chosen)
            grad_active = ops.linear_backward(grad, layer.down)
            grad_gate_up, grad_gains = ops.swiglu_backward(
                grad_active, saved.gate_up, self._gains(index, len(grad))
            )
            yield FfnGradient(index, grad_gate_up, grad_gains, saved.middle)
            if index == 0:
                return
            ops.norm_backward(
                ops.linear_backward(grad_gate_up, layer.gate_up), saved.middle, layer.ffn_norm, grad
            )
            grad_attended = ops.linear_backward(grad, layer.out)
            grad_qkv = ops.attention_backward(
                grad_attended, saved.qkv, stored, plan, saved.attended, saved.log_sum_exp, rotation
            )
            ops.norm_backward(
                ops.linear_backward(grad_qkv, layer.qkv), saved.input, layer.attention_norm, grad
            )
