"""Which code computes. Work is stored under it, so that none outlives the code that did it."""

from functools import cache

import icl_engine
from icl_engine.digests import ENGINE_SOURCE, package_digest


@cache
def _source_digest() -> str:
    return package_digest([*ENGINE_SOURCE, "scoring/**/*.py", "execution/**/*.py", "methods/**/*.py"])


def code_version() -> str:
    """The release, and a digest that tells an edited copy of it apart."""
    return f"{icl_engine.__version__}+{_source_digest()}"
