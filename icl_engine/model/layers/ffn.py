"""The feed-forward network, whose neurons a mask scales."""

from typing import Generic

from torch import Tensor

from icl_engine.model.backends.ops import Gains, Weight
from icl_engine.model.config import LayerSpec
from icl_engine.model.layers.batch import Hook, Product, Saved
from icl_engine.model.layers.weights import WeightReader


class GatedFFN(Generic[Weight]):
    """Computes down(gains * activation(gate(x)) * up(x))."""

    def __init__(self, read: WeightReader[Weight], spec: LayerSpec) -> None:
        self.ops, self.activation, config = read.ops, spec.activation, read.ops.config
        self.gate_up = read.matrix(config.names.gate_up, [config.neurons] * 2, config.hidden)
        self.down = read.matrix(["down_proj"], [config.hidden], config.neurons)

    def forward(self, x: Tensor, gains: Gains | None, hook: Hook | None, saved: Saved | None) -> Tensor:
        if saved is None:  # a backend may then fuse the two steps, and never store gate_up
            neurons = self.ops.gated(x, self.gate_up, gains, self.activation)
        else:
            saved["gate_up"] = self.ops.linear(x, self.gate_up)
            neurons = self.ops.swiglu(saved["gate_up"], gains, self.activation)
        if hook:
            hook("neurons", neurons)
        return self.ops.linear(neurons, self.down)

    def backward_to_gates(
        self, grad: Tensor, saved: Saved, gains: Gains | None, product: Product[Weight]
    ) -> tuple[Tensor, Tensor]:
        """Return the gradients of `gate_up` and of the gains, given that of the output."""
        grad_neurons = product(grad, self.down)
        return self.ops.swiglu_backward(grad_neurons, saved["gate_up"], gains, self.activation)

    def backward_to_input(self, grad_gate_up: Tensor, product: Product[Weight]) -> Tensor:
        return product(grad_gate_up, self.gate_up)
