"""From the masks of a call to the table of gains that the kernels read."""

import hashlib
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor


@dataclass(frozen=True)
class TopGains:
    """A search's masks, which exist only on the device. Mask i has `alphas[i]` on the top `counts[i]` neurons."""

    ranked: Tensor  # int32 [layers, neurons]
    counts: list[int]
    alphas: list[float]

    def __len__(self) -> int:
        return len(self.counts)

    @cached_property
    def ranking_digest(self) -> bytes:
        return _digest(self.ranked)


# The masks of a call, each [layers, neurons]. A prompt's `gain_row` indexes them.
CallGains = Sequence[Tensor | None] | TopGains


def gain_table(gains: CallGains, used: Sequence[int], device: torch.device) -> Tensor | None:
    """Return float32 [layers, used, neurons], with ones for no mask, or None if there is no mask at all."""
    if isinstance(gains, TopGains):
        counts = torch.tensor([gains.counts[row] for row in used], dtype=torch.int32).to(device)
        alphas = torch.tensor([gains.alphas[row] for row in used], dtype=torch.float32).to(device)
        return torch.where(gains.ranked.to(device)[:, None] < counts[:, None], alphas[:, None], 1.0)
    placed = [None if (each := gains[row]) is None else each.to(device) for row in used]
    if not (given := [each for each in placed if each is not None]):
        return None
    ones = torch.ones_like(given[0])
    return torch.stack([ones if each is None else each for each in placed], 1)


def gain_key(gains: CallGains, row: int) -> Hashable:
    """Return a key for the values that a mask has now. Masks with one key have equal gains, in any call."""
    if isinstance(gains, TopGains):
        return gains.ranking_digest, gains.counts[row], gains.alphas[row]
    return None if (own := gains[row]) is None else _digest(own)


def _digest(values: Tensor) -> bytes:
    return hashlib.sha256(values.detach().cpu().contiguous().numpy().data).digest()


def gain_ids_by_layer(gains: CallGains, layers: int, neurons: int) -> np.ndarray:
    """Return ids [layers, masks]. Two masks have one id in a layer if their gains are equal up to and in it."""
    ids, previous = np.tile(np.arange(len(gains)), (layers, 1)), [0] * len(gains)
    for layer in range(layers):
        if len(set(previous)) == len(gains):
            break
        ids[layer] = previous = _numbered(zip(previous, _in_layer(gains, layer, neurons), strict=True))
    return ids


def share_first_layer(gain_ids: np.ndarray) -> bool:
    """Whether any two masks have the same gains in the first layer."""
    return len(set(gain_ids[0].tolist())) < gain_ids.shape[1]


def _in_layer(gains: CallGains, layer: int, neurons: int) -> list[Hashable]:
    """Return a key for each mask. Two masks have the same key if their gains in that layer are equal."""
    if isinstance(gains, TopGains):
        raised = np.searchsorted(np.sort(gains.ranked[layer].numpy()), gains.counts).tolist()
        return [
            (n, alpha) if n and alpha != 1 else None for n, alpha in zip(raised, gains.alphas, strict=True)
        ]
    ones = np.ones(neurons, np.float32)
    return [(ones if each is None else each[layer].detach().cpu().numpy()).tobytes() for each in gains]


def _numbered(values: Iterable[Hashable]) -> list[int]:
    numbers: dict[Hashable, int] = {}
    return [numbers.setdefault(value, len(numbers)) for value in values]
