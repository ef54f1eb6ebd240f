"""The run store: every finished piece of work, under a key that covers all that decided it."""

import dataclasses
import hashlib
import json
import re
import sqlite3
import warnings
import zlib
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from filelock import FileLock, Timeout
from safetensors import SafetensorError

from icl_engine.errors import StorageError
from icl_engine.files import PathLike

FORMAT_VERSION = 1
_LEFT_BY_A_KILL = re.compile(r"\..+\.(jsonl?|html|yaml|safetensors)\.\d+\.partial")  # see write_files
DAMAGED = "some stored work in the run folder is damaged, and is done again"


def key_of(*parts: Any) -> str:
    """Return a digest of JSON data, bytes, dataclasses, arrays, tensors and module-level functions."""

    def plain(value: Any) -> Any:
        if isinstance(value, torch.Tensor | np.ndarray):
            array = np.ascontiguousarray(value.cpu().numpy() if isinstance(value, torch.Tensor) else value)
            return [str(array.dtype), array.shape, hashlib.sha256(array.data).hexdigest()]
        if isinstance(value, bytes):
            return hashlib.sha256(value).hexdigest()
        if dataclasses.is_dataclass(value):
            return vars(value)
        return value.item() if isinstance(value, np.generic) else value.__qualname__

    return hashlib.sha256(json.dumps(parts, default=plain, sort_keys=True).encode()).hexdigest()


def encode(value: Any) -> str | bytes:
    if isinstance(value, dict) and any(isinstance(each, torch.Tensor) for each in value.values()):
        return safetensors.torch.save({name: tensor.cpu().contiguous() for name, tensor in value.items()})
    return json.dumps(value)


class Store:
    """Maps keys to JSON data or dicts of tensors. With no folder, the values are kept in memory alone."""

    def __init__(self, database: sqlite3.Connection, folder: Path | None) -> None:
        self.database, self.folder = database, folder
        self.checked = set[str]()  # the keys whose values have been checked since the store was opened

    def get(self, key: str) -> Any:
        """Return the stored value, or None if it is absent or damaged, so that its owner computes it again."""
        found = self.database.execute(
            "SELECT CAST(value AS BLOB), typeof(value), crc FROM results LEFT JOIN checksums USING (key) WHERE key = ?",
            (key,),
        ).fetchone()
        if found is None:
            return None
        content, kind, checksum = found
        if checksum in (None, zlib.crc32(content)):
            with suppress(ValueError, SafetensorError):
                return json.loads(content) if kind == "text" else safetensors.torch.load(content)
        warnings.warn(DAMAGED, stacklevel=1)
        return None

    def __contains__(self, key: str) -> bool:
        return self.get(key) is not None

    def update(self, values: Mapping[str, Any], checked: bool = True) -> None:
        """Store all the values or none. A `checked` value counts as damaged once a single bit of it changes."""
        with self.database:
            for key, value in values.items():
                content = encode(value)
                self.database.execute("INSERT OR REPLACE INTO results VALUES (?, ?)", (key, content))
                if checked:
                    checksum = zlib.crc32(content.encode() if isinstance(content, str) else content)
                    self.database.execute("INSERT OR REPLACE INTO checksums VALUES (?, ?)", (key, checksum))


@contextmanager
def hold_folder(folder: Path) -> Iterator[None]:
    """Lock a run folder for this process. The lock ends with the process, however that ends."""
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
    """Open the store in the run folder `out`, and lock that folder until the store is closed."""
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
            database.execute(
                "CREATE TABLE IF NOT EXISTS checksums (key TEXT PRIMARY KEY, crc INTEGER NOT NULL)"
            )
            database.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
            yield Store(database, folder)
        except sqlite3.Error as error:
            raise StorageError(f"cannot use the run store {path}: {error}") from error
