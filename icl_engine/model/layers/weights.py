"""From a checkpoint's tensors to the form that a backend computes with."""

from collections.abc import Sequence
from typing import Any, Generic, Protocol

import torch
from torch import Tensor

from icl_engine.model.backends.ops import Ops, Weight
from icl_engine.model.config import down_proj


class Tensors(Protocol):
    @property
    def tied(self) -> bool:
        """Whether the head is the embedding."""

    def tensor(self, name: str, *shape: int) -> Tensor: ...


def read_norm(source: Tensors, ops: Ops, name: str, width: int) -> Tensor:
    return source.tensor(name, width).to(ops.device, torch.float32) + ops.config.norm_offset


class LayerReader(Generic[Weight]):
    """What the layer lacks is None."""

    def __init__(self, source: Tensors, ops: Ops[Weight, Any, Any], index: int) -> None:
        self.source, self.ops, self.config, self.index = source, ops, ops.config, index
        self.spec, self.prefix = self.config.specs[index], f"model.layers.{index}"
        self.queries, self.keys = (
            n * self.config.head_dim for n in (self.config.heads, self.config.kv_heads)
        )

    def _stacked(self, names: Sequence[str], outputs: Sequence[int], *inputs: int) -> Tensor:
        """Several tensors end to end, or the one that already holds them so."""
        parts = zip(names, outputs if len(names) > 1 else [sum(outputs)], strict=True)
        return torch.cat([self.source.tensor(f"{self.prefix}.{name}", rows, *inputs) for name, rows in parts])

    def _bias(self, modules: Sequence[str], outputs: Sequence[int]) -> Tensor:
        bias = self._stacked([f"self_attn.{module}.bias" for module in modules], outputs)
        return bias.to(self.ops.device, self.ops.dtype)

    def norm(self, module: str | None) -> Tensor | None:
        if module is None:
            return None
        return read_norm(self.source, self.ops, f"{self.prefix}.{module}.weight", self.config.hidden)

    def qkv(self) -> Weight:
        names = [f"self_attn.{module}.weight" for module in self.config.names.qkv]
        return self.ops.pack(self._stacked(names, [self.queries, self.keys, self.keys], self.config.hidden))

    def qkv_bias(self) -> Tensor | None:
        return (
            self._bias(self.config.names.qkv, [self.queries, self.keys, self.keys])
            if self.spec.qkv_bias
            else None
        )

    def head_norm(self) -> Tensor | None:
        """[heads + kv heads, head dim]"""
        if not self.spec.head_norm:
            return None
        dim, weights = self.config.head_dim, []
        for module, width in (("q_norm", self.queries), ("k_norm", self.keys)):
            stored = dim if self.spec.head_norm == "each-head" else width
            weight = read_norm(self.source, self.ops, f"{self.prefix}.self_attn.{module}.weight", stored)
            weights.append(weight.repeat(width // stored))
        return torch.cat(weights).view(-1, dim)

    def out(self) -> Weight:
        name = f"{self.prefix}.self_attn.o_proj.weight"
        return self.ops.pack(self.source.tensor(name, self.config.hidden, self.queries))

    def out_bias(self) -> Tensor | None:
        return self._bias(["o_proj"], [self.config.hidden]) if self.spec.out_bias else None

    def gate_up(self) -> Weight:
        names = [f"mlp.{module}.weight" for module in self.config.names.gate_up]
        return self.ops.pack(self._stacked(names, [self.config.neurons] * 2, self.config.hidden))

    def down(self) -> Weight:
        return self.ops.pack(
            self.source.tensor(down_proj(self.index), self.config.hidden, self.config.neurons)
        )
