"""Saving the running states of a fold on the machine that computes them, so that the fold can resume."""

import time
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import safetensors.torch
from safetensors import SafetensorError

from icl_engine.errors import StorageError
from icl_engine.execution.progress import Progress
from icl_engine.execution.store import DAMAGED, encode
from icl_engine.files import cache_file, write_file
from icl_engine.runtime.engine import Engine
from icl_engine.runtime.runner import Fold, State, StateStore

# The pause between saves is this long, or ten times what a save takes if that is longer.
SAVE_SECONDS = 5


class StateFiles(StateStore):
    """Keeps a file for each layer, which serves any later grouping of layers. With no folder, nothing is kept."""

    def __init__(self, folder: Path | None, key: str, progress: Progress) -> None:
        self.folder, self.prefix, self.progress = folder, f"partial-{key[:32]}", progress
        self.next_save = time.monotonic() + SAVE_SECONDS

    def _path(self, layer: int) -> Path | None:
        return self.folder and self.folder / f"{self.prefix}-{layer}.safetensors"

    def read(self, layer: int) -> State:
        if not (path := self._path(layer)):
            return {}
        try:
            return safetensors.torch.load(path.read_bytes())
        except SafetensorError:
            warnings.warn(DAMAGED, stacklevel=1)
            return {}
        except OSError:
            return {}

    def offer(self, states: Mapping[int, State]) -> None:
        if (started := time.monotonic()) < self.next_save:
            return
        for layer, state in states.items():
            if path := self._path(layer):
                write_file(path, encode(state))
        self.next_save = time.monotonic() + max(SAVE_SECONDS, 10 * (time.monotonic() - started))

    def advance(self, work: int) -> None:
        self.progress.advance(work)

    def drop(self) -> None:
        """Delete the fold's files, including any that a killed process left half written."""
        for path in self.folder.glob(f"*{self.prefix}-*") if self.folder else ():
            with suppress(OSError):
                path.unlink()


class _WorkerStateFiles(StateFiles):
    """Keeps the files in a worker's cache, since the run folder is on another machine. With no key, none is kept."""

    def __init__(self, key: str | None) -> None:
        folder = cache_file("partial", key).parent if key else None
        super().__init__(folder, key or "", Progress(shown=False))

    def offer(self, states: Mapping[int, State]) -> None:
        with suppress(StorageError):  # a worker's home may be read-only
            super().offer(states)


def fold_on_worker(engine: Engine, fold: Fold, layers: Sequence[int], key: str | None) -> dict[int, State]:
    return fold.run(engine, layers, _WorkerStateFiles(key)) if layers else {}


def drop_on_worker(engine: Engine, key: str) -> None:
    _WorkerStateFiles(key).drop()
