"""Build, test and benchmark the GPU path with no network, and write the results as JSON.

    python bench/gpu.py --out gpu.json
    python bench/gpu.py --rehearse      # a tiny model in Triton's interpreter: it checks this script alone

The status is 1 if the build, a test or a comparison of outputs fails. A missed target is only reported.
"""

import argparse
import gc
import json
import os
import subprocess
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
FORMAT_VERSION = 1
STEPS, SHAPES = ("build", "test", "measure"), ("llama-2-7b", "mistral-7b")
TEST_SECONDS, NO_TESTS_SELECTED = 240, 5

Row = dict[str, Any]


def run_command(name: str, command: list[Any], passing: tuple[int, ...] = (0,), **options: Any) -> Row:
    try:
        done = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, **options)
        output, passed = done.stdout, done.returncode in passing
    except subprocess.TimeoutExpired as expired:
        output, passed = (expired.output or b"") + b"\nout of time", False
    text = output.decode(errors="replace").strip()
    return {"name": name, "note": text.rpartition("\n")[2]} | ({} if passed else {"error": text})


def build() -> Iterator[Row]:
    """Build the native module into the source tree as setup.py does, with no need of a package index."""
    import pybind11

    options = [f"-DCMAKE_LIBRARY_OUTPUT_DIRECTORY={ROOT / 'icl_engine'}", "-DCMAKE_BUILD_TYPE=Release"]
    options += [f"-DPython_EXECUTABLE={sys.executable}", f"-Dpybind11_DIR={pybind11.get_cmake_dir()}"]
    with TemporaryDirectory() as folder:
        yield run_command("configure", ["cmake", "-GNinja", "-S.", "-B", folder, *options])
        yield run_command("compile", ["cmake", "--build", folder])


def test(rehearse: bool) -> Iterator[Row]:
    """Run `pytest -m gpu` on several files at once, since compiling kernels takes most of the time."""
    import torch

    files = sorted(path for name in ("gpu", "kernels") for path in (ROOT / "tests" / name).glob("test_*.py"))
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-m",
        "gpu",
        "-q",
        "--tb=short",
        *(["--collect-only"] if rehearse else []),
    ]
    env = os.environ | {"ICL_ENGINE_REQUIRE_GPU": "1", "OMP_NUM_THREADS": "1"}
    deadline = time.monotonic() + TEST_SECONDS

    def run(file: Path) -> Row:
        left = max(deadline - time.monotonic(), 1)
        return run_command(file.name, [*command, file], (0, NO_TESTS_SELECTED), env=env, timeout=left)

    room = 1 if rehearse else torch.cuda.get_device_properties(0).total_memory // 10**10
    with ThreadPoolExecutor(max(1, min(room, os.cpu_count() or 1))) as pool:
        yield from pool.map(run, files)


def describe_machine(rehearse: bool) -> Row:
    import torch
    import transformers
    import triton

    import icl_engine

    versions = {
        module.__name__: str(module.__version__) for module in (icl_engine, torch, triton, transformers)
    }
    return {"device": "interpreter" if rehearse else torch.cuda.get_device_name(0), "versions": versions}


def measurements(shapes: list[str], rehearse: bool) -> Iterator[tuple[str, Callable[[], Iterator[Row]]]]:
    import gpu_kernels
    import gpu_model
    from gpu_timing import Machine

    machine = Machine(rehearse)
    yield "card", machine.ceilings
    for shape in ["tiny"] if rehearse else shapes:
        for measure in (
            gpu_kernels.ffn,
            gpu_kernels.tape,
            gpu_kernels.variance,
            gpu_model.scoring,
            gpu_model.against_transformers,
        ):
            yield shape, partial(measure, machine, shape)


def show(row: Row) -> str:
    if "error" in row:
        outcome = "FAILED: " + row["error"].rpartition("\n")[2]
    elif "target" in row:
        outcome = (
            f"{row['value']:.3f}  target {row['target']}"
            + {True: ": met", False: ": MISSED", None: ""}[row["met"]]
        )
    else:
        outcome = row["note"]
    return f"{row['part']:<11}{row['name']:<50}{outcome}"


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--out", type=Path, default=ROOT / "runs/gpu.json")
    parser.add_argument("--steps", nargs="+", choices=STEPS, help="default: all, or in a rehearsal measure")
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--rehearse", action="store_true", help="with no GPU; its figures mean nothing")
    args, started = parser.parse_args(argv), time.monotonic()
    steps = args.steps or (["measure"] if args.rehearse else STEPS)
    os.environ |= {"TRITON_INTERPRET": str(int(args.rehearse)), "HF_HUB_OFFLINE": "1"}
    sys.path[:0] = [str(ROOT), str(ROOT / "tests")]

    import torch

    from icl_engine.files import write_file

    if not args.rehearse and not torch.cuda.is_available():
        parser.error("torch sees no CUDA GPU; --rehearse needs none")
    rows: list[Row] = []
    header = {"format_version": FORMAT_VERSION, "rehearsal": args.rehearse} | describe_machine(args.rehearse)

    def record(part: str, produce: Callable[[], Iterator[Row]]) -> None:
        """A failure costs its own rows alone, and the file is whole after every row."""

        def add(row: Row) -> None:
            rows.append({"part": part, "at_second": round(time.monotonic() - started)} | row)
            write_file(args.out, json.dumps(header | {"rows": rows}, indent=1))
            print(row.get("error") or show(rows[-1]), file=sys.stderr, flush=True)

        try:
            for row in produce():
                add(row)
        except Exception:
            add({"name": getattr(produce, "func", produce).__name__, "error": traceback.format_exc().strip()})
        gc.collect()  # a model that is done with must leave the card
        torch.cuda.empty_cache()

    if "build" in steps:
        record("build", build)
    if "test" in steps:
        record("test", partial(test, args.rehearse))
    for part, measure in measurements(args.shapes, args.rehearse) if "measure" in steps else ():
        record(part, measure)
    print(header["device"], *map(show, rows), f"Wrote {args.out}", sep="\n")
    return int(any("error" in row for row in rows))


if __name__ == "__main__":
    sys.exit(main())
