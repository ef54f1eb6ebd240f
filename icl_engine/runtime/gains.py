"""From the masks of a batch to the table of gains that the kernels read."""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor


class HasGains(Protocol):
    @property
    def gains(self) -> Tensor: ...  # [layers, neurons]

    @property
    def model(self) -> str | None: ...

    @property
    def fingerprint(self) -> str | None: ...


def gain_table(gains: Sequence[Tensor | None], device: torch.device) -> Tensor | None:
    """float32 [layers, masks, neurons], with ones for no mask; None if there is no mask at all."""
    given = [g for g in gains if g is not None]
    if not given:
        return None
    ones = torch.ones_like(given[0])
    return torch.stack([ones if g is None else g for g in gains], 1).to(device)
