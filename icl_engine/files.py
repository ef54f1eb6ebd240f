"""Writing files whole or not at all."""

import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from icl_engine.errors import StorageError

PathLike = str | os.PathLike[str]


def cache_file(kind: str, name: str) -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "icl-engine", kind, name)


def write_files(
    contents: Mapping[Path, Iterable[bytes]], make_room: Callable[[Mapping[Path, Path]], None] | None = None
) -> None:
    """Write each target under a temporary name, and replace nothing until all of them are complete.

    Before the files take their names, `make_room` is called with the finished file of each target.
    """
    partials = {target: target.with_name(f".{target.name}.{os.getpid()}.partial") for target in contents}
    try:
        for target, partial in partials.items():
            target.parent.mkdir(parents=True, exist_ok=True)
            with partial.open("wb") as file:
                file.writelines(contents[target])
                file.flush()
                os.fsync(file.fileno())
        if make_room:
            make_room(partials)
        for target, partial in partials.items():
            partial.replace(target)
    except OSError as error:
        raise StorageError(f"cannot write {target}: {error.strerror or error}") from error
    finally:
        for partial in partials.values():
            with suppress(OSError):
                partial.unlink()


def write_file(path: PathLike, content: str | bytes) -> None:
    write_files({Path(path): [content.encode() if isinstance(content, str) else content]})
