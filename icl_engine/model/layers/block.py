"""The one block of every family, forward and backward. Weights are frozen: only activations have gradients.

    middle = input + attention_output_norm(attention(attention_norm(input)))
    output = middle + ffn_output_norm(ffn(ffn_norm(middle)))

In a parallel block the FFN reads `input` in place of `middle`.
The residual stream is passed on as `residual` and `update`, so that the next norm sums them in its own pass.
"""

from typing import Generic

from torch import Tensor

from icl_engine.model.backends.ops import BackwardPlan, Gains, Plan, Weight
from icl_engine.model.config import LayerSpec
from icl_engine.model.layers.attention import Attention
from icl_engine.model.layers.batch import Batch, Hook, Product, Saved
from icl_engine.model.layers.ffn import FFN
from icl_engine.model.layers.norm import read_norm
from icl_engine.model.layers.weights import WeightReader


class Block(Generic[Weight, Plan, BackwardPlan]):
    def __init__(self, read: WeightReader[Weight], spec: LayerSpec) -> None:
        names, self.is_parallel = read.ops.config.names, spec.parallel
        self.attention_norm = read_norm(read, names.attention_norms.before, "input")
        self.attention = Attention[Weight, Plan, BackwardPlan](read.inside(names.attention), spec)
        self.attention_output_norm = read_norm(read, names.attention_norms.after, "attention_output")
        self.ffn_norm = read_norm(read, names.ffn_norms.before, "input" if spec.parallel else "middle")
        self.ffn = FFN(read, spec)
        self.ffn_output_norm = read_norm(read, names.ffn_norms.after, "ffn_output")

    def forward(
        self,
        residual: Tensor,
        update: Tensor | None,
        batch: Batch[Plan],
        rotation: Tensor,
        cache: Tensor,
        gain_table: Tensor | None,  # [masks, neurons]
        is_last: bool,
        saved: Saved | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        """Return the next `residual` and `update`. What the backward pass reads is added to `saved`."""
        plan, gain_rows = batch.plan, batch.gain_rows
        residual, x = self.attention_norm.add_forward(residual, update, saved)
        qkv = self.attention.project(x, batch, rotation, cache, saved)
        if is_last and batch.outputs:  # of the other rows, nothing is read beyond their keys and values
            read, plan = batch.outputs
            qkv, residual, gain_rows = qkv[read], residual[read], gain_rows[read]
            if not len(read):
                return residual, None
        x = self.attention.attend(qkv, cache, plan, batch, saved)
        batch.hook("attention_output", attended := self.attention_output_norm.forward(x, saved))

        residual, x = self.ffn_norm.add_forward(residual, None if self.is_parallel else attended, saved)
        gains = None if gain_table is None else Gains(gain_table, gain_rows)
        x = self.ffn.forward(x, gains, batch.hook, saved)
        batch.hook("ffn_output", update := self.ffn_output_norm.forward(x, saved))
        return residual, update.add_(attended) if self.is_parallel else update

    def backward_to_gates(
        self,
        grad: Tensor,
        saved: Saved,
        gains: Gains | None,
        product: Product[Weight],
        hook: Hook,
        scale: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Return the gradients of the FFN's `gate_up` and of the gains, given that of the block's output.

        `scale` is what a hook multiplied the sublayer's output by, here and in `backward_to_input`.
        """
        hook("residual", grad)
        hook("ffn_output", grad)
        grad_x = self.ffn_output_norm.backward(grad if scale is None else grad * scale, saved)
        return self.ffn.backward_to_gates(grad_x, saved, gains, product, hook)

    def backward_to_input(
        self,
        grad: Tensor,
        grad_gate_up: Tensor,
        saved: Saved,
        plan: BackwardPlan,
        rotation: Tensor,
        cache: Tensor,
        product: Product[Weight],
        hook: Hook,
        scale: Tensor | None = None,
    ) -> None:
        """Finish the backward pass: `grad` becomes the gradient of the block's input, in place."""
        grad_ffn_input = self.ffn.backward_to_input(grad_gate_up, product)
        if not self.is_parallel:
            self.ffn_norm.add_backward(grad_ffn_input, saved, grad)
        hook("attention_output", grad)
        grad_x = self.attention_output_norm.backward(grad if scale is None else grad * scale, saved)
        grad_x = self.attention.backward(grad_x, saved, plan, rotation, cache, product, hook)
        self.attention_norm.add_backward(grad_x, saved, grad)
        if self.is_parallel:
            self.ffn_norm.add_backward(grad_ffn_input, saved, grad)
