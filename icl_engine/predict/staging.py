"""Writing a folder whole or not at all, and clearing away what a killed process left of one."""

import json
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from filelock import FileLock

_STAGE = re.compile(r"\..*\.\w{8}\.partial")  # the names that `staged` gives its hidden folders
_CONTENT, _LOCK, _MOVING = "export", "lock", "moving.json"


@contextmanager
def staged(target: Path) -> Iterator[Path]:
    """Yield a hidden folder on the same disk, whose files become `target` once all are written."""
    target.parent.mkdir(parents=True, exist_ok=True)
    # An empty folder that exists is filled, not replaced: it may be a mount point or the working directory.
    exists = target.exists()
    with (
        TemporaryDirectory(".partial", f".{target.name}.", target if exists else target.parent) as hidden,
        FileLock(Path(hidden, _LOCK)),
    ):
        folder = Path(hidden, _CONTENT)
        folder.mkdir()
        yield folder
        if not exists:
            folder.rename(target)
            return
        files = list(folder.iterdir())
        Path(hidden, _MOVING).write_text(json.dumps({file.name: _stamp(file) for file in files}))
        for file in files:
            file.rename(target / file.name)


def remove_abandoned_stages(target: Path) -> None:
    """Delete the hidden folders, in `target` and beside it, whose writer has died. A living one holds the lock."""
    for stage in (*target.glob(".*.partial"), *target.parent.glob(".*.partial")):
        with suppress(OSError):  # it is in use, or is no folder
            names = {path.name for path in stage.iterdir()}
            if not _STAGE.fullmatch(stage.name) or stage.is_symlink() or names - {_CONTENT, _LOCK, _MOVING}:
                continue
            with FileLock(stage / _LOCK, timeout=0):
                _remove_moved_files(stage)
                shutil.rmtree(stage)


def _remove_moved_files(stage: Path) -> None:
    """Delete the files that a killed writer had already moved out of its stage, unless they have changed since."""
    with suppress(FileNotFoundError, ValueError):  # the move had not begun
        moving = json.loads((stage / _MOVING).read_bytes())
        for file in list(stage.parent.iterdir()):
            if file.name in moving and moving[file.name] == _stamp(file):
                file.unlink()


def _stamp(file: Path) -> list[int]:
    stat = file.stat()
    return [stat.st_size, stat.st_mtime_ns]
