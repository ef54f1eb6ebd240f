"""The running states of a fold, in a file for each layer, on the machine that computes them."""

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

# Between saves, and at least ten times what a save takes.
SAVE_SECONDS = 5


class Partials(StateStore):
    """A layer's file serves any later grouping of the layers. With no folder, nothing is kept."""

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
        """With any file that a kill left half written."""
        for path in self.folder.glob(f"*{self.prefix}-*") if self.folder else ():
            with suppress(OSError):
                path.unlink()


class _WorkersPartials(Partials):
    """In the worker's cache, since the run folder is on another machine."""

    def __init__(self, key: str | None) -> None:
        folder = cache_file("partial", key).parent if key else None
        super().__init__(folder, key or "", Progress(shown=False))

    def offer(self, states: Mapping[int, State]) -> None:
        # A worker's home may be read-only.
        with suppress(StorageError):
            super().offer(states)


def fold_on_worker(engine: Engine, fold: Fold, layers: Sequence[int], key: str | None) -> dict[int, State]:
    """With no key, nothing is kept."""
    return fold.run(engine, layers, _WorkersPartials(key)) if layers else {}


def drop_on_worker(engine: Engine, key: str) -> None:
    _WorkersPartials(key).drop()
