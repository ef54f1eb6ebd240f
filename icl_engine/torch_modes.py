"""Computing the same way whatever modes and precision a caller has set in torch."""

import os
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, ClassVar

import torch


@contextmanager
def own_modes() -> Iterator[None]:
    """Leave inference mode and autocast, and multiply at full precision. The caller's settings return afterwards.

    A buffer made in inference mode could not be written in a later call, and autocast would round the products.
    """
    gradients = torch.is_grad_enabled()  # leaving inference mode would turn them on
    with torch.inference_mode(False), torch.set_grad_enabled(gradients), ExitStack() as stack:
        stack.enter_context(_ProcessSettings.held())
        for kind in ("cpu", "cuda"):
            if torch.is_autocast_enabled(kind):
                stack.enter_context(torch.autocast(kind, enabled=False))
        yield


def settle_vector_math() -> None:
    """Call each of torch's elementwise functions on one thread, before any call on several.

    MKL computes them on x86, and picks its kernel in the first call. A second thread in that call may get one that
    is good to only four digits (https://github.com/pytorch/pytorch/issues/188792).
    """
    for dtype in (torch.float32, torch.float64):
        one = torch.ones(1, dtype=dtype, device="cpu")
        for function in (torch.cos, torch.sin, torch.exp, torch.log, torch.sqrt, torch.tanh, torch.erf):
            function(one)


class _ProcessSettings:
    """The settings that all threads share. The first engine to compute sets them, and the last restores them."""

    _lock: ClassVar[threading.Lock] = threading.Lock()
    _holders: ClassVar[int] = 0
    _restoring: ClassVar[ExitStack] = ExitStack()

    @classmethod
    @contextmanager
    def held(cls) -> Iterator[None]:
        with cls._lock:
            if not cls._holders:
                _use_full_float32(cls._restoring)
                _use_float32_sums(cls._restoring)
                _use_efficient_attention(cls._restoring)
            cls._holders += 1
        try:
            yield
        finally:
            with cls._lock:
                cls._holders -= 1
                if not cls._holders:
                    cls._restoring.close()

    @classmethod
    def after_fork(cls) -> None:
        cls._lock = threading.Lock()


def _use_full_float32(restoring: ExitStack) -> None:
    """Stop float32 products from being rounded to TF32 on a GPU, or to bfloat16 on a CPU.

    torch keeps this setting twice, for each library and once for all, and raises where the two disagree.
    """
    backends: Any = torch.backends
    for library in (backends.cuda.matmul, backends.mkldnn.matmul):
        restoring.callback(_restore_precision, library, library.fp32_precision)
        library.fp32_precision = "ieee"  # with this value, the overall setting can always be read
    restoring.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
    torch.set_float32_matmul_precision("highest")


def _restore_precision(library: Any, precision: str) -> None:
    """Restore a library's precision. One that it only inherited from `torch.backends` stays inherited."""
    library.fp32_precision = "none"
    if library.fp32_precision != precision:
        library.fp32_precision = precision


def _use_float32_sums(restoring: ExitStack) -> None:
    """Have cuBLAS sum half-precision products in float32. A partial sum in float16 could overflow."""
    matmul = torch.backends.cuda.matmul
    for name in ("allow_fp16_reduced_precision_reduction", "allow_bf16_reduced_precision_reduction"):
        restoring.callback(setattr, matmul, name, (getattr(matmul, name), getattr(matmul, f"{name}_split_k")))
        setattr(matmul, name, False)
    restoring.callback(setattr, matmul, "allow_fp16_accumulation", matmul.allow_fp16_accumulation)
    matmul.allow_fp16_accumulation = False


def _use_efficient_attention(restoring: ExitStack) -> None:
    """Choose the fused attention that the `torch` backend checks. cuDNN's would be built anew for each shape."""
    cuda = torch.backends.cuda
    restoring.callback(cuda.enable_cudnn_sdp, cuda.cudnn_sdp_enabled())
    restoring.callback(cuda.enable_mem_efficient_sdp, cuda.mem_efficient_sdp_enabled())
    cuda.enable_cudnn_sdp(False)
    cuda.enable_mem_efficient_sdp(True)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_ProcessSettings.after_fork)
