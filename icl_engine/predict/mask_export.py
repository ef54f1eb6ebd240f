"""Writing a mask in a form that other programs load: folded into a checkpoint, or as a PEFT IA3 adapter."""

import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from huggingface_hub import constants
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from icl_engine.arguments import check_choice
from icl_engine.errors import ArgumentError, StorageError
from icl_engine.files import PathLike
from icl_engine.model.backends.backend import DTYPES
from icl_engine.model.checkpoint.adapter import ADAPTER_CONFIG, ADAPTER_WEIGHTS, PEFT_PREFIX
from icl_engine.model.checkpoint.checkpoint import Checkpoint
from icl_engine.model.checkpoint.folder import read_json, write_json
from icl_engine.model.checkpoint.shards import INDEX, SINGLE, text_name
from icl_engine.model.config import down_proj
from icl_engine.predict.staging import remove_abandoned_stages, staged
from icl_engine.runtime.engine import check_mask
from icl_engine.runtime.interventions.mask import Mask


def export(
    mask: Mask,
    source: Checkpoint,
    out: PathLike,
    format: str,
    dtype: str = "auto",
    prepare: Callable[[Path], None] | None = None,
) -> Path:
    """Write the masked model to the folder `out`, whole or not at all. The dtype "auto" rounds nothing below float32.

    `prepare` is called with the unfinished folder once that holds the weights, and may add files to it.
    """
    check_choice("format", format, WRITERS)
    check_choice("dtype", dtype, ["auto", *DTYPES])
    target = _free_folder(out, source)
    check_mask(mask, source)
    try:
        with staged(target) as folder:
            WRITERS[format](mask.gains, source, folder, dtype)
            if prepare:
                prepare(folder)
    except (OSError, SafetensorError) as error:
        raise StorageError(f"cannot write {out}: {error}") from error
    return target


def _free_folder(out: PathLike, source: Checkpoint) -> Path:
    target = Path(out).expanduser().resolve()
    sources = [("the source model", folder) for folder in (source.folder, source.base.path)]
    for name, kept in [*sources, ("the Hub cache", Path(constants.HF_HUB_CACHE))]:
        if target.is_relative_to(kept.resolve()):
            raise StorageError(f"{out} would write into {name} ({kept}); choose another folder")
    remove_abandoned_stages(target)
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise StorageError(f"{out} exists and is not an empty folder; an export overwrites nothing")
    return target


def _write_checkpoint(gains: Tensor, source: Checkpoint, folder: Path, dtype: str) -> None:
    for file in source.side_files:
        shutil.copyfile(file, folder / file.name)
    write_json(folder / "config.json", _folded_config(source, dtype))

    shards: dict[str, str] = {}
    size, columns = 0, {down_proj(layer): row for layer, row in enumerate(gains)}
    for name in columns:
        source.tensor(name, source.config.hidden, source.config.neurons)  # raises if missing or quantised
    for shard in source.shards:
        tensors = _adapted(source, shard)
        for stored, tensor in tensors.items():
            gain = columns.get(str(text_name(stored)))
            tensors[stored] = _cast(stored, tensor if gain is None else tensor * gain, dtype)
        size += sum(tensor.nbytes for tensor in tensors.values())
        shards |= dict.fromkeys(tensors, shard.name)
        _write_tensors(folder / shard.name, tensors, like=folder / "config.json")
    if [shard.name for shard in source.shards] != [SINGLE]:
        write_json(folder / INDEX, {"metadata": {"total_size": size}, "weight_map": shards})


def _folded_config(source: Checkpoint, dtype: str) -> dict[str, Any]:
    config = read_json(source.base.path / "config.json")
    text_config = config.get("text_config", config)
    # transformers computes in the config's dtype, and would round the folded weights to the source's.
    loaded = "float32" if dtype == "auto" else dtype
    for part in (config, text_config):
        part |= {"dtype": loaded, "torch_dtype": loaded}
        if source.adapter:
            part["tie_word_embeddings"] = source.tied
    if source.adapter:
        text_config["vocab_size"] = source.config.vocab
    return config


def _adapted(source: Checkpoint, shard: Path) -> dict[str, Tensor]:
    """Return a shard's tensors, with the source's adapter merged in."""
    tensors = load_file(shard)
    if not source.adapter:
        return tensors
    for name, stored in source.stored.items():
        if stored.shard != shard:
            continue
        if text_name(stored.name) == name:
            tensors[stored.name] = source.read(name)
        elif not source.tied:  # the adapter makes the head differ from the embedding, so both are stored
            outer = "language_model." if stored.name.startswith("language_model.") else ""
            tensors[outer + name] = source.read(name)
    return tensors


def _write_ia3(gains: Tensor, source: Checkpoint, folder: Path, dtype: str) -> None:
    if source.adapter:
        raise ArgumentError(
            f"{source.name} has an adapter already, and PEFT cannot put IA3 on top of one: use the format checkpoint"
        )
    config = {
        "peft_type": "IA3",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": source.location,
        "target_modules": ["down_proj"],
        "feedforward_modules": ["down_proj"],  # PEFT then scales the module's input, not its output
        "inference_mode": True,
    }
    write_json(folder / ADAPTER_CONFIG, config)
    layers = f"{PEFT_PREFIX}{source.config.names.text_model}.layers"
    vectors = {
        f"{layers}.{layer}.mlp.down_proj.ia3_l": _cast("the mask", row[None], dtype)
        for layer, row in enumerate(gains)
    }
    _write_tensors(folder / ADAPTER_WEIGHTS, vectors, like=folder / ADAPTER_CONFIG)


def _cast(name: str, tensor: Tensor, dtype: str) -> Tensor:
    if dtype != "auto" and tensor.is_floating_point():
        tensor = tensor.to(DTYPES[dtype])
    if not tensor.isfinite().all():
        raise ArgumentError(f"{name} is not finite in {tensor.dtype}: use a wider dtype or smaller gains")
    return tensor


def _write_tensors(path: Path, tensors: dict[str, Tensor], like: Path) -> None:
    save_file(tensors, path, {"format": "pt"})
    shutil.copymode(like, path)  # safetensors makes a file that its owner alone can read


WRITERS = {"checkpoint": _write_checkpoint, "ia3": _write_ia3}
