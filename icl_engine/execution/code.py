"""Which code computes. Work is stored under it, so that none outlives the code that did it."""

import hashlib
from collections.abc import Iterable
from functools import cache
from pathlib import Path

import icl_engine

PACKAGE = Path(icl_engine.__file__).parent
_COMPUTING = ("analysis", "execution", "kernels", "model", "neurons", "runtime")


def _digest(paths: Iterable[Path]) -> str:
    return hashlib.sha256(b"\0".join(path.read_bytes() for path in sorted(paths))).hexdigest()[:12]


@cache
def _source_digest() -> str:
    return _digest(path for name in _COMPUTING for path in (PACKAGE / name).glob("*.py"))


@cache
def build_digest() -> str:
    """Of the compiled module, which differs between machines that have the same source."""
    return _digest(PACKAGE.glob("_native*"))


def code_version() -> str:
    """The release, and a digest that tells an edited copy of it apart."""
    return f"{icl_engine.__version__}+{_source_digest()}"
