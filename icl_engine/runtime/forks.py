"""An engine in a forked child, which has its parent's memory and none of its threads."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import ClassVar
from weakref import WeakSet

import torch

from icl_engine.errors import ModelError


class DeviceLock:
    """Gives one thread at a time the use of a device."""

    _used: ClassVar[WeakSet["DeviceLock"]] = WeakSet()
    _threads_started: ClassVar[bool] = False

    def __init__(self, device: torch.device) -> None:
        self.device, self.lock, self.inherited = device, threading.RLock(), False

    @contextmanager
    def held(self) -> Iterator[None]:
        if self.inherited and self.device.type == "cuda":
            raise ModelError(
                "CUDA does not work in a forked process: start it with multiprocessing.get_context('spawn'), "
                "and load the engine there"
            )
        DeviceLock._used.add(self)
        DeviceLock._threads_started = True
        with self.lock:
            yield

    @classmethod
    def after_fork(cls) -> None:
        if cls._threads_started:  # OpenMP would wait for ever for the parent's threads
            torch.set_num_threads(1)
        for device_lock in cls._used:
            device_lock.lock, device_lock.inherited = threading.RLock(), True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=DeviceLock.after_fork)
