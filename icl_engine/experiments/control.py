"""The masks of the random control."""

from collections.abc import Sequence

import torch

from icl_engine.analysis.control import DRAWS
from icl_engine.execution.local import EngineSession
from icl_engine.experiments.finders import fixed_random_mask
from icl_engine.neurons.mask import Mask, chosen_layers


def control_masks(
    session: EngineSession, mask: Mask | None, seed: int, layers: Sequence[int] | None
) -> list[Mask]:
    """One for each draw. With no mask to imitate, they are the paper's random baseline."""
    seeds = range(seed * DRAWS, (seed + 1) * DRAWS)
    return [
        _shuffled(mask, each, layers) if mask else fixed_random_mask(session, each, layers) for each in seeds
    ]


def _shuffled(mask: Mask, seed: int, layers: Sequence[int] | None) -> Mask:
    """The same gains on neurons drawn at random from the same layers."""
    gains, chosen = mask.gains.clone(), chosen_layers(layers, len(mask.gains))
    order = torch.randperm(gains[chosen].numel(), generator=torch.Generator().manual_seed(seed))
    gains[chosen] = gains[chosen].flatten()[order].view(len(chosen), -1)
    return Mask(gains)
