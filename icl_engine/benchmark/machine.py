"""What the machine can do, and what a piece of work takes of it."""

import ctypes
import gc
import platform
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import psutil
import torch
from torch import Tensor

from icl_engine.benchmark import onednn
from icl_engine.model.backends.cores import cpu_name
from icl_engine.runtime import memory
from icl_engine.runtime.checks.comparison import wait_for
from icl_engine.runtime.engine import Engine

RATE_SECONDS = 0.15  # for each library: long enough to be a sustained rate
SAMPLE_SECONDS = 0.02


@dataclass(frozen=True)
class Measured:
    output: Any
    seconds: float
    working_bytes: int  # the peak, above what was held before


def describe(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{cpu_name()}, {torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads"


def free_bytes(device: torch.device) -> int:
    return memory.free_bytes(device) if device.type == "cuda" else memory.free_host_bytes()


def clock(device: torch.device) -> float:
    wait_for(device)
    return time.perf_counter()


def measure(work: Callable[[], Any], device: torch.device) -> Measured:
    gc.collect()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        held, started = torch.cuda.memory_allocated(device), clock(device)
        output = work()
        return Measured(output, clock(device) - started, torch.cuda.max_memory_allocated(device) - held)

    # glibc keeps what the other side freed, which would hide this side's use.
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
    process, done = psutil.Process(), threading.Event()
    samples = [process.memory_info().rss]

    def watch() -> None:
        while not done.wait(SAMPLE_SECONDS):
            samples.append(process.memory_info().rss)

    threading.Thread(target=watch, daemon=True).start()
    try:
        started = clock(device)
        output = work()
        seconds = clock(device) - started
    finally:
        done.set()
    return Measured(output, seconds, max(*samples, process.memory_info().rss) - samples[0])


def measure_cold(work: Callable[[], Any], engine: Engine) -> Measured:
    """Measure the engine's work, with no prefix kept from earlier. Its memory and its graphs stay."""
    for decoder in engine.decoders:
        decoder.forget()
    return measure(work, engine.device)


def sustained(work: Callable[[], Any], device: torch.device, seconds: float = RATE_SECONDS) -> float:
    """Return the seconds that one call takes, when it is made over and over."""
    work()
    calls, started = 0, clock(device)
    while (elapsed := clock(device) - started) < seconds or not calls:
        for _ in range(10 if device.type == "cuda" else 1):
            work()
            calls += 1
    return elapsed / calls


def library_products(x: Tensor, weight: Tensor) -> dict[str, Callable[[], Tensor]]:
    """Return a call of x @ weight.T for each library that torch has, with the weight packed where it can be."""
    products: dict[str, Callable[[], Tensor]] = {"torch": lambda: x @ weight.T}
    mkl = torch.ops.mkl
    if x.is_cpu and torch.backends.mkl.is_available() and x.dtype == torch.float32:
        for_mkl = mkl._mkl_reorder_linear_weight(weight, len(x))
        products["MKL, packed"] = lambda: mkl._mkl_linear(x, for_mkl, weight, None, len(x))
    if onednn.has_onednn(x):
        for_onednn = onednn.packed(weight, len(x))
        products["oneDNN, packed"] = lambda: onednn.product(x, for_onednn)
    return products


def matrix_rate(engine: Engine) -> float:
    """Return the FLOP/s of the fastest library, ours among them, on the model's largest product."""
    config, rows, dtype = engine.config, 2 * memory.step_rows(engine.ops), engine.chosen_backend.float_dtype
    x = torch.randn(rows, config.hidden, device=engine.device, dtype=dtype)
    weight = torch.randn(config.gate_up_width, config.hidden, device=engine.device, dtype=dtype)
    ours, inputs = engine.decoder.model.layers[0].ffn.gate_up, x.to(engine.ops.dtype)
    products = [*library_products(x, weight).values(), lambda: engine.ops.linear(inputs, ours)]
    return 2 * rows * weight.numel() / min(sustained(product, engine.device) for product in products)
