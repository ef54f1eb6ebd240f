"""A model as people have it: a config, weights, a tokenizer, and perhaps an adapter."""

import hashlib
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from icl_engine.errors import ModelError
from icl_engine.files import PathLike
from icl_engine.model.checkpoint.adapter import ADAPTER_CONFIG, Adapter, adapter_settings
from icl_engine.model.checkpoint.configs import read_config
from icl_engine.model.checkpoint.folder import Folder, read_json
from icl_engine.model.checkpoint.hashes import file_sha256, remembered_hash
from icl_engine.model.checkpoint.shards import (
    INDEX,
    Stored,
    close_pickles,
    find_shards,
    stored_in,
    text_name,
    weights_file,
)
from icl_engine.model.config import HEAD, HEAD_BIAS
from icl_engine.revisions import Origin, check_revision

VOCABULARIES = ["tokenizer*", "tekken.json", "vocab.json"]
TOKENIZER_FILES = [*VOCABULARIES, "special_tokens_map.json", "added_tokens.json", "merges.txt"]
TOKENIZER_FILES += ["chat_template.*"]
SMALL_FILES = ["*config.json", INDEX, *TOKENIZER_FILES]


def _found(folder: Path, patterns: list[str]) -> list[Path]:
    return sorted({path for pattern in patterns for path in folder.glob(pattern) if path.is_file()})


class Checkpoint:
    """The files of a model in a folder or on the Hub. The config is checked before any weight is downloaded.

    Tensors have the names and the shapes that they have in transformers' class of the text model alone.
    """

    def __init__(self, source: PathLike, revision: str | None = None, base: Origin | None = None) -> None:
        """`revision` is a branch, a tag or a commit on the Hub.

        An adapter's base keeps the revision in its config, unless `base` says where that same model was found before.
        """
        check_revision(source, revision)
        given = Folder(source, SMALL_FILES, revision)
        self.revision, self.commit = revision, given.commit  # a folder has neither
        self.name, self.folder = given.name, given.path
        self.location = given.name if given.on_hub else str(given.path)  # opens it from any working directory
        settings = adapter_settings(given) if given.has(ADAPTER_CONFIG) else None
        self.base = _base_of(given, settings, base) if settings else given
        self.base_origin = None if self.base is given else _origin_of(self.base, settings or {})
        self.tokenizer_folder = given.path if _found(given.path, VOCABULARIES) else self.base.path
        self.config = read_config(self.base.path, self.base.name)
        self.adapter = Adapter(given, settings, self.config.names) if settings else None
        self._embedding = self.config.names.embedding_weight
        self._base_vocab = self.config.vocab
        if self.adapter and (vocab := self.adapter.vocabulary()):  # tokens may have been added
            self.config = replace(self.config, vocab=vocab)
        if self.adapter and self.config.tied:
            self.adapter.tie_trained_tokens()

    @cached_property
    def shards(self) -> list[Path]:
        return find_shards(self.base)

    @cached_property
    def side_files(self) -> list[Path]:
        """The base model's config files, and the tokenizer's files."""
        configs = _found(self.base.path, ["*config.json"])
        own = [path for path in configs if path.name not in (ADAPTER_CONFIG, "tokenizer_config.json")]
        return [*own, *self.tokenizer_files]

    @property
    def tokenizer_files(self) -> list[Path]:
        return _found(self.tokenizer_folder, TOKENIZER_FILES)

    @cached_property
    def stored(self) -> dict[str, Stored]:
        """Where each of the base model's tensors is stored, by name. A vision tower's are left out."""
        every = (each for shard in self.shards for each in stored_in(shard))
        stored = {name: each for each in every if (name := text_name(each.name, self.config.names))}
        if self.config.tied:  # as in transformers, a stored head outweighs the config
            for name, other in ((HEAD, self._embedding), (self._embedding, HEAD)):
                if other in stored:
                    stored.setdefault(name, stored[other])
        if unread := [name for name in stored if name.endswith(".bias") and name not in self._biases]:
            raise ModelError(f"{self.name} has a bias ({unread[0]}) that its config does not call for")
        if (beyond := self.config.names.down_weight(self.config.layers)) in stored:
            raise ModelError(f"{self.name} holds {beyond}, but its config has {self.config.layers} layers")
        for module in self.adapter.peft_names if self.adapter else ():
            if f"{module}.weight" not in stored:
                raise ModelError(f"the adapter in {self.name} changes {module}, which {self.base.name} lacks")
        return stored

    @cached_property
    def _biases(self) -> set[str]:
        config, names = self.config, self.config.names
        norms = [names.attention_norms.before, names.ffn_norms.before] if config.layer_norm else []
        biases = {f"{names.trunk}.{names.final_norm}.bias"} if config.layer_norm else set()
        for layer, spec in enumerate(config.specs):
            in_attention = [*(names.qkv if spec.qkv_bias else ()), *([names.out] if spec.out_bias else ())]
            modules = [*norms, *(f"{names.attention}.{module}" for module in in_attention)]
            modules += [*names.gate_up, names.down] if spec.ffn_bias else []
            biases |= {f"{names.layer(layer)}.{module}.bias" for module in modules}
        return biases | {HEAD_BIAS} if config.head_bias else biases

    def read(self, name: str) -> torch.Tensor:
        """Return a tensor, with any adapter merged in."""
        if name not in self.stored:
            raise ModelError(f"{self.name} has no tensor {name}")
        if not self.adapter:
            return self.stored[name].read()
        if name not in (self._embedding, HEAD):
            return self.adapter.apply(name, (self.adapter.replacement(name) or self.stored[name]).read())
        other = HEAD if name == self._embedding else self._embedding
        twin = self.adapter.base_copies.get(other) if self.config.tied else None
        weight = (self.adapter.replacement(name) or twin or self.stored[name]).read()
        if len(weight) == self._base_vocab != self.config.vocab:
            weight = _resized(weight, self.config.vocab)
        return self.adapter.apply(name, weight)

    def tensor(self, name: str, *shape: int) -> torch.Tensor:
        if (tensor := self.read(name)).shape != shape:
            raise ModelError(
                f"{self.name}: {name} is {list(tensor.shape)}, but the config implies {list(shape)}"
            )
        return tensor

    @cached_property
    def tied(self) -> bool:
        if not self.config.tied:
            return False
        adapted = self.adapter and any(map(self.adapter.changes, (HEAD, self._embedding)))
        if not adapted and self.stored.get(HEAD) == self.stored.get(self._embedding):
            return True
        return self.read(HEAD).equal(self.read(self._embedding))

    @cached_property
    def is_bfloat16(self) -> bool:
        """Whether the layers' matrices are in bfloat16, so that float32 can hold them in two bytes each."""
        return not self.adapter and self.read(self.config.names.down_weight(0)).dtype == torch.bfloat16

    @cached_property
    def end_tokens(self) -> list[int]:
        tokens: list[int] = []
        for path in (self.base.path / "generation_config.json", self.base.path / "config.json"):
            found = read_json(path).get("eos_token_id") if path.is_file() else None
            tokens += found if isinstance(found, list) else [] if found is None else [found]
            if not all(isinstance(token, int) for token in tokens):
                raise ModelError(f"{path}: eos_token_id must be a token id or a list of them, not {found!r}")
        return tokens

    @cached_property
    def generation_config(self) -> dict[str, Any]:
        """The settings that transformers would generate with. Older checkpoints keep them in config.json."""
        name = "generation_config.json" if self.base.has("generation_config.json") else "config.json"
        return read_json(self.base.path / name)

    @cached_property
    def fingerprint(self) -> str:
        """A hash of all the weights, wherever they lie and however they are sharded. A bfloat16 copy has the same."""
        names = [name for name in sorted(self.stored) if name.endswith((".weight", ".bias"))]
        if self.tied:
            names = [name for name in names if name != HEAD]
        files = [*self.shards, self.adapter.path] if self.adapter else self.shards
        kind = ["fingerprint", names, self.adapter.settings if self.adapter else None]
        return remembered_hash(kind, files, lambda: self._hash_of(names))

    def _hash_of(self, names: list[str]) -> str:
        from xxhash import xxh3_128  # several times as fast as a cryptographic hash

        digest = xxh3_128()
        for name in names:
            digest.update(self.read(name).bfloat16().view(torch.int16).numpy().data)
        close_pickles()
        return digest.hexdigest()

    @cached_property
    def _short_fingerprint(self) -> str:
        """The fingerprint that masks of release 0.2 and earlier hold. It reads one row of each down_proj."""
        digest = hashlib.sha256()
        for layer in range(self.config.layers):
            row = self.read(self.config.names.down_weight(layer))[0]
            digest.update(row.bfloat16().view(torch.int16).numpy().tobytes())
        return digest.hexdigest()[:16]

    def has_fingerprint(self, fingerprint: str) -> bool:
        return fingerprint == (self._short_fingerprint if len(fingerprint) == 16 else self.fingerprint)

    @cached_property
    def digest(self) -> str:
        """A hash that changes with any byte of the weights, the adapter, the config or the tokenizer."""
        adapter_files = [self.folder / ADAPTER_CONFIG, self.adapter.path] if self.adapter else []
        digest = hashlib.sha256()
        for path in [*self.shards, *sorted(self.side_files, key=lambda path: path.name), *adapter_files]:
            digest.update(file_sha256(path))
        return digest.hexdigest()


def _resized(weight: torch.Tensor, vocab: int) -> torch.Tensor:
    """Resize an embedding or a head as transformers does: a new token starts at the mean of the others."""
    added = weight.float().mean(0).to(weight.dtype).expand(max(0, vocab - len(weight)), -1)
    return torch.cat([weight[:vocab], added])


def _origin_of(base: Folder, settings: dict[str, Any]) -> Origin:
    return Origin(
        str(settings["base_model_name_or_path"]), None if base.on_hub else str(base.path), base.commit
    )


def _base_of(given: Folder, settings: dict[str, Any], found: Origin | None) -> Folder:
    """Return the base model's folder: the adapter's own if it has weights too, or else the one that it names."""
    if given.has("config.json") and weights_file(given):
        return given
    if not (named := settings.get("base_model_name_or_path")):
        raise ModelError(
            f"{given.name} holds an adapter and no weights, and its {ADAPTER_CONFIG} names no base model"
        )
    origin = found if found and found.name == named else Origin(str(named))
    try:
        base = Folder(origin.location, SMALL_FILES, origin.commit or settings.get("revision"))
    except ModelError as error:
        raise ModelError(
            f"{given.name} is an adapter, and its base model cannot be opened: {error}"
        ) from error
    if base.has(ADAPTER_CONFIG):
        raise ModelError(
            f"{given.name} is an adapter of {named}, which has an adapter too: merge that one first"
        )
    return base
