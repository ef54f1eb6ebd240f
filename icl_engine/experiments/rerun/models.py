"""Opening the models and the encoder of a repeated run, at their recorded commits."""

import json
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch

from icl_engine.choices import DEFAULT_ENCODER
from icl_engine.credentials import NOT_SAVED, without_credentials
from icl_engine.errors import ArgumentError, ModelError
from icl_engine.execution.remote.model import RemoteModel
from icl_engine.experiments.rerun.call import LackingError, RerunCall, by_name
from icl_engine.experiments.rerun.original import Original
from icl_engine.experiments.study.plan import LocalSource
from icl_engine.model.backends.backend import check_choices, choose_device
from icl_engine.model.checkpoint.checkpoint import Checkpoint
from icl_engine.revisions import Origin, revision_to_reopen
from icl_engine.tasks.demonstrations.choosing import is_by_similarity
from icl_engine.tasks.demonstrations.retrieval import Retriever

_DEVICE_OF = {"cpu-native": "cpu", "cuda": "cuda"}  # by backend, for a record that has no device


class _FreshRetriever(Retriever):
    """A retriever that takes nothing from the cache on disk, which the original run may have filled."""

    def __init__(self, origin: Origin, device: str) -> None:
        super().__init__(origin.location, device, revision=origin.commit)
        self._embedded: dict[tuple[str, ...], np.ndarray] = {}

    def _cached(self, texts: Sequence[str]) -> np.ndarray:
        if (key := tuple(texts)) not in self._embedded:
            self._embedded[key] = self._encode(texts)
        return self._embedded[key]


def uses_encoder(original: Original) -> bool:
    record = original.record
    if record.inputs:
        return record.inputs.encoder is not None
    return any(
        x.condition == "embeddings" or (x.demos != "bm25" and is_by_similarity(x.demos)) for x in record.rows
    )


class Models:
    """The models of a run or a study, by name, and its encoder. Each is opened once."""

    def __init__(self, originals: Sequence[Original], call: RerunCall) -> None:
        self.call, self._sources = call, dict[str, LocalSource | RemoteModel]()
        self._retrievers: dict[tuple[Origin, str], Retriever] = {}
        names = dict.fromkeys(each.model for each in originals)
        servers = {
            x.model: x.identity.get("api_base") for x in originals if x.record.backend == RemoteModel.backend
        }
        self._has_several = len(names) > 1
        self._given = by_name("--model", call.model, names, "model")
        if not all(isinstance(each, str | os.PathLike) for each in self._given.values()):
            raise ArgumentError("model is a name or a folder, since a repeat opens the model itself")
        self._revisions = by_name(
            "--revision", call.revision, [x for x in names if x not in servers], "local model"
        )
        one_server = len(set(servers.values())) == 1  # or else one server's key could go to another
        self._remote = {
            key: by_name(
                f"--{key.replace('_', '-')}", getattr(call, key), servers, "remote model", one_server
            )
            for key in ("api_base", "api_key_env", "extra_body")
        }

    def source(self, original: Original) -> LocalSource | RemoteModel:
        if original.model not in self._sources:
            is_remote = original.record.backend == RemoteModel.backend
            self._sources[original.model] = (self._remote_model if is_remote else self._local_source)(
                original
            )
        return self._sources[original.model]

    def _flag(self, flag: str, original: Original) -> str:
        return f"{flag} {original.model}=..." if self._has_several else flag

    def _remote_model(self, original: Original) -> RemoteModel:
        """The address and the key's variable come from the caller alone, since the folder may be a stranger's."""
        name, identity, lacking = original.model, original.identity, []
        given: dict[str, Any] = {key: values[name] for key, values in self._remote.items() if name in values}
        if not given.get("api_base"):
            lacking.append(
                f"the remote model {name!r} answered at {identity.get('api_base')!r}, and asking it again may cost "
                f"money and sends it your key: to do so, give the address with {self._flag('--api-base', original)}"
            )
        if "extra_body" not in given and NOT_SAVED in json.dumps(identity.get("extra_body")):
            lacking.append(
                f"the run did not save all of {json.dumps(without_credentials(identity['extra_body']))}: "
                f"give it again with {self._flag('--extra-body', original)}"
            )
        if lacking:
            raise LackingError("\n".join(lacking))
        if isinstance(given.get("extra_body"), str):
            with suppress(ValueError):  # `RemoteModel` refuses a text, and does not quote it
                given["extra_body"] = json.loads(given["extra_body"])
        given |= {} if self.call.concurrency is None else {"concurrency": self.call.concurrency}
        recorded = {key: identity[key] for key in ("api", "extra_body") if key in identity}
        return RemoteModel(str(self._given.get(name, original.record.model)), **recorded | given)

    def _local_source(self, original: Original) -> LocalSource:
        device, dtype, backend = self._settings(original)
        return LocalSource(
            self._checkpoint(original), original.identity.get("template_options"), backend, device, dtype
        )

    def _checkpoint(self, original: Original) -> Checkpoint:
        record, revision = original.record, self._revisions.get(original.model)
        origin = Origin(record.model, original.recipe.model_folder if original.recipe else None)
        source, flag = self._given.get(original.model) or origin.location, self._flag("--model", original)
        if original.model not in self._given and _is_gone(origin):
            raise LackingError(f"the model is no longer in {origin.folder}: say where it is with {flag}")
        try:
            pinned = revision_to_reopen(source, revision, record)
            checkpoint = Checkpoint(source, pinned, record.inputs.base if record.inputs else None)
        except ModelError as error:
            flags = f"{flag} or --revision" if record.commit else flag
            raise LackingError(
                f"the model cannot be opened: say where it is with {flags} ({error})"
            ) from error
        if pinned and not revision:  # so that the results call the model what the original's do
            checkpoint.revision = record.revision
        return checkpoint

    def _settings(self, original: Original) -> tuple[str, str, str]:
        """Return the device, the dtype and the backend: each as given, or as recorded if it can be had, or auto."""
        call, record = self.call, original.record
        device = (record.inputs.device if record.inputs else _DEVICE_OF.get(record.backend)) or "auto"
        is_absent = device == "cuda" and not (call.ray or torch.cuda.is_available())
        device = call.device or ("auto" if is_absent else device)
        kind = ("cpu" if device == "cpu" else "cuda") if call.ray else choose_device(device).type

        def suits(dtype: str, backend: str) -> bool:
            with suppress(ArgumentError):
                check_choices(kind, dtype, backend)
                return True
            return False

        dtype = original.identity.get("dtype", "auto")
        dtype = call.dtype or (dtype if suits(dtype, call.backend or "auto") else "auto")
        # On a card that can run the cuda backend, auto chooses it.
        backend = record.backend if record.backend != "cuda" and suits(dtype, record.backend) else "auto"
        return device, dtype, call.backend or backend

    def retriever(self, original: Original) -> Retriever:
        record, call = original.record, self.call
        origin = Origin(record.config.get("encoder", DEFAULT_ENCODER))
        if record.inputs and record.inputs.encoder:
            origin = record.inputs.encoder.origin
        if call.encoder and (call.encoder != origin.name or not origin.commit):
            origin = Origin(call.encoder)
        if _is_gone(origin):
            raise LackingError(f"the encoder is no longer in {origin.folder}: say where it is with --encoder")
        is_beside_the_model = not call.ray and record.backend != RemoteModel.backend
        device = self._settings(original)[0] if is_beside_the_model else "auto"
        retriever = self._retrievers.setdefault((origin, device), _FreshRetriever(origin, device))
        try:
            if uses_encoder(original):
                retriever.digest  # noqa: B018 (downloads the encoder)
        except ModelError as error:
            raise LackingError(
                f"the encoder cannot be opened: say where it is with --encoder ({error})"
            ) from error
        return retriever


def _is_gone(origin: Origin) -> bool:
    """Tell whether a model was a folder that is not there now. Its name must then not be looked up on the Hub."""
    return bool(origin.folder) and not Path(origin.location).expanduser().is_dir()
