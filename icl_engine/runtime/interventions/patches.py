"""Patches of activations, and the edits that they make to each prompt."""

from dataclasses import dataclass
from numbers import Integral
from typing import Any, NamedTuple

import torch
from torch import Tensor

from icl_engine.errors import PatchError
from icl_engine.model.config import SITES, Config, Site

EVERYWHERE = -1  # the position of an edit that applies to every token
_CHOICES = {"site": SITES, "mode": ("replace", "add"), "at": ("last", "all")}


@dataclass(frozen=True, eq=False, repr=False)
class Patch:
    """A vector that replaces an activation, or is added to it. Give it to the engine as `patch=`.

    Args:
        layer: The layer, counted from 0.
        vector: A tensor, an array or a list, of the site's width.
        site: A layer's output ("residual"), `down_proj`'s input ("neurons") or `o_proj`'s input ("heads").
        mode: "replace" or "add".
        at: The prompt's "last" token, or "all" tokens, generated and scored ones too.
        head: With `site="heads"`, one head, counted from 0. The vector then has that head's width.
    """

    layer: int
    vector: Tensor
    site: Site = "residual"
    mode: str = "replace"
    at: str = "last"
    head: int | None = None

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            if not isinstance(value := getattr(self, name), str) or value not in choices:
                raise PatchError(f"a patch's {name} must be one of {', '.join(choices)}, not {value!r}")
        object.__setattr__(self, "layer", _index("layer", self.layer))
        object.__setattr__(self, "vector", _vector(self.vector))
        if self.head is None:
            return
        object.__setattr__(self, "head", _index("head", self.head))
        if self.site != "heads":
            raise PatchError(f"a patch of one head needs site='heads', not {self.site!r}")

    def __repr__(self) -> str:
        head = "" if self.head is None else f", head={self.head}"
        how = f"site={self.site!r}, mode={self.mode!r}, at={self.at!r}{head}"
        return f"Patch({self.layer}, {list(self.vector.shape)}, {how})"


Patches = Patch | tuple[Patch, ...] | list[Any] | None


class Edit(NamedTuple):
    """A patch as one prompt gets it. It can be hashed and sorted, and equal edits have the same effect."""

    layer: int
    site: Site
    adds: bool
    column: int  # the first column of the site that it covers
    values: bytes  # float32
    position: int

    @property
    def fork(self) -> int:
        """The first layer whose computation this edit changes."""
        return self.layer + 1 if self.site == "residual" else self.layer


def _index(name: str, value: Any) -> int:
    value = value.item() if isinstance(value, Tensor) and not value.ndim else value  # as argmax gives it
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < 0:
        raise PatchError(f"a patch's {name} must be a whole number, counted from 0, not {value!r}")
    return int(value)


def _vector(values: Any) -> Tensor:
    """Check that `values` are a finite vector, and return a float32 copy on the CPU."""
    try:
        vector = torch.as_tensor(values).detach().to("cpu", torch.float32, copy=True)
    except (TypeError, ValueError, RuntimeError) as error:
        raise PatchError(f"a patch's vector must be numbers: {error}") from error
    if vector.ndim != 1:
        raise PatchError(f"a patch's vector must have the shape [width], not {list(vector.shape)}")
    if not vector.isfinite().all():
        raise PatchError("a patch's vector holds a NaN or an infinite value")
    return vector


def edit_of(patch: Patch, config: Config, last: int) -> Edit:
    """Check that a patch fits the model, and return its edit of a prompt whose last token has the position `last`."""
    if patch.layer >= config.layers:
        raise PatchError(
            f"the patch is for layer {patch.layer}, and the model has layers 0 to {config.layers - 1}"
        )
    if patch.head is not None and patch.head >= config.heads:
        raise PatchError(
            f"the patch is for head {patch.head}, and the model has heads 0 to {config.heads - 1}"
        )
    where, width = f"the site {patch.site!r}", config.width(patch.site)
    if patch.head is not None:
        where, width = "one head", config.head_dim
    if len(patch.vector) != width:
        raise PatchError(f"the patch's vector has width {len(patch.vector)}, and {where} has width {width}")
    return Edit(
        patch.layer,
        patch.site,
        patch.mode == "add",
        (patch.head or 0) * config.head_dim,
        patch.vector.numpy().tobytes(),
        last if patch.at == "last" else EVERYWHERE,
    )


def patches_by_prompt(given: Patches, prompts: int) -> list[tuple[Patch, ...]]:
    if isinstance(given, tuple) and len(given) == prompts > 1:
        raise PatchError(
            f"a tuple of {prompts} patches for {prompts} prompts could mean two things: give list(patches) for "
            "one to each prompt, or [patches] * len(prompts) for all of them together"
        )
    if not isinstance(given, list):
        return [_together(given)] * prompts
    if len(given) != prompts:
        raise PatchError(
            f"there are {len(given)} patches for {prompts} prompts; a tuple holds those of one prompt"
        )
    return list(map(_together, given))


def _together(given: Any) -> tuple[Patch, ...]:
    patches = () if given is None else tuple(given) if isinstance(given, tuple | list) else (given,)
    for patch in patches:
        if not isinstance(patch, Patch):
            raise PatchError(
                f"a prompt's patch is None, a Patch or a tuple of them, not a {type(patch).__name__}"
            )
    return patches
