"""The run store: every finished piece of work, under a key that covers all that decided it."""

import dataclasses
import hashlib
import json
import re
import sqlite3
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from filelock import FileLock, Timeout

from icl_engine.errors import StorageError
from icl_engine.files import PathLike, write_file

FORMAT_VERSION = 1
_LEFT_BY_A_KILL = re.compile(r"\..+\.(jsonl?|html|yaml|safetensors)\.\d+\.partial")  # see files.replacing


def key_of(*parts: Any) -> str:
    """A digest of JSON data, dataclasses, arrays, tensors and module-level functions."""

    def plain(value: Any) -> Any:
        if isinstance(value, torch.Tensor | np.ndarray):
            array = np.ascontiguousarray(value.cpu().numpy() if isinstance(value, torch.Tensor) else value)
            return [str(array.dtype), array.shape, hashlib.sha256(array.data).hexdigest()]
        if dataclasses.is_dataclass(value):
            return vars(value)
        return value.item() if isinstance(value, np.generic) else value.__qualname__

    return hashlib.sha256(json.dumps(parts, default=plain, sort_keys=True).encode()).hexdigest()


def _encode(value: Any) -> str | bytes:
    if isinstance(value, dict) and any(isinstance(each, torch.Tensor) for each in value.values()):
        return safetensors.torch.save({name: tensor.cpu().contiguous() for name, tensor in value.items()})
    return json.dumps(value)


class Store:
    """Values are JSON data or dicts of tensors. With no folder, they last as long as the store."""

    def __init__(self, database: sqlite3.Connection, folder: Path | None) -> None:
        self.database, self.folder = database, folder

    def __contains__(self, key: str) -> bool:
        return self.database.execute("SELECT 1 FROM results WHERE key = ?", (key,)).fetchone() is not None

    def __getitem__(self, key: str) -> Any:
        (value,) = self.database.execute("SELECT value FROM results WHERE key = ?", (key,)).fetchone()
        return json.loads(value) if isinstance(value, str) else safetensors.torch.load(value)

    def update(self, values: Mapping[str, Any]) -> None:
        """Store all of them or none."""
        with self.database:
            rows = [(key, _encode(value)) for key, value in values.items()]
            self.database.executemany("INSERT OR REPLACE INTO results VALUES (?, ?)", rows)

    # A running sum can be gigabytes, so it is a file of its own, kept only until the sum is done.

    def _partial(self, key: str) -> Path | None:
        return self.folder and self.folder / f"partial-{key[:32]}.safetensors"

    def read_partial(self, key: str) -> dict[str, torch.Tensor] | None:
        path = self._partial(key)
        return safetensors.torch.load(path.read_bytes()) if path and path.is_file() else None

    def write_partial(self, key: str, tensors: dict[str, torch.Tensor]) -> None:
        if path := self._partial(key):
            write_file(path, _encode(tensors))

    def drop_partial(self, key: str) -> None:
        if path := self._partial(key):
            path.unlink(missing_ok=True)


@contextmanager
def hold_folder(folder: Path) -> Iterator[None]:
    """For this process alone. The hold ends with the process, however that ends."""
    with ExitStack() as stack:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(folder / ".lock", timeout=0))
        except Timeout as error:
            raise StorageError(f"another process is using the run folder {folder}") from error
        except OSError as error:
            raise StorageError(f"cannot use {folder} as a run folder: {error.strerror}") from error
        for path in folder.iterdir():
            if _LEFT_BY_A_KILL.fullmatch(path.name):
                path.unlink()
        yield


@contextmanager
def open_store(out: PathLike | None) -> Iterator[Store]:
    """The store in the run folder `out`, which is held meanwhile."""
    folder = None if out is None else Path(out).expanduser()
    path = folder / "store.sqlite" if folder else ":memory:"
    with ExitStack() as stack:
        if folder:
            stack.enter_context(hold_folder(folder))
        try:
            database = stack.enter_context(closing(sqlite3.connect(path)))
            (version,) = database.execute("PRAGMA user_version").fetchone()
            if version > FORMAT_VERSION:
                raise StorageError(f"{path} has format version {version}; upgrade icl-engine")
            database.execute("CREATE TABLE IF NOT EXISTS results (key TEXT PRIMARY KEY, value BLOB NOT NULL)")
            database.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
            yield Store(database, folder)
        except sqlite3.Error as error:
            raise StorageError(f"cannot use the run store {path}: {error}") from error
