"""A mask in a form that other programs load: folded into a checkpoint, or as a PEFT IA3 adapter."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from huggingface_hub import constants
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from icl_engine.arguments import check_choice
from icl_engine.errors import ArgumentError, StorageError
from icl_engine.files import PathLike
from icl_engine.model.backends import DTYPES
from icl_engine.model.checkpoint import INDEX, SIDE_FILES, SINGLE, Checkpoint, down_proj
from icl_engine.model.config import read_json
from icl_engine.neurons.mask import Mask
from icl_engine.runtime.engine import check_mask


def export(mask: Mask, source: Checkpoint, out: PathLike, format: str, dtype: str = "auto") -> Path:
    """Write the folder `out`, whole or not at all. With "auto", nothing is rounded below float32."""
    check_choice("format", format, WRITERS)
    check_choice("dtype", dtype, ["auto", *DTYPES])
    target = _free_folder(out, source)
    check_mask(mask, source)
    try:
        with _staged(target) as folder:
            WRITERS[format](mask.gains, source, folder, dtype)
    except (OSError, SafetensorError) as error:
        raise StorageError(f"cannot write {out}: {error}") from error
    return target


def _free_folder(out: PathLike, source: Checkpoint) -> Path:
    target = Path(out).expanduser().resolve()
    for name, kept in (("the source model", source.folder), ("the Hub cache", Path(constants.HF_HUB_CACHE))):
        if target.is_relative_to(kept.resolve()):
            raise StorageError(f"{out} would write into {name} ({kept}); choose another folder")
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise StorageError(f"{out} exists and is not an empty folder; an export overwrites nothing")
    return target


@contextmanager
def _staged(target: Path) -> Iterator[Path]:
    """A hidden folder on the same disk, whose files become `target` once all are written."""
    target.parent.mkdir(parents=True, exist_ok=True)
    # An empty folder that exists is filled, not replaced: it may be a mount point or the working directory.
    exists = target.exists()
    with TemporaryDirectory(".partial", f".{target.name}.", target if exists else target.parent) as hidden:
        folder = Path(hidden, "export")
        folder.mkdir()
        yield folder
        if not exists:
            folder.rename(target)
            return
        for file in list(folder.iterdir()):
            file.rename(target / file.name)


def _write_checkpoint(gains: Tensor, source: Checkpoint, folder: Path, dtype: str) -> None:
    for pattern in SIDE_FILES:
        for file in filter(Path.is_file, source.folder.glob(pattern)):
            shutil.copyfile(file, folder / file.name)
    # transformers computes in the config's dtype, and would round the folded weights to the source's.
    loaded = "float32" if dtype == "auto" else dtype
    config = read_json(source.folder / "config.json") | {"dtype": loaded, "torch_dtype": loaded}
    _write_json(folder / "config.json", config)

    size, columns = 0, {down_proj(layer): row for layer, row in enumerate(gains)}
    for name in columns:
        source.tensor(name, source.config.hidden, source.config.neurons)  # refuses a missing or quantised one
    for shard in source.shards:
        tensors = load_file(shard)
        for name, tensor in tensors.items():
            tensors[name] = _cast(name, tensor * columns[name] if name in columns else tensor, dtype)
        size += sum(tensor.nbytes for tensor in tensors.values())
        _write_tensors(folder / shard.name, tensors, like=folder / "config.json")
    if [shard.name for shard in source.shards] != [SINGLE]:
        shards = {name: shard.name for name, shard in source.files.items()}
        _write_json(folder / INDEX, {"metadata": {"total_size": size}, "weight_map": shards})


def _write_ia3(gains: Tensor, source: Checkpoint, folder: Path, dtype: str) -> None:
    config = {
        "peft_type": "IA3",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": str(source.folder)
        if Path(source.name).expanduser().is_dir()
        else source.name,
        "target_modules": ["down_proj"],
        "feedforward_modules": ["down_proj"],  # scales the module's input, not its output
        "inference_mode": True,
    }
    _write_json(folder / "adapter_config.json", config)
    vectors = {
        f"base_model.model.{down_proj(layer).removesuffix('weight')}ia3_l": _cast(
            "the mask", row[None], dtype
        )
        for layer, row in enumerate(gains)
    }
    _write_tensors(folder / "adapter_model.safetensors", vectors, like=folder / "adapter_config.json")


def _cast(name: str, tensor: Tensor, dtype: str) -> Tensor:
    if dtype != "auto" and tensor.is_floating_point():
        tensor = tensor.to(DTYPES[dtype])
    if not tensor.isfinite().all():
        raise ArgumentError(f"{name} is not finite in {tensor.dtype}: use a wider dtype or smaller gains")
    return tensor


def _write_tensors(path: Path, tensors: dict[str, Tensor], like: Path) -> None:
    save_file(tensors, path, {"format": "pt"})
    shutil.copymode(like, path)  # safetensors makes a file that its owner alone can read


def _write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n")


WRITERS = {"checkpoint": _write_checkpoint, "ia3": _write_ia3}
