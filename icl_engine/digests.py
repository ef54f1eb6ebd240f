"""Digests of this installation's code. Work is stored under them, so that none outlives the code that did it."""

import hashlib
from collections.abc import Iterable
from functools import cache
from pathlib import Path

import icl_engine

PACKAGE = Path(__file__).parent
ENGINE_SOURCE = ("*.py", "kernels/**/*.py", "model/**/*.py", "tokenizer/**/*.py", "runtime/**/*.py")
# This must cover every module that a job's function imports. tests/execution/test_store.py checks that it does.
JOB_SOURCE = (*ENGINE_SOURCE, "scoring/**/*.py", "execution/**/*.py", "methods/**/*.py")
RUN_SOURCE = (*JOB_SOURCE, "tasks/**/*.py", "evaluation/**/*.py", "experiments/**/*.py")


def package_digest(patterns: Iterable[str]) -> str:
    """Return a digest of the package's files that match any of the glob patterns."""
    paths = sorted(path for pattern in patterns for path in PACKAGE.glob(pattern))
    return hashlib.sha256(b"\0".join(path.read_bytes() for path in paths)).hexdigest()[:12]


@cache
def build_digest() -> str:
    """Return a digest of the compiled module, which differs between machines that have the same source."""
    return package_digest(["_native*"])


@cache
def _source_digest() -> str:
    return package_digest(JOB_SOURCE)


@cache
def run_source_digest() -> str:
    """Return a digest of the source that decides a run's results, which tells two checkouts of one release apart."""
    return package_digest(RUN_SOURCE)


def code_version() -> str:
    """Return the release, with a digest of the source that tells an edited copy of it apart."""
    return f"{icl_engine.__version__}+{_source_digest()}"
