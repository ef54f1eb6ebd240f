"""What kind of GPU a device is, and whether the Triton kernels can run on it."""

import os
import shutil
import subprocess
from dataclasses import dataclass
from importlib import import_module
from typing import Self

import torch
from packaging.version import Version

from icl_engine.errors import one_line

LEAST_CAPABILITY, LEAST_TRITON = (8, 0), "3.6"


@dataclass(frozen=True)
class Card:
    name: str
    capability: tuple[int, int]  # ROCm gives one too, which has another meaning
    is_rocm: bool

    @classmethod
    def of(cls, device: torch.device) -> Self:
        name, capability = torch.cuda.get_device_name(device), torch.cuda.get_device_capability(device)
        return cls(name, capability, torch.version.hip is not None)

    @property
    def has_bfloat16(self) -> bool:
        return self.is_rocm or self.capability >= LEAST_CAPABILITY

    def why_no_triton(self) -> str | None:
        """Return why the `cuda` backend cannot run on this card, or None if it can."""
        if self.is_rocm:
            return f"{self.name} runs on ROCm, and the Triton kernels are written for NVIDIA's cards"
        if self.capability < LEAST_CAPABILITY:
            has, needs = ("{}.{}".format(*each) for each in (self.capability, LEAST_CAPABILITY))
            return f"{self.name} has compute capability {has}, and the Triton kernels need {needs}"
        return _why_triton_cannot_launch()


def _why_triton_cannot_launch() -> str | None:
    if (version := triton_version()) is None:
        return "Triton is not installed, or cannot be imported"
    if Version(version).release < Version(LEAST_TRITON).release:
        return f"Triton is {version}, and the kernels need {LEAST_TRITON} or newer"
    if not any(map(shutil.which, [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"])):
        return "Triton needs a C compiler for its launcher, and none is on the PATH or named by CC"
    try:
        import_module("triton").runtime.driver.active.get_current_target()  # builds Triton's own C module
        import_module("icl_engine.model.backends.cuda")
    except Exception as error:  # the compiler, the linker and the driver share no narrower base
        return f"Triton cannot start ({one_line(error)})"
    return None


def triton_version() -> str | None:
    try:
        return import_module("triton").__version__
    except Exception:  # a broken install fails in many ways
        return None


def driver_version() -> str | None:
    """Return the release of NVIDIA's driver or of ROCm, or None if `nvidia-smi` does not give it."""
    if torch.version.hip:
        return f"ROCm {torch.version.hip}"
    command = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    try:
        listed = subprocess.run(command, capture_output=True, text=True, check=True, timeout=30).stdout
    except (OSError, subprocess.SubprocessError):
        return None
    return next(iter(listed.split()), None)
