"""Builds with GCC 11, with clang and for aarch64, and compares each one's kernels with the default compiler's.

The tests compare those with PyTorch. Debian's packages: g++-11 clang libomp-dev g++-aarch64-linux-gnu qemu-user.
"""

import subprocess
import sys
from collections import defaultdict
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
import pybind11

ROOT = Path(__file__).parents[2]
MODULE = {"Python_EXECUTABLE": sys.executable, "pybind11_DIR": pybind11.get_cmake_dir()}


class Build(NamedTuple):
    options: dict[str, str]
    emulator: tuple[str, ...] = ()


DEFAULT = Build({"ICL_MODULE": "OFF", "ICL_X86": "OFF"})
BUILDS = {
    "GCC 11": Build(MODULE | {"CMAKE_CXX_COMPILER": "g++-11"}),
    "clang": Build(MODULE | {"CMAKE_CXX_COMPILER": "clang++"}),
    "aarch64": Build(
        {
            "CMAKE_CXX_COMPILER": "aarch64-linux-gnu-g++",
            "CMAKE_SYSTEM_NAME": "Linux",
            "CMAKE_SYSTEM_PROCESSOR": "aarch64",
            "ICL_MODULE": "OFF",
        },
        ("qemu-aarch64", "-L", "/usr/aarch64-linux-gnu"),
    ),
}


def outputs_of(build):
    """For each table of kernels, its outputs in order, with their names."""
    options = {"CMAKE_BUILD_TYPE": "Release", "ICL_RUN_KERNELS": "ON", "ICL_CUDA": "OFF"} | build.options
    with TemporaryDirectory() as folder:
        for command in (
            [
                "cmake",
                "-GNinja",
                "-S",
                ROOT,
                "-B",
                folder,
                *(f"-D{name}={value}" for name, value in options.items()),
            ],
            ["cmake", "--build", folder],
            [*build.emulator, Path(folder, "run_kernels")],
        ):
            done = subprocess.run(command, stdout=subprocess.PIPE, text=True)
            if done.returncode:
                sys.exit(f"{done.stdout[-8000:]}\nThis failed: {command}")
    tables = defaultdict(list)
    for table, name, *values in map(str.split, done.stdout.splitlines()):
        tables[table].append((name, np.array(values, float)))
    return tables


def tolerance(table, name):
    """As a share of the largest value. An integer near a tie may round either way, and limited pairs differ."""
    if table.startswith("paired:") and name in ("linear", "gated"):
        return 2e-2
    return 2e-5 if ":" not in table else 2e-4 if name.endswith("16") else 4e-3


def main():
    default = outputs_of(DEFAULT)
    for outputs in (default["generic"], default["integer:generic"]):
        assert outputs and all(np.isfinite(values).all() and values.std() > 0 for _, values in outputs)
    for title, build in BUILDS.items():
        tables = outputs_of(build)
        assert {"generic", "integer:generic", *["integer:arm_dot"] * bool(build.emulator)} <= set(tables)
        for table, outputs in tables.items():
            expected = default["integer:generic" if ":" in table else "generic"]
            for (name, found), (_, wanted) in zip(outputs, expected, strict=True):
                most = tolerance(table, name) * np.abs(wanted).max()
                np.testing.assert_allclose(found, wanted, 0, most, err_msg=f"{title}, {table}, {name}")
        print(f"{title}: the outputs agree in {', '.join(tables)}")


if __name__ == "__main__":
    main()
