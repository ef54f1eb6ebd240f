"""The masks that `compare` is given as conditions."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from icl_engine.errors import ArgumentError, MaskError
from icl_engine.execution.local.session import EngineSession
from icl_engine.execution.session import Session
from icl_engine.experiments.results import Results, load_run
from icl_engine.runtime.interventions.mask import Mask


def load_masks(sources: Mapping[str, Any]) -> dict[str, Mask]:
    return {name: _mask_in(name, source) for name, source in sources.items()}


def _mask_in(name: str, source: Any) -> Mask:
    if isinstance(source, str | os.PathLike):
        path = Path(source).expanduser()
        source = load_run(path) if path.is_dir() else Mask.load(path)
    if isinstance(source, Results):
        if source.mask is None:
            held = (
                "one for each of several groups or names, so give one of its files"
                if source.masks
                else "no mask"
            )
            raise MaskError(f"the run given as the mask {name} has {held}")
        return source.mask
    if not isinstance(source, Mask):
        raise MaskError(
            f"the mask {name} must be a Mask, a run or the path of either, not a {type(source).__name__}"
        )
    return source


def check_masks(session: Session, masks: Mapping[str, Mask]) -> None:
    for name, mask in masks.items():
        if not isinstance(session, EngineSession):
            raise ArgumentError(f"a mask needs the model's weights, and {session.name} is a remote model")
        try:
            session.engine.gains_of(mask)
        except MaskError as error:
            raise MaskError(f"{name}: {error}") from error
