"""Sharing the cores with other processes.

The threads of a kernel wait for each other by spinning, so one that has no core holds up the rest. The kernels
therefore use only as many threads as others leave cores. Their results are the same for any number.
"""

import platform
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

LOOK_SECONDS = 0.2  # two measurements are at least so far apart, since the system counts in hundredths
STALE_SECONDS = 2.0


def cpu_name() -> str:
    with suppress(OSError, IndexError):
        return Path("/proc/cpuinfo").read_text().split("model name")[1].splitlines()[0].strip("\t: ")
    return platform.processor() or platform.machine()


class Usage(NamedTuple):
    """Running totals of time, in seconds. Only the difference between two has a meaning."""

    wall: float
    ours: float  # the CPU time of this process
    unused: float  # the time that its cores were idle, or taken by the host of a virtual machine


def usage() -> Usage:
    process, times = psutil.Process(), psutil.cpu_times(percpu=True)
    allowed = process.cpu_affinity() if hasattr(process, "cpu_affinity") else range(len(times))
    cores = [times[core] for core in allowed if core < len(times)]
    unused = sum(getattr(core, name, 0) for core in cores for name in ("idle", "iowait", "steal"))
    return Usage(time.monotonic(), time.process_time(), unused)


def share(before: Usage, after: Usage, wanted: int) -> int:
    """Return how many cores others left free, but at least a quarter of `wanted`, to keep a fair share."""
    cores = (after.ours - before.ours + after.unused - before.unused) / (after.wall - before.wall)
    return min(wanted, max(round(cores), wanted // 4, 1))


class Cores:
    def __init__(self, limit_threads: Callable[[int], None]) -> None:
        self.limit_threads, self.last = limit_threads, usage()

    def keep_to_share(self) -> None:
        if (waited := time.monotonic() - self.last.wall) < LOOK_SECONDS:
            return
        before, self.last, wanted = self.last, usage(), torch.get_num_threads()
        cores = share(before, self.last, wanted) if waited < STALE_SECONDS else wanted
        self.limit_threads(cores if cores < wanted else 0)
