"""What a backend's checks found on a card, remembered in the user's cache."""

import hashlib
import json
import os
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict
from pathlib import Path

import torch
from filelock import FileLock

from icl_engine.digests import ENGINE_SOURCE, build_digest, package_digest
from icl_engine.errors import StorageError
from icl_engine.files import cache_file, write_file
from icl_engine.model.backends.backend import Backend
from icl_engine.model.backends.cards import driver_version, triton_version
from icl_engine.model.config import Config
from icl_engine.runtime.checks.comparison import KernelCheck

MOST_CRASHES = (
    2  # a kernel is given up once its check has ended so many processes; one may have been a `kill`
)


class Verdict:
    """The checks that are done, by kernel. Each is saved as it ends. With no `path`, none is saved."""

    def __init__(self, path: Path | None = None) -> None:
        self.path = path
        self.checks: dict[str, KernelCheck] = {}
        self.crashes = Counter[str]()  # how many processes ended while they checked each kernel
        if path:
            with suppress(OSError, ValueError, TypeError, KeyError):  # absent or damaged
                saved = json.loads(path.read_bytes())
                checks = {each["kernel"]: KernelCheck(**each) for each in saved["checks"]}
                self.checks, self.crashes = checks, Counter(saved["crashes"])

    def forget(self) -> None:
        self.checks.clear()
        self.crashes.clear()

    def known(self, kernel: str) -> KernelCheck | None:
        if kernel not in self.checks and self.crashes[kernel] >= MOST_CRASHES:
            cause = f"{self.crashes[kernel]} processes ended while they checked it"
            return KernelCheck(kernel, "fails", cause=cause)
        return self.checks.get(kernel)

    @contextmanager
    def checking(self, kernel: str) -> Iterator[None]:
        """Count a crash beforehand, since a compiler that ends the process leaves no chance to do so."""
        self.crashes[kernel] += 1
        self._save()
        try:
            yield
        finally:
            del self.crashes[kernel]
            self._save()

    def _save(self) -> None:
        if self.path:
            with suppress(StorageError):
                checks = list(map(asdict, self.checks.values()))
                write_file(self.path, json.dumps({"checks": checks, "crashes": self.crashes}, indent=1))


@contextmanager
def remembered_verdict(backend: Backend, config: Config) -> Iterator[Verdict]:
    """Open the verdict on this card, driver, code, type and shapes. Processes that need the same one take turns.

    Nothing is remembered for a CPU, where the driver's version is unknown, or where the cache cannot be written.
    """
    with ExitStack() as stack:
        path = None
        if backend.card and (driver := driver_version()):
            name = f"{_key(backend, driver, config)}.json"
            with suppress(OSError, RuntimeError):  # no home, a read-only one, or a file system with no locks
                wanted = cache_file("checks", name)
                wanted.parent.mkdir(parents=True, exist_ok=True)
                stack.enter_context(FileLock(wanted.with_suffix(".lock")))
                path = wanted
        yield Verdict(path)


def _key(backend: Backend, driver: str, config: Config) -> str:
    triton = triton_version() if backend.name == "cuda" else None
    settings = sorted(item for item in os.environ.items() if item[0].startswith("TRITON_"))
    machine = backend.card, driver, torch.__version__, triton, settings
    work = backend.name, backend.dtype, config, package_digest(ENGINE_SOURCE), build_digest()
    return hashlib.sha256(repr((machine, work)).encode()).hexdigest()[:32]
