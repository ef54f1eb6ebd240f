"""Hashes of large files, remembered in the user's cache for as long as the files stay as they are."""

import hashlib
import json
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from icl_engine.errors import StorageError
from icl_engine.files import cache_file, write_file

FORMAT_VERSION = 1
# Files smaller than this are hashed in a few milliseconds, so their hashes are not remembered.
LEAST_BYTES = 2**24
# Two writes within one tick of a file system's clock leave the same times. FAT's tick, 2 s, is the longest.
SETTLING_NS = 3 * 10**9


class _Stamp(NamedTuple):
    """What shows that a file has changed. A program can put its modification time back, but not its change time."""

    path: str
    size: int
    inode: int
    modified_ns: int
    changed_ns: int


def file_sha256(path: Path) -> bytes:
    def compute() -> str:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    return bytes.fromhex(remembered_hash("sha256", [path], compute))


def remembered_hash(kind: Any, paths: Sequence[Path], compute: Callable[[], str]) -> str:
    """Return `compute()` or its remembered value. It must depend only on those files and the JSON data `kind`."""
    started, stamps = time.time_ns(), _stamps(paths)
    if sum(stamp.size for stamp in stamps) < LEAST_BYTES:
        return compute()
    try:
        entry = cache_file("hashes", f"{_sha256(kind, [stamp.path for stamp in stamps])}.json")
    except RuntimeError:  # the user has no home
        return compute()
    with suppress(OSError, ValueError, KeyError, TypeError):  # absent or damaged
        found = json.loads(entry.read_bytes())
        if found == _record(found["hash"], kind, stamps):
            return found["hash"]
    value = compute()
    last_write = max(max(stamp.modified_ns, stamp.changed_ns) for stamp in stamps)
    if last_write < started - SETTLING_NS and _stamps(paths) == stamps:
        with suppress(StorageError):
            write_file(entry, json.dumps(_record(value, kind, stamps)))
    return value


def _stamps(paths: Sequence[Path]) -> list[_Stamp]:
    stats = [(str(path.resolve()), path.stat()) for path in paths]
    return [_Stamp(path, x.st_size, x.st_ino, x.st_mtime_ns, x.st_ctime_ns) for path, x in stats]


def _record(value: str, kind: Any, stamps: Sequence[_Stamp]) -> dict[str, Any]:
    """Return a cache entry, whose check fails once a file or the entry itself has changed."""
    return {"format_version": FORMAT_VERSION, "hash": value, "check": _sha256(value, kind, stamps)}


def _sha256(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()
