"""The masks and vectors of the random control."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from icl_engine.execution.local.session import EngineSession
from icl_engine.execution.session import Intervention
from icl_engine.methods.finders import fixed_random_mask
from icl_engine.runtime.interventions.mask import Mask, chosen_layers
from icl_engine.runtime.interventions.patches import Patch
from icl_engine.scoring.draws import CONTROL_DRAWS


def controls(
    session: EngineSession, found: Intervention | None, seed: int, layers: Sequence[int] | None
) -> list[Intervention]:
    """Draw random masks or vectors like the one `found`. If none was, they are the paper's random baseline."""
    seeds = range(seed * CONTROL_DRAWS, (seed + 1) * CONTROL_DRAWS)
    if isinstance(found, Patch):
        return [_turned(found, torch.Generator().manual_seed(each)) for each in seeds]
    if isinstance(found, tuple):
        generators = (torch.Generator().manual_seed(each) for each in seeds)
        return [tuple(_turned(patch, generator) for patch in found) for generator in generators]
    return [
        _shuffled(found, each, layers) if found else fixed_random_mask(session, each, layers)
        for each in seeds
    ]


def _shuffled(mask: Mask, seed: int, layers: Sequence[int] | None) -> Mask:
    """Put the same gains on neurons drawn at random from the same layers."""
    gains, chosen = mask.gains.clone(), chosen_layers(layers, len(mask.gains))
    order = torch.randperm(gains[chosen].numel(), generator=torch.Generator().manual_seed(seed))
    gains[chosen] = gains[chosen].flatten()[order].view(len(chosen), -1)
    return Mask(gains)


def _turned(patch: Patch, generator: torch.Generator) -> Patch:
    """Turn the vector in a random direction, keeping its norm. A scale has no direction, and stays as it is."""
    if patch.mode == "scale":
        return patch
    direction = torch.randn(len(patch.vector), generator=generator)
    return replace(patch, vector=direction * (patch.vector.norm() / direction.norm()))
