"""Running one kernel's cases beside the reference in float32, and judging the difference."""

import math
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

from icl_engine.errors import one_line
from icl_engine.model.backends.ops import Ops
from icl_engine.model.backends.reference import ReferenceOps
from icl_engine.runtime.checks.cases import CASES
from icl_engine.runtime.checks.inputs import Inputs

Outcome = Literal["agrees", "disagrees", "fails", "absent"]

STRETCH = 16  # values are judged so many at a time, so that one wrong value in a long row shows
# The error allowed to a kernel that rounds its result once. The limit for float32 would catch TF32.
TOLERANCES = {torch.float32: 5e-5, torch.float16: 2.5e-3, torch.bfloat16: 2e-2}
# A kernel that also rounds intermediate values is allowed this many times as much.
_ROUNDINGS = {"attention_backward": 4, "fused_attention_backward": 4, "graphs": 4}
# The error allowed to a kernel that rounds its operands to integers, and to those that do so in int8.
_IN_16_BITS = {"linear_backward16": 2e-3, "update_variance16": 2e-3}
_IN_INT8 = (
    _IN_16_BITS
    | dict.fromkeys(["linear", "linear_backward", "linear_backward16"], 0.04)
    | {"fused_swiglu": 0.15}
)


@dataclass(frozen=True)
class KernelCheck:
    kernel: str
    outcome: Outcome
    error: float | None = None  # the largest `distance` in any case; None unless it is finite
    tolerance: float | None = None
    cause: str | None = None  # the reason for any outcome but "agrees"


def distance(found: Tensor, expected: Tensor) -> float:
    """Return the largest distance between two stretches of values, relative to the expected or a typical one."""
    if found.shape != expected.shape:
        return math.inf
    found, expected = (
        functional.pad(each.float().flatten(), (0, -each.numel() % STRETCH)).view(-1, STRETCH)
        for each in (found, expected)
    )
    lengths = expected.norm(dim=1)
    scales = lengths.clamp(min=lengths.mean().clamp(min=1e-30))
    return ((found - expected).norm(dim=1) / scales).nan_to_num(math.inf, math.inf).max().item()


def check_kernel(kernel: str, ops: Ops, dtype: torch.dtype) -> KernelCheck:
    """Compare a kernel of `ops` with the reference, on inputs that `dtype` holds exactly.

    An error of the reference, of memory or of the file system is no fault of the kernel's, and is raised.
    """
    reference = ReferenceOps(ops.config, ops.device, torch.float32)
    ours, worst = CASES[kernel](Inputs(ops, dtype)), 0.0
    in_integers = (_IN_INT8 if ops.is_int8 else _IN_16_BITS).get(kernel, 0)
    tolerance = max(TOLERANCES[dtype] * _ROUNDINGS.get(kernel, 1), in_integers)
    for expected in CASES[kernel](Inputs(reference, dtype)):
        try:
            # This runs first: the reference's freed memory would hold the right values for unwritten outputs.
            found = next(ours)()
            wait_for(ops.device)
        except (torch.OutOfMemoryError, MemoryError, OSError):
            raise
        except Exception as error:  # compilers, drivers and torch share no narrower base
            if "out of memory" in str(error):  # as the driver reports it, outside torch's allocator
                raise torch.OutOfMemoryError(str(error)) from error
            return KernelCheck(kernel, "fails", cause=f"it does not compile or run ({one_line(error)})")
        worst = max(worst, *(distance(*pair) for pair in zip(found, expected(), strict=True)))
        if not math.isfinite(worst):
            cause = "its result is not finite, or has another shape"
            return KernelCheck(kernel, "disagrees", None, tolerance, cause)
        if worst > tolerance:
            cause = f"it differs from the reference by {worst:.2g}, where rounding explains {tolerance:.2g}"
            return KernelCheck(kernel, "disagrees", worst, tolerance, cause)
    return KernelCheck(kernel, "agrees", worst, tolerance)


def wait_for(device: torch.device) -> None:
    """Wait for a GPU's queued work, and so raise any error that it met."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
