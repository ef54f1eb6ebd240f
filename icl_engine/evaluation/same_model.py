"""Telling whether a model is still the one that a run used, and naming what has changed if it is not."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from icl_engine.errors import ModelError
from icl_engine.execution.store import key_of
from icl_engine.model.checkpoint.checkpoint import Checkpoint
from icl_engine.model.checkpoint.configs import read_config
from icl_engine.model.checkpoint.folder import read_json, write_json
from icl_engine.results.recipe import ModelSignature, Recipe, StoredVector
from icl_engine.results.run import RunResults
from icl_engine.revisions import model_label
from icl_engine.runtime.engine import Engine
from icl_engine.runtime.interventions.mask import Mask

# The token ids of this text show how a tokenizer normalises and splits text, and what it adds.
# Stored recipes hold a digest of those ids, so the text must never change.
_SAMPLE = "  It's 12,345.6 CamelCase words\t\n\n caf\u00e9 cafe\u0301 \ufb01 \u597d \U0001f600 <b>?! "
_NOT_OF_THE_MODEL = ("transformers_version", "_name_or_path", "dtype", "torch_dtype", "use_cache")


def signature_of(engine: Engine) -> ModelSignature | None:
    """Describe the parts of a model that decide its answers. A model with random weights has no files to describe."""
    if not isinstance(checkpoint := engine.checkpoint, Checkpoint):
        return None
    tokenizer, config = engine.tokenizer, read_json(checkpoint.base.path / "config.json")
    spec = json.loads(tokenizer.source.backend_tokenizer.to_str())
    return ModelSignature(
        weights=checkpoint.fingerprint,
        config={key: value for key, value in config.items() if key not in _NOT_OF_THE_MODEL},
        tokenizer=key_of(
            tokenizer.source.get_vocab(), spec["model"].get("merges"), tokenizer.encode_text(_SAMPLE)
        ),
        chat_template=key_of(
            tokenizer.source.chat_template, tokenizer.source.bos_token, tokenizer.source.eos_token
        ),
        end_tokens=sorted(engine.end_tokens),
    )


def check_same_model(record: RunResults, recipe: Recipe, masks: Iterable[Mask], engine: Engine) -> None:
    """Refuse a model that would answer otherwise than the run's. A copy that was only saved anew passes."""
    if changes := changed_parts(record, recipe, masks, engine):
        raise ModelError(
            f"the run was made with another model ({record.model_label}): "
            f"{model_label(engine.name, engine.checkpoint.revision)} differs in its "
            f"{' and its '.join(changes)}. Name the run's own model with --model, or run its command again on this one"
        )


def changed_parts(
    record: RunResults, recipe: Recipe | None, masks: Iterable[Mask], engine: Engine
) -> list[str]:
    """Name the parts in which an engine's model differs from a run's, such as "weights"."""
    identity = record.config.get("model_identity", {})
    if "digest" not in identity:  # the run's model was remote, so nothing is known of its files
        return []
    changes: list[str] = []
    if identity["digest"] != engine.checkpoint.digest:
        if recipe and recipe.model and (now := signature_of(engine)):
            changes += _changes(recipe.model, now)
        else:
            vectors = [x for x in (recipe.vectors.values() if recipe else ()) if isinstance(x, StoredVector)]
            fingerprints = [x.fingerprint for x in masks] + [x.fingerprint for x in vectors]
            changes.append(_likely_change(fingerprints, engine))
    if identity.get("template_options", {}) != engine.tokenizer.template_options:
        changes.append("template options")
    return changes


def _changes(then: ModelSignature, now: ModelSignature) -> Iterator[str]:
    for part in ("weights", "tokenizer", "chat_template", "end_tokens"):
        if getattr(then, part) != getattr(now, part):
            yield part.replace("_", " ")
    if then.config != now.config and _as_read(then.config) != _as_read(now.config):
        keys = (key for key in then.config | now.config if then.config.get(key) != now.config.get(key))
        yield f"config ({', '.join(keys)})"


def _likely_change(fingerprints: list[str | None], engine: Engine) -> str:
    """Name what may have changed in the model of a run from before release 0.9, which has one digest of all files.

    The fingerprints of the run's masks and vectors show whether the weights changed.
    """
    if not (known := next(filter(None, fingerprints), None)):
        return "weights, config, tokenizer or chat template"
    return "config, tokenizer or chat template" if engine.checkpoint.has_fingerprint(known) else "weights"


def _as_read(config: dict[str, Any]) -> object:
    """Read a config.json as the engine does. Another release of transformers saves one model with other keys."""
    with TemporaryDirectory() as folder:
        write_json(Path(folder, "config.json"), config)
        return read_config(Path(folder), "the run's model")
