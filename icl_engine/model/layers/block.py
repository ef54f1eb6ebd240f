"""The one block of every family, forward and backward. Weights are frozen: only activations have gradients."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, NamedTuple

import torch
from torch import Tensor

from icl_engine.model.backends.ops import Attended, BackwardPlan, Gains, Ops, Plan, Weight
from icl_engine.model.config import Site
from icl_engine.model.layers.weights import LayerReader, Tensors


@dataclass(frozen=True)
class Batch(Generic[Plan]):
    """A step on the model's device."""

    tokens: Tensor
    positions: Tensor
    slots: Tensor
    gain_rows: Tensor
    plan: Plan
    long: bool = False
    outputs: tuple[Tensor, Plan] | None = None  # the rows that are read and their plan; None for all
    # Slots of this step, and others that get their keys and values.
    copied: tuple[Tensor, Tensor] | None = None
    # May read the heads and the neurons, or edit them in place.
    tap: Callable[[Site, Tensor], None] | None = None


class Stream(NamedTuple):
    """The residual stream is `residual + update`. The sum waits, to be made in one pass with the next norm."""

    residual: Tensor
    update: Tensor | None


class Saved(NamedTuple):
    """What the backward pass reads of one layer: a row of each for each row of the step."""

    input: Tensor
    projected: Tensor | None  # qkv before its norms, if it has them
    qkv: Tensor
    attended: Tensor
    log_sum_exp: Tensor | None
    attention_output: Tensor | None  # before its norm, if it has one
    middle: Tensor  # the residual between attention and the FFN
    gate_up: Tensor
    ffn_output: Tensor | None  # before its norm, if it has one

    def first(self, rows: int) -> "Saved":
        return Saved._make(None if each is None else each[:rows] for each in self)


class Block(Generic[Weight, Plan, BackwardPlan]):
    def __init__(self, source: Tensors, ops: Ops[Weight, Plan, BackwardPlan], index: int) -> None:
        self.ops, self.spec = ops, ops.config.specs[index]
        read, names = LayerReader(source, ops, index), ops.config.names
        self.before_attention, self.after_attention = map(read.norm, names.attention_norms)
        self.before_ffn, self.after_ffn = map(read.norm, names.ffn_norms)
        self.qkv, self.qkv_bias, self.head_norm = read.qkv(), read.qkv_bias(), read.head_norm()
        self.out, self.out_bias = read.out(), read.out_bias()
        self.gate_up, self.down = read.gate_up(), read.down()

    def forward(
        self,
        stream: Stream,
        batch: Batch[Plan],
        rotation: Tensor,
        cache: Tensor,
        table: Tensor | None,
        last: bool,
        tape: list[Saved] | None,
    ) -> Stream:
        """`table` is the gains, [masks, neurons]. With a `tape`, what the backward pass reads is added to it."""
        ops, spec, plan, gain_rows = self.ops, self.spec, batch.plan, batch.gain_rows
        residual, x = self._enter(stream, self.before_attention, in_place=tape is None)
        qkv = projected = ops.linear(x, self.qkv, self.qkv_bias)
        if spec.head_norm and self.head_norm is not None:
            qkv = ops.norm_heads(projected, self.head_norm, spec.head_norm)
        ops.rope_store(qkv, rotation, batch.slots, cache)
        if batch.copied:
            sources, targets = batch.copied
            cache[:, :, targets] = cache[:, :, sources]
        if last and batch.outputs:  # of the other rows, nothing is read beyond their keys and values
            read, plan = batch.outputs
            qkv, residual, gain_rows = qkv[read], residual[read], gain_rows[read]
            if not len(read):
                return Stream(residual, None)
        attended = ops.attention(qkv, cache, plan, spec)
        if batch.tap:
            batch.tap("heads", attended.output)
        attention_output = ops.linear(attended.output, self.out, self.out_bias)
        stream = Stream(residual, self._norm(attention_output, self.after_attention))

        middle, x = self._enter(stream, self.before_ffn, in_place=tape is None)
        gains = None if table is None else Gains(table, gain_rows)
        if tape is None:  # a backend may then never store gate_up
            neurons = ops.gated(x, self.gate_up, gains, spec.activation)
            if batch.tap:
                batch.tap("neurons", neurons)
            ffn_output = ops.linear(neurons, self.down)
        else:
            gate_up = ops.linear(x, self.gate_up)
            ffn_output = ops.linear(ops.swiglu(gate_up, gains, spec.activation), self.down)
            saved = Saved(
                input=residual,
                projected=None if self.head_norm is None else projected,
                qkv=qkv,
                attended=attended.output,
                log_sum_exp=attended.log_sum_exp,
                attention_output=None if self.after_attention is None else attention_output,
                middle=middle,
                gate_up=gate_up,
                ffn_output=None if self.after_ffn is None else ffn_output,
            )
            tape.append(saved)
        return Stream(middle, self._norm(ffn_output, self.after_ffn))

    def _enter(self, stream: Stream, norm: Tensor | None, in_place: bool) -> tuple[Tensor, Tensor]:
        """The summed residual, and what the next sublayer is given of it."""
        residual, update = stream
        if update is None:
            return residual, self._norm(residual, norm)
        if norm is None:
            summed = residual.add_(update) if in_place else residual + update
            return summed, summed
        if in_place:
            return residual, self.ops.add_norm(residual, update, norm)
        return self.ops.sum_and_norm(residual, update, norm)

    def _norm(self, x: Tensor, weight: Tensor | None) -> Tensor:
        return x if weight is None else self.ops.add_norm(x, None, weight)

    def ffn_input(self, middle: Tensor) -> Tensor:
        return self._norm(middle, self.before_ffn)

    def backward_to_gates(self, grad: Tensor, saved: Saved, gains: Gains | None) -> tuple[Tensor, Tensor]:
        """From the gradient of the block's output, those of `gate_up` and of the gains."""
        grad_active = self.ops.linear_backward(
            self._back_from_residual(grad, saved.ffn_output, self.after_ffn), self.down
        )
        return self.ops.swiglu_backward(grad_active, saved.gate_up, gains, self.spec.activation)

    def backward_to_input(
        self,
        grad: Tensor,
        grad_gate_up: Tensor,
        saved: Saved,
        plan: BackwardPlan,
        rotation: Tensor,
        cache: Tensor,
    ) -> None:
        """The rest of the way: `grad` becomes the gradient of the block's input."""
        ops, spec = self.ops, self.spec
        self._back_to_residual(
            ops.linear_backward(grad_gate_up, self.gate_up), saved.middle, self.before_ffn, grad
        )
        grad_attended = ops.linear_backward(
            self._back_from_residual(grad, saved.attention_output, self.after_attention), self.out
        )
        attended = Attended(saved.attended, saved.log_sum_exp)
        grad_qkv = ops.attention_backward(grad_attended, saved.qkv, cache, plan, spec, attended, rotation)
        if spec.head_norm and self.head_norm is not None and saved.projected is not None:
            ops.norm_heads_backward(grad_qkv, saved.projected, self.head_norm, spec.head_norm)
        self._back_to_residual(
            ops.linear_backward(grad_qkv, self.qkv), saved.input, self.before_attention, grad
        )

    def _back_from_residual(self, grad: Tensor, output: Tensor | None, norm: Tensor | None) -> Tensor:
        """The gradient of a sublayer's output."""
        if output is None or norm is None:
            return grad
        self.ops.norm_backward(grad, output, norm, through := torch.zeros_like(grad))
        return through

    def _back_to_residual(self, grad_x: Tensor, residual: Tensor, norm: Tensor | None, grad: Tensor) -> None:
        """Add to `grad` what comes through a sublayer's input."""
        if norm is None:
            grad += grad_x
        else:
            self.ops.norm_backward(grad_x, residual, norm, grad)
