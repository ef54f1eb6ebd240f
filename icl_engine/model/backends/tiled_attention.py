"""Attention over a prefix tree with PyTorch's fused attention, one call for several tiles."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from icl_engine.model.backends.ops import Ops
from icl_engine.model.backends.tiles import KEY_STEP, TILE_BYTES, Tiles, tile
from icl_engine.model.config import LayerSpec
from icl_engine.model.step import Indices, indices


class _Call:
    """The tiles of one call, on the device."""

    def __init__(self, ops: Ops, tiles: Tiles, readers: Tensor, window: int) -> None:
        """`readers` is [2, the step's tiles, height]: each query's row and position."""
        self.tiles = slice(tiles.first, tiles.first + len(tiles.slots))
        self.slots, self.positions, self.row_begin, self.row_end = ops.upload(indices(tiles[1:]))[:, :, None]
        self.readers, self.window = readers[:, self.tiles, :, None], window
        self.kept_mask: Tensor | None = None

    def gather(self, cache: Tensor) -> Tensor:
        """Return the tiles' keys and values, as [2, kv heads, tiles * keys, head dim]."""
        return cache.index_select(2, self.slots.flatten())

    def mask(self, group: int, dtype: torch.dtype) -> Tensor:
        """Return what is added to the scores, as [tiles, 1, group * height, keys]: 0 where a query sees a key."""
        if self.kept_mask is not None:
            return self.kept_mask
        row, position = self.readers
        hidden = (row < self.row_begin).logical_or_(row >= self.row_end)
        hidden.logical_or_(position < self.positions).logical_or_(position - self.window >= self.positions)
        tiles, height, keys = hidden.shape
        mask = torch.zeros(tiles, group, height, keys, dtype=dtype, device=hidden.device)
        return mask.masked_fill_(hidden[:, None], -torch.inf).view(tiles, 1, -1, keys)


class _Tiled(NamedTuple):
    height: int
    calls: list[_Call]


@dataclass
class TiledAttention:
    """The attention of one step. Its tiles are made at the first layer that needs them, and serve the others."""

    ops: Ops
    spans: Indices
    positions: Indices
    dtype: torch.dtype  # the type in which queries, keys and values are multiplied
    fused: bool
    _by_layer_kind: dict[tuple[int, bool], _Tiled] = field(default_factory=dict)

    def forward(self, queries: Tensor, cache: Tensor, spec: LayerSpec) -> Tensor:
        """Return the attention output of queries [rows, heads, head dim], in the same shape."""
        height, calls = self._tiled(spec)
        tiled = self._into_tiles(queries, height)
        outputs = [self._attend(call, tiled[call.tiles], call.gather(cache), spec) for call in calls]
        return self._from_tiles(outputs, height)

    def backward(
        self, grad: Tensor, queries: Tensor, cache: Tensor, spec: LayerSpec
    ) -> tuple[Tensor, Tensor]:
        """Return the queries' gradient, and the cache's as float32 [2, kv heads, rows, head dim]."""
        height, calls = self._tiled(spec)
        tiled, tiled_grad = self._into_tiles(queries, height), self._into_tiles(grad, height)
        grad_queries, grad_cache = [], torch.zeros_like(cache[:, :, : len(queries)], dtype=torch.float32)
        for call in calls:
            given = tiled[call.tiles].detach(), call.gather(cache).to(self.dtype)
            with torch.enable_grad():
                own, stored = (each.requires_grad_() for each in given)
                output = self._attend(call, own, stored, spec)
            grad_own, grad_stored = torch.autograd.grad(output, (own, stored), tiled_grad[call.tiles])
            grad_queries.append(grad_own)
            grad_cache.index_add_(2, call.slots.flatten(), grad_stored.float())
        return self._from_tiles(grad_queries, height), grad_cache

    @property
    def _group(self) -> int:
        return self.ops.config.heads // self.ops.config.kv_heads

    def _is_fused(self, spec: LayerSpec) -> bool:
        return self.fused and not spec.score_cap  # PyTorch's fused attention cannot cap scores

    def _tiled(self, spec: LayerSpec) -> _Tiled:
        kind = spec.window, self._is_fused(spec)
        if kind not in self._by_layer_kind:
            self._by_layer_kind[kind] = self._upload_tiles(*kind)
        return self._by_layer_kind[kind]

    def _upload_tiles(self, window: int, fused: bool) -> _Tiled:
        height, tiles = tile(self.spans, self.positions, window, self.ops.config, self.dtype.itemsize, fused)
        count = len(self.positions)
        # The last tile is padded with its last row.
        rows = np.minimum(np.arange(count + -count % height), count - 1).reshape(-1, height)
        readers = self.ops.upload(indices([rows, self.positions[rows]]))
        calls = [_Call(self.ops, each, readers, window) for each in tiles]
        if sum(each.slots.size for each in tiles) * height * self._group * self.dtype.itemsize <= TILE_BYTES:
            for call in calls:
                call.kept_mask = call.mask(self._group, self.dtype)
        return _Tiled(height, calls)

    def _into_tiles(self, heads: Tensor, height: int) -> Tensor:
        """Arrange heads [rows, heads, head dim] as [tiles, kv heads, group * height, head dim].

        The queries of a group become rows of one head, so that the group's keys are read once.
        """
        if padding := -len(heads) % height:
            heads = functional.pad(heads, (0, 0, 0, 0, 0, padding))
        by_tile = heads.unflatten(0, (-1, height)).transpose(1, 2)
        tiled = torch.empty(by_tile.shape, dtype=self.dtype, device=heads.device).copy_(by_tile)
        return tiled.view(len(tiled), self.ops.config.kv_heads, self._group * height, -1)

    def _from_tiles(self, parts: list[Tensor], height: int) -> Tensor:
        """Undo `_into_tiles`, and return the heads in the type of the activations."""
        tiled = parts[0] if len(parts) == 1 else torch.cat(parts)
        by_row = tiled.unflatten(2, (self._group, height)).permute(0, 3, 1, 2, 4)
        heads = torch.empty(by_row.shape, dtype=self.ops.dtype, device=tiled.device).copy_(by_row)
        return heads.flatten(2, 3).flatten(0, 1)[: len(self.positions)]

    def _attend(self, call: _Call, queries: Tensor, stored: Tensor, spec: LayerSpec) -> Tensor:
        keys, values = stored.unflatten(2, (len(queries), -1)).transpose(1, 2)
        mask = call.mask(self._group, self.dtype)
        if self._is_fused(spec):
            return functional.scaled_dot_product_attention(
                queries, keys, values, mask, scale=spec.score_scale
            )
        scores = (queries.float() @ keys.float().mT).mul_(spec.score_scale / (spec.score_cap or 1))
        if spec.score_cap:
            scores = scores.tanh_() * spec.score_cap
        return scores.add_(mask).softmax(-1).to(values.dtype) @ values


def has_fused_attention(ops: Ops, dtype: torch.dtype) -> bool:
    """Whether PyTorch has a fused attention for this device, type and size of head.

    Without one it would hold all of a call's scores, for which fused tiles leave no room.
    """
    if ops.device.type != "cuda":
        return True
    heads, mask = (
        torch.zeros(1, 1, KEY_STEP, width, dtype=dtype, device=ops.device)
        for width in (ops.config.head_dim, KEY_STEP)
    )
    given = torch.backends.cuda.SDPAParams(heads, heads, heads, mask, 0.0, False, False)
    return torch.backends.cuda.can_use_efficient_attention(given)
