"""The whole model: the embedding, the blocks, the final norm and the head."""

from dataclasses import replace
from functools import partial
from typing import Generic

import torch
from torch import Tensor

from icl_engine.model.backends.ops import BackwardPlan, Ops, Plan, Weight
from icl_engine.model.config import HEAD, HEAD_BIAS
from icl_engine.model.layers.batch import Batch, LayerHook, Saved
from icl_engine.model.layers.block import Block
from icl_engine.model.layers.norm import read_norm
from icl_engine.model.layers.weights import Tensors, WeightReader
from icl_engine.model.step import Indices, Step, keep_rows
from icl_engine.torch_modes import settle_vector_math


class Transformer(Generic[Weight, Plan, BackwardPlan]):
    def __init__(self, source: Tensors, ops: Ops[Weight, Plan, BackwardPlan]) -> None:
        settle_vector_math()
        self.ops, self.config = ops, ops.config
        config, names = self.config, self.config.names
        read, shape = WeightReader(source, ops, names.trunk), (config.vocab, config.hidden)
        self.embedding = ops.pack(source.tensor(names.embedding_weight, *shape))
        self.positions = read.positions(names.positions) if names.positions else None
        self.head = self.embedding if source.tied else ops.pack(source.tensor(HEAD, *shape))
        self.head_bias = None
        if config.head_bias:
            self.head_bias = source.tensor(HEAD_BIAS, config.vocab).to(ops.device, ops.dtype, copy=True)
        self.norm = read_norm(read, names.final_norm, "output")
        self.layers: list[Block[Weight, Plan, BackwardPlan]] = [
            Block(read.inside(f"{names.layers}.{index}"), spec) for index, spec in enumerate(config.specs)
        ]
        # The scale is rounded to the activations' type, as in transformers.
        self.embedding_scale = torch.tensor(config.embedding_scale, dtype=ops.dtype).item()
        self.ropes = list(dict.fromkeys(spec.rope for spec in config.specs))
        self.rope_of_layer = [self.ropes.index(spec.rope) for spec in config.specs]
        self.frequencies = [self._floats(rope.frequencies) for rope in self.ropes]
        self.long_frequencies = [self._floats(x.long_frequencies or x.frequencies) for x in self.ropes]

    def _floats(self, values: tuple[float, ...]) -> Tensor:
        return torch.tensor(values, dtype=torch.float32, device=self.ops.device)

    def new_cache(self, capacity: int) -> Tensor:
        config = self.config
        shape = (config.layers, 2, config.kv_heads, capacity, config.head_dim)
        return torch.empty(shape, dtype=self.ops.cache_dtype, device=self.ops.device)

    def rotations(self, positions: Tensor, long: bool) -> list[Tensor]:
        """Return each layer's cosines and sines at these positions. Layers with the same RoPE share them."""
        rotations, by_rope = [], self.long_frequencies if long else self.frequencies
        for rope, frequencies in zip(self.ropes, by_rope, strict=True):
            rotation = _cosines_and_sines(positions, frequencies)
            rotations.append(rotation if rope.scale == 1 else rotation * rope.scale)
        return [rotations[index] for index in self.rope_of_layer]

    def move_keys(self, cache: Tensor, sources: Indices, targets: Indices, distances: Indices) -> None:
        """Copy keys and values to other slots, with each key rotated to a position that is its distance further on."""
        read, written, moved_by = map(self.ops.upload, (sources, targets, distances))
        # A key has its RoPE's scale already.
        rotations = [_cosines_and_sines(moved_by, frequencies) for frequencies in self.frequencies]
        for layer, rope in zip(cache, self.rope_of_layer, strict=True):
            self.ops.move_keys(layer, read, written, rotations[rope])

    def prepare(self, step: Step) -> Batch[Plan]:
        ops = self.ops
        columns = step.tokens, step.positions, step.slots, step.gain_rows
        tokens, positions, slots, gain_rows = map(ops.upload, columns)
        plan, outputs = ops.plan_attention(step.spans, step.positions), None
        if len(step.outputs) < len(step.tokens):
            spans = keep_rows(step.spans, step.outputs)
            outputs = ops.upload(step.outputs), ops.plan_attention(spans, step.positions[step.outputs])
        return Batch(tokens, positions, slots, gain_rows, plan, step.long, outputs)

    def embed(self, tokens: Tensor, positions: Tensor) -> Tensor:
        embedded = self.ops.embed(tokens, self.embedding)
        if self.positions is not None:
            return embedded.add_(self.positions.index_select(0, positions))
        return embedded if self.embedding_scale == 1 else embedded.mul_(self.embedding_scale)

    def forward(
        self,
        batch: Batch[Plan],
        cache: Tensor,
        table: Tensor | None,
        saved: list[Saved] | None = None,
        hook: LayerHook | None = None,
    ) -> Tensor:
        """Return the final hidden state of the output rows. `table` is the gains, [layers, masks, neurons].

        For a backward pass, `saved` has an empty entry for each layer, and a last one for the final norm.
        """
        embedded = self.embed(batch.tokens, batch.positions)
        rotations = self.rotations(batch.positions, batch.long)
        return self.forward_from(embedded, rotations, batch, cache, table, saved, hook)

    def forward_from(
        self,
        residual: Tensor,
        rotations: list[Tensor],
        batch: Batch[Plan],
        cache: Tensor,
        table: Tensor | None,
        saved: list[Saved] | None = None,
        hook: LayerHook | None = None,
    ) -> Tensor:
        """Do the rest of `forward`, given the embedded tokens, which may be written over."""
        update = None
        tables = [None] * len(self.layers) if table is None else table.unbind()
        caches, last = cache.unbind(), self.layers[-1]
        for i, block in enumerate(self.layers):
            kept = saved[i] if saved else None
            if hook:
                batch = replace(batch, hook=partial(hook, i))
            residual, update = block.forward(
                residual, update, batch, rotations[i], caches[i], tables[i], block is last, kept
            )
        if not len(residual):
            return residual
        return self.norm.add_forward(residual, update, saved[-1] if saved else None)[1]

    def logits(self, hidden: Tensor) -> Tensor:
        logits, cap = self.ops.linear(hidden, self.head, self.head_bias).float(), self.config.logit_cap
        return logits.div_(cap).tanh_().mul_(cap) if cap else logits

    def logits_backward(self, grad: Tensor, hidden: Tensor) -> Tensor:
        """Return the gradient of `hidden`, given that of `logits(hidden)`."""
        if cap := self.config.logit_cap:
            grad = grad * (1 - (self.logits(hidden) / cap).square())
        return self.ops.linear_backward(grad.to(self.ops.dtype), self.head)


def _cosines_and_sines(positions: Tensor, frequencies: Tensor) -> Tensor:
    angles = positions[:, None].float() * frequencies
    return torch.cat([angles.cos(), angles.sin()], -1)
