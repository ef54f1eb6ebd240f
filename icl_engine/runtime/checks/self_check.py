"""Checking all of a backend's kernels for a model, so that PyTorch can take the place of each that is wrong."""

from collections.abc import Iterator

import torch
from tqdm import tqdm

from icl_engine.errors import ModelError, one_line
from icl_engine.model.backends.backend import Backend
from icl_engine.model.backends.ops import Ops
from icl_engine.model.config import Config
from icl_engine.runtime.checks.comparison import KernelCheck, check_kernel, wait_for
from icl_engine.runtime.checks.inputs import sample_config
from icl_engine.runtime.checks.verdict import Verdict, remembered_verdict


class CrashedCardError(ModelError):
    """A kernel made a fault after which CUDA serves this process no more."""


def check_kernels(
    backend: Backend, config: Config, device: torch.device, anew: bool = False
) -> Iterator[KernelCheck]:
    """Yield the check of each kernel: the remembered one, unless there is none or it is wanted `anew`.

    On a GPU a kernel that does not agree is replaced before the next is checked, so a graph is checked as it will run.
    """
    sample = sample_config(config)
    ops = backend.ops(sample, device)
    bar = tqdm(bar_format="{desc}", leave=False, disable=None)  # compiling takes a while
    with remembered_verdict(backend, sample) as verdict, bar:
        if anew:
            verdict.forget()
        for kernel in ops.kernel_names():
            if absence := ops.absence(kernel):
                check = KernelCheck(kernel, "absent", cause=absence)
            elif known := verdict.known(kernel):
                check = known
            else:
                bar.set_description_str(f"Checking the kernel {kernel}")
                check = _checked(kernel, ops, backend.float_dtype, verdict)
            yield check
            if check.outcome != "agrees" and backend.card:
                _check_card_survived(check, device)
                ops.replace(kernel)


def _checked(kernel: str, ops: Ops, dtype: torch.dtype, verdict: Verdict) -> KernelCheck:
    try:
        with verdict.checking(kernel):
            verdict.checks[kernel] = check_kernel(kernel, ops, dtype)
    except OSError as error:  # such as a full disk, which may pass and so is not remembered
        return KernelCheck(kernel, "fails", cause=f"it could not be compiled ({one_line(error)})")
    return verdict.checks[kernel]


def _check_card_survived(check: KernelCheck, device: torch.device) -> None:
    try:
        wait_for(device)
    except RuntimeError as error:
        raise CrashedCardError(
            f"checking the kernel {check.kernel} left the GPU unusable for this process: {check.cause}. "
            "Start again, and PyTorch takes that kernel's place; if this error returns, use the torch backend"
        ) from error
