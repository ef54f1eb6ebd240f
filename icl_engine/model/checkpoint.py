"""Finding a model's files, and reading its tensors one at a time."""

import hashlib
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from tqdm import tqdm

from icl_engine.errors import ModelError
from icl_engine.files import PathLike
from icl_engine.model.config import read_config, read_json

INDEX, SINGLE = "model.safetensors.index.json", "model.safetensors"
SIDE_FILES = ["*config.json", "tokenizer*", "special_tokens_map.json", "added_tokens.json", "vocab.json"]
SIDE_FILES += ["merges.txt", "chat_template.*"]


def down_proj(layer: int) -> str:
    return f"model.layers.{layer}.mlp.down_proj.weight"


class _NoBar(tqdm):
    """For the small files, which are looked up on every load and are nearly always cached."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options | {"disable": True})


class Checkpoint:
    """A folder or Hub id. The config is checked before any weight is downloaded."""

    def __init__(self, source: PathLike) -> None:
        self.name = str(source)
        local = Path(source).expanduser()
        self._on_hub = not local.is_dir()
        if self._on_hub and (local.exists() or local.is_absolute() or self.name.startswith(".")):
            raise ModelError(f"{self.name} is not a folder; a model is a folder or a Hub id")
        self.folder = (
            self._download([*SIDE_FILES, INDEX], tqdm_class=_NoBar) if self._on_hub else local.resolve()
        )
        self.config = read_config(self.folder, self.name)

    def _download(self, patterns: list[str], **options: Any) -> Path:
        from huggingface_hub import snapshot_download
        from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError

        try:
            return Path(snapshot_download(self.name, allow_patterns=patterns, **options))
        except GatedRepoError as error:
            raise ModelError(
                f"{self.name} is gated: accept its terms on huggingface.co, then run `hf auth login`"
            ) from error
        except RepositoryNotFoundError as error:
            raise ModelError(
                f"{self.name} is neither a folder nor a model on the Hub (a private one needs `hf auth login`)"
            ) from error
        except Exception as error:  # the network, the disk or a malformed id
            raise ModelError(f"{self.name} is not a folder, and downloading it failed: {error}") from error

    @cached_property
    def shards(self) -> list[Path]:
        index, names = self.folder / INDEX, [SINGLE]
        if index.is_file() and not (self.folder / SINGLE).is_file():
            placed = read_json(index).get("weight_map")
            if not (isinstance(placed, dict) and placed and all(isinstance(n, str) for n in placed.values())):
                raise ModelError(f"{index} has no weight_map from tensors to file names")
            names = sorted(set(placed.values()))
        if any(Path(name).name != name for name in names):
            raise ModelError(f"{index} names a file outside its folder")
        if self._on_hub and not all((self.folder / name).is_file() for name in names):
            self._download(names, revision=self.folder.name)
        if missing := [name for name in names if not (self.folder / name).is_file()]:
            raise ModelError(f"{self.name} has no {missing[0]}; only safetensors weights are read")
        return [self.folder / name for name in names]

    @cached_property
    def files(self) -> dict[str, Path]:
        """The shard of each tensor."""
        files: dict[str, Path] = {}
        for shard in self.shards:
            try:
                with safe_open(shard, "pt") as file:
                    files |= dict.fromkeys(file.keys(), shard)
            except (SafetensorError, OSError) as error:
                raise ModelError(f"{shard} is damaged: {error}") from error
        if biases := [name for name in files if name.endswith(".bias")]:
            raise ModelError(f"{self.name} has a bias ({biases[0]}), which the engine does not support")
        if (beyond := down_proj(self.config.layers)) in files:
            raise ModelError(f"{self.name} holds {beyond}, but its config has {self.config.layers} layers")
        return files

    def __contains__(self, name: str) -> bool:
        return name in self.files

    def tensor(self, name: str, *shape: int) -> torch.Tensor:
        """A view of the mapped file. Each has its own mapping, so its pages go when it does."""
        if name not in self:
            raise ModelError(f"{self.name} has no tensor {name}")
        with safe_open(self.files[name], "pt") as file:
            tensor = file.get_tensor(name)
        if tensor.dtype not in (torch.float32, torch.bfloat16, torch.float16):
            raise ModelError(f"{self.name} is quantised or not in floats: {name} is {tensor.dtype}")
        if tensor.shape != shape:
            raise ModelError(
                f"{self.name}: {name} is {list(tensor.shape)}, but the config implies {list(shape)}"
            )
        return tensor

    @cached_property
    def end_tokens(self) -> list[int]:
        tokens: list[int] = []
        for path in (self.folder / "generation_config.json", self.folder / "config.json"):
            found = read_json(path).get("eos_token_id") if path.is_file() else None
            tokens += found if isinstance(found, list) else [] if found is None else [found]
            if not all(isinstance(token, int) for token in tokens):
                raise ModelError(f"{path}: eos_token_id must be a token id or a list of them, not {found!r}")
        return tokens

    @cached_property
    def fingerprint(self) -> str:
        """Names the FFN weights that a mask belongs to, wherever they lie and however they are sharded."""
        digest = hashlib.sha256()
        for layer in range(self.config.layers):
            row = self.tensor(down_proj(layer), self.config.hidden, self.config.neurons)[0]
            digest.update(row.bfloat16().view(torch.int16).numpy().tobytes())
        return digest.hexdigest()[:16]

    @cached_property
    def digest(self) -> str:
        """Changes with any byte of the weights, the config or the tokenizer."""
        side_files = {path for pattern in SIDE_FILES for path in self.folder.glob(pattern) if path.is_file()}
        digest = hashlib.sha256()
        for path in [*self.shards, *sorted(side_files)]:
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
        return digest.hexdigest()
