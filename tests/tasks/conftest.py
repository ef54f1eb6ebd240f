import os
from pathlib import Path

import pytest

from icl_engine import load_task


@pytest.fixture
def publishers_files():
    if not os.environ.get("ICL_ENGINE_DATA"):
        pytest.skip("ICL_ENGINE_DATA does not name a folder of the publishers' files")
    return Path(os.environ["ICL_ENGINE_DATA"])


@pytest.fixture
def write(tmp_path):
    def write_file(name, content):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write_file


@pytest.fixture(scope="session")
def sample():
    return load_task("sample")
