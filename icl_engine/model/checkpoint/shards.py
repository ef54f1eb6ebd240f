"""The safetensors files of a folder, read one tensor at a time."""

import re
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open

from icl_engine.errors import ModelError
from icl_engine.model.checkpoint.folder import Folder, read_json

INDEX, SINGLE = "model.safetensors.index.json", "model.safetensors"
_VISION = re.compile(r"(model\.)?(vision_tower|multi_modal_projector)\.")


def text_name(stored: str) -> str | None:
    """Return a tensor's name in a checkpoint of the text model alone, or None for a tensor of the vision part."""
    if _VISION.match(stored):
        return None
    return stored.removeprefix("language_model.").replace("model.language_model.", "model.", 1)


class Stored(NamedTuple):
    shard: Path
    name: str

    def read(self) -> torch.Tensor:
        """Return a view of the mapped file. Each tensor has its own mapping, so its pages are freed with it."""
        with safe_open(self.shard, "pt") as file:
            tensor = file.get_tensor(self.name)
        if tensor.dtype not in (torch.float32, torch.bfloat16, torch.float16):
            raise ModelError(f"{self.shard} is quantised or not in floats: {self.name} is {tensor.dtype}")
        return tensor


def stored_in(shard: Path) -> list[Stored]:
    try:
        with safe_open(shard, "pt") as file:
            return [Stored(shard, name) for name in file.keys()]  # noqa: SIM118 (it is no dict)
    except (SafetensorError, OSError) as error:
        raise ModelError(f"{shard} is damaged: {error}") from error


def find_shards(folder: Folder) -> list[Path]:
    index, names = folder.path / INDEX, [SINGLE]
    if folder.has(INDEX) and not folder.has(SINGLE):
        placed = read_json(index).get("weight_map")
        if not (isinstance(placed, dict) and placed and all(isinstance(n, str) for n in placed.values())):
            raise ModelError(f"{index} has no weight_map from tensors to file names")
        names = sorted(set(placed.values()))
    if any(Path(name).name != name for name in names):
        raise ModelError(f"{index} names a file outside its folder")
    if missing := folder.fetch(names):
        raise ModelError(f"{folder.name} has no {missing[0]}; only safetensors weights are read")
    return [folder.path / name for name in names]
