"""The Llama/Mistral forward pass."""

from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from icl_engine.model.checkpoint import down_proj
from icl_engine.model.reference import Gains, ReferenceOps
from icl_engine.model.step import Step, keep_rows
from icl_engine.vector_math import settle_vector_math


class Tensors(Protocol):
    def __contains__(self, name: str) -> bool: ...
    def tensor(self, name: str, *shape: int) -> Tensor: ...


@dataclass(frozen=True)
class Layer:
    attention_norm: Tensor
    qkv: Any
    out: Any
    ffn_norm: Tensor
    gate_up: Any
    down: Any


@dataclass(frozen=True)
class Batch:
    """A step on the model's device."""

    tokens: Tensor
    positions: Tensor
    slots: Tensor
    gain_rows: Tensor
    plan: Any
    outputs: Tensor | None = None  # None where every row is read
    output_plan: Any = None


class Llama:
    def __init__(self, source: Tensors, ops: ReferenceOps) -> None:
        settle_vector_math()
        self.ops, self.config = ops, ops.config
        shape = (self.config.vocab, self.config.hidden)
        embedding, head = "model.embed_tokens.weight", "lm_head.weight"
        if self.config.tied and embedding not in source:
            embedding = head
        self.embedding = ops.pack(source.tensor(embedding, *shape))
        # As in transformers, a stored head that differs from the embedding outweighs the config.
        tied = self.config.tied and (
            head not in source or source.tensor(head, *shape).equal(source.tensor(embedding, *shape))
        )
        self.head = self.embedding if tied else ops.pack(source.tensor(head, *shape))
        self.norm = self._read_norm(source, "model.norm")
        self.layers = [self._read_layer(source, index) for index in range(self.config.layers)]
        self.frequencies = torch.tensor(self.config.frequencies, dtype=torch.float32, device=ops.device)

    def _read_norm(self, source: Tensors, name: str) -> Tensor:
        return source.tensor(f"{name}.weight", self.config.hidden).to(
            self.ops.device, self.ops.dtype, copy=True
        )

    def _read_layer(self, source: Tensors, index: int) -> Layer:
        config, pack, prefix = self.config, self.ops.pack, f"model.layers.{index}"
        queries, keys = config.heads * config.head_dim, config.kv_heads * config.head_dim

        def stacked(block: str, **outputs: int) -> Any:
            names = {f"{prefix}.{block}.{name}_proj.weight": rows for name, rows in outputs.items()}
            return pack(torch.cat([source.tensor(name, rows, config.hidden) for name, rows in names.items()]))

        return Layer(
            attention_norm=self._read_norm(source, f"{prefix}.input_layernorm"),
            qkv=stacked("self_attn", q=queries, k=keys, v=keys),
            out=pack(source.tensor(f"{prefix}.self_attn.o_proj.weight", config.hidden, queries)),
            ffn_norm=self._read_norm(source, f"{prefix}.post_attention_layernorm"),
            gate_up=stacked("mlp", gate=config.neurons, up=config.neurons),
            down=pack(source.tensor(down_proj(index), config.hidden, config.neurons)),
        )

    def new_cache(self, capacity: int) -> Tensor:
        config = self.config
        shape = (config.layers, 2, config.kv_heads, capacity, config.head_dim)
        return torch.empty(shape, dtype=self.ops.dtype, device=self.ops.device)

    def rotation(self, positions: Tensor) -> Tensor:
        angles = positions[:, None].float() * self.frequencies
        return torch.cat([angles.cos(), angles.sin()], -1)

    def prepare(self, step: Step) -> Batch:
        ops = self.ops
        tokens, positions, slots, gain_rows = map(
            ops.upload, (step.tokens, step.positions, step.slots, step.gain_rows)
        )
        plan = ops.plan_attention(step.spans, step.positions)
        if len(step.outputs) == len(step.tokens):
            return Batch(tokens, positions, slots, gain_rows, plan)
        output_plan = ops.plan_attention(keep_rows(step.spans, step.outputs), step.positions[step.outputs])
        return Batch(tokens, positions, slots, gain_rows, plan, ops.upload(step.outputs), output_plan)

    def forward(self, batch: Batch, cache: Tensor, table: Tensor | None) -> Tensor:
        """The final hidden state of the output rows. `table` is the gains, [layers, masks, neurons]."""
        ops, plan, gain_rows = self.ops, batch.plan, batch.gain_rows
        rotation = self.rotation(batch.positions)
        residual, update = ops.embed(batch.tokens, self.embedding), None
        for index, (layer, stored) in enumerate(zip(self.layers, cache, strict=True)):
            qkv = ops.linear(ops.add_norm(residual, update, layer.attention_norm), layer.qkv)
            ops.rope_store(qkv, rotation, batch.slots, stored)
            if layer is self.layers[-1] and (read := batch.outputs) is not None:
                # Of the other rows, nothing is read beyond their keys and values.
                qkv, residual, gain_rows, plan = qkv[read], residual[read], gain_rows[read], batch.output_plan
                if not len(read):
                    return residual
            attended, _ = ops.attention(qkv, stored, plan)
            x = ops.add_norm(residual, ops.linear(attended, layer.out), layer.ffn_norm)
            gains = None if table is None else Gains(table[index], gain_rows)
            update = ops.linear(ops.gated(x, layer.gate_up, gains), layer.down)
        return ops.add_norm(residual, update, self.norm)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.ops.linear(hidden, self.head).float()
