"""Which operations serve a device."""

from importlib import import_module

import torch

from icl_engine.errors import ArgumentError
from icl_engine.model.config import Config
from icl_engine.model.ops import Ops
from icl_engine.model.reference import ReferenceOps

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


def choose_device(device: str | torch.device) -> torch.device:
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    kind, _, index = str(device).partition(":")
    if kind == "cpu" and not index:
        return torch.device("cpu")
    if kind != "cuda" or not (index or "0").isdecimal():
        raise ArgumentError(f"device must be auto, cpu, cuda or cuda:N, not {device!r}")
    if int(index or 0) >= torch.cuda.device_count():
        raise ArgumentError(
            f"device {device} was asked for, but torch sees {torch.cuda.device_count()} CUDA GPUs"
        )
    return torch.device("cuda", int(index) if index else torch.cuda.current_device())


def choose_dtype(dtype: str | torch.dtype, device: torch.device) -> str:
    name = str(dtype).removeprefix("torch.")
    if name == "auto":
        return "float32" if device.type == "cpu" else "bfloat16"
    if name not in DTYPES:
        raise ArgumentError(f"dtype must be auto, {', '.join(DTYPES)}, not {dtype!r}")
    if name == "float16" and device.type == "cpu":
        raise ArgumentError("dtype float16 needs CUDA; on a CPU use float32 or bfloat16")
    return name


def choose_ops(config: Config, device: torch.device, dtype: str, backend: str) -> Ops:
    if backend == "reference":
        return ReferenceOps(config, device, DTYPES[dtype])
    compiled = "cpu-native" if device.type == "cpu" else "cuda"
    if backend not in ("auto", compiled):
        raise ArgumentError(f"on {device} the backend must be auto, {compiled} or reference, not {backend!r}")
    if device.type == "cpu":
        from icl_engine.model.cpu import NativeOps

        return NativeOps(config, device, DTYPES[dtype])
    from icl_engine.model.cuda import CudaOps

    return CudaOps(config, device, DTYPES[dtype])


def rounds_inputs() -> bool:
    """Whether `cpu-native` in bfloat16 rounds a product's inputs on this CPU, as well as the weights."""
    return import_module("icl_engine._native").supported_kernels()[0].name in ("avx512_bf16", "avx512_amx")
