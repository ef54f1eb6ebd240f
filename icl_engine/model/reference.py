"""Every operation of the model in plain PyTorch. A backend overrides those it has a kernel for."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from icl_engine.model.config import Config
from icl_engine.model.step import Indices


@dataclass(frozen=True)
class Gains:
    table: Tensor  # float32 [masks, neurons]
    rows: Tensor  # int32 [rows], into the table


@dataclass
class Moments:
    """The running variance of one layer's weight gradient, in float32."""

    count: int
    mean: Tensor  # [neurons, hidden]
    squares: Tensor  # [neurons], the squared deviations summed over samples and the hidden axis


class ReferenceOps:
    """Activations are [rows, width] in `dtype`. One layer's `cache` is [2, kv heads, capacity, head dim]."""

    name = "reference"

    def __init__(self, config: Config, device: torch.device, dtype: torch.dtype) -> None:
        self.config, self.device, self.dtype = config, device, dtype

    def upload(self, values: Indices) -> Tensor:
        return torch.from_numpy(values).to(self.device)

    def pack(self, weight: Tensor) -> Any:
        """Copy a weight [outputs, inputs] into the form that this backend multiplies."""
        return weight.to(self.device, self.dtype, copy=True)

    def embed(self, tokens: Tensor, weight: Any) -> Tensor:
        return functional.embedding(tokens, weight)

    def linear(self, x: Tensor, weight: Any) -> Tensor:
        return functional.linear(x, weight)

    def linear_backward(self, grad: Tensor, weight: Any) -> Tensor:
        return grad @ weight

    def argmax(self, logits: Tensor) -> Tensor:
        return logits.argmax(-1)

    def add_norm(self, residual: Tensor, update: Tensor | None, weight: Tensor) -> Tensor:
        """Add `update` to `residual` in place, and return its RMSNorm."""
        if update is not None:
            residual += update
        x = residual.float()
        return weight * (x * self._inverse_rms(x)).to(self.dtype)

    def norm_backward(self, grad: Tensor, x: Tensor, weight: Tensor, grad_residual: Tensor) -> None:
        """Add the gradient through RMSNorm(x) to `grad_residual`."""
        scale = self._inverse_rms(x.float())
        unit, scaled = x * scale, grad.float() * weight
        grad_residual += (scaled - unit * (scaled * unit).mean(-1, keepdim=True)) * scale

    def _inverse_rms(self, x: Tensor) -> Tensor:
        return torch.rsqrt(x.square().mean(-1, keepdim=True) + self.config.eps)

    def rope_store(self, qkv: Tensor, rotation: Tensor, slots: Tensor, cache: Tensor) -> None:
        """Rotate the queries in place, and write the rotated keys and the values to the cache.

        `rotation` is float32 [rows, head dim]: the cosines, then the sines.
        """
        queries, keys, values = self._split_heads(qkv)
        queries.copy_(_rotate(queries, rotation, 1))
        cache[0][:, slots] = _rotate(keys, rotation, 1).transpose(0, 1)
        cache[1][:, slots] = values.transpose(0, 1)

    def _split_heads(self, qkv: Tensor) -> tuple[Tensor, ...]:
        config = self.config
        heads = qkv.unflatten(1, (-1, config.head_dim))
        return heads.split([config.heads, config.kv_heads, config.kv_heads], dim=1)

    def plan_attention(self, spans: Indices, positions: Indices) -> Any:
        """What `attention` needs for these rows, made once for all layers."""
        return self._dense_plan(spans, positions)

    def plan_backward(self, spans: Indices, positions: Indices) -> Any:
        """The same for `attention_backward`."""
        return self._dense_plan(spans, positions)

    def _dense_plan(self, spans: Indices, positions: Indices) -> tuple[Tensor, Tensor]:
        """The slots that are read, and which of them each row sees."""
        table = torch.from_numpy(spans).long()
        first_slot, length, first_position, begin, end = table.repeat_interleave(table[:, 1], 0).T
        within = torch.arange(len(length)) - (table[:, 1].cumsum(0) - table[:, 1]).repeat_interleave(
            table[:, 1]
        )
        row = torch.arange(len(positions))[:, None]
        distance = torch.from_numpy(positions)[:, None] - (first_position + within)
        visible = (begin <= row) & (row < end) & (distance >= 0) & (distance < self.config.window)
        return (first_slot + within).to(self.device), visible.to(self.device)

    def attention(self, qkv: Tensor, cache: Tensor, plan: Any) -> tuple[Tensor, Tensor | None]:
        """The output [rows, heads * head dim], and its log-sum-exp if this backend's backward pass reads it."""
        slots, visible = plan
        return self._attend(self._split_heads(qkv)[0], cache[:, :, slots], visible), None

    def _attend(self, queries: Tensor, keys_values: Tensor, visible: Tensor) -> Tensor:
        keys, values = keys_values.repeat_interleave(self.config.heads // self.config.kv_heads, dim=1)
        output = functional.scaled_dot_product_attention(
            queries.transpose(0, 1)[None], keys[None], values[None], visible
        )
        return output[0].transpose(0, 1).flatten(1)

    def attention_backward(
        self,
        grad: Tensor,
        qkv: Tensor,
        cache: Tensor,
        plan: Any,
        output: Tensor,
        log_sum_exp: Tensor | None,
        rotation: Tensor,
    ) -> Tensor:
        """The gradient of `qkv` before RoPE, for a step whose row i has slot i."""
        slots, visible = plan
        with torch.enable_grad():
            queries, stored = (
                self._split_heads(qkv)[0].detach().requires_grad_(),
                cache.detach().requires_grad_(),
            )
            attended = self._attend(queries, stored[:, :, slots], visible)
            grad_queries, grad_cache = torch.autograd.grad(attended, (queries, stored), grad)
        grad_keys, grad_values = grad_cache[:, :, : len(qkv)].transpose(1, 2)
        turned_back = _rotate(torch.cat([grad_queries, grad_keys], 1), rotation, -1)
        return torch.cat([turned_back, grad_values], 1).flatten(1)

    def gated(self, x: Tensor, gate_up: Any, gains: Gains | None) -> Tensor:
        """The gate and up products, then SwiGLU. The weight's rows are the gates, then the ups."""
        return self.swiglu(self.linear(x, gate_up), gains)

    def swiglu(self, gate_up: Tensor, gains: Gains | None) -> Tensor:
        gate, up = gate_up.float().chunk(2, -1)
        active = functional.silu(gate) * up
        return (active if gains is None else active * gains.table[gains.rows]).to(self.dtype)

    def swiglu_backward(self, grad: Tensor, gate_up: Tensor, gains: Gains | None) -> tuple[Tensor, Tensor]:
        """The gradient of `gate_up`, and that of the gains summed over the rows (float32 [neurons])."""
        gate, up = gate_up.float().chunk(2, -1)
        opening, silu = gate.sigmoid(), functional.silu(gate)
        gained = grad.float() if gains is None else grad * gains.table[gains.rows]
        both = torch.cat([gained * up * (opening + silu * (1 - opening)), gained * silu], -1)
        return both.to(self.dtype), (grad * silu * up).sum(0)

    def update_variance(self, moments: Moments, grad: Tensor, x: Tensor) -> None:
        """Take in one sample, grad^T x. `grad` [rows, neurons] may be a slice of wider rows."""
        sample = grad.float().T @ x.float()
        self.merge_variance(moments, Moments(1, sample, torch.zeros_like(moments.squares)))

    def merge_variance(self, moments: Moments, added: Moments) -> None:
        """Take in another shard's samples."""
        share, distance = added.count / (moments.count + added.count), added.mean - moments.mean
        moments.squares += added.squares + distance.square().sum(1) * (share * moments.count)
        moments.mean += distance * share
        moments.count += added.count


def _rotate(heads: Tensor, rotation: Tensor, direction: int) -> Tensor:
    cos, sin = rotation[:, None].chunk(2, -1)
    first, second = heads.float().chunk(2, -1)
    sin = sin * direction
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(heads.dtype)
