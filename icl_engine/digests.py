"""Digests of this installation's code, under which whatever it computed is remembered."""

import hashlib
from collections.abc import Iterable
from functools import cache
from pathlib import Path

PACKAGE = Path(__file__).parent
ENGINE_SOURCE = ("kernels/**/*.py", "model/**/*.py", "tokenizer/**/*.py", "runtime/**/*.py", "torch_modes.py")


def package_digest(patterns: Iterable[str]) -> str:
    """A digest of the package's files that match any of the patterns."""
    paths = sorted(path for pattern in patterns for path in PACKAGE.glob(pattern))
    return hashlib.sha256(b"\0".join(path.read_bytes() for path in paths)).hexdigest()[:12]


@cache
def build_digest() -> str:
    """A digest of the compiled module, which differs between machines that have the same source."""
    return package_digest(["_native*"])
