import os
from functools import cache
from pathlib import Path

import pytest
from checkpoints import SMOL, load_reference, make_checkpoint

import icl_engine as icl

pytest_plugins = ["devices"]


@pytest.fixture
def own_calibrations(tmp_path_factory, monkeypatch):
    """A cached calibration would outlive a test's stand-in for the model."""
    folder = cache(lambda: tmp_path_factory.mktemp("confidence"))
    monkeypatch.setattr("icl_engine.predict.confidence.cache_file", lambda _, name: folder() / name)


@pytest.fixture
def publishers_files():
    if not os.environ.get("ICL_ENGINE_DATA"):
        pytest.skip("ICL_ENGINE_DATA does not name a folder of the publishers' files")
    return Path(os.environ["ICL_ENGINE_DATA"])


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a small random Llama with a ChatML tokenizer."""
    return make_checkpoint(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def tiny_engine(tiny):
    return icl.Engine.load(tiny, device="cpu")


@pytest.fixture(autouse=True)
def cold_engines(request):
    """No test gets the prefixes that an earlier one left in an engine that they share."""
    for name in {"tiny_engine", "smol_engine", "engine"} & set(request.fixturenames):
        if isinstance(engine := request.getfixturevalue(name), icl.Engine):
            engine.forget()


@pytest.fixture(scope="session")
def tiny_reference(tiny):
    return load_reference(tiny)


@pytest.fixture(scope="session")
def smol_engine():
    return icl.Engine.load(SMOL, device="cpu")


@pytest.fixture(scope="session")
def smol_reference():
    return load_reference(SMOL)


@pytest.fixture
def no_hub(monkeypatch):
    """For a test that stands in for `snapshot_download`."""
    # Not the Hub's own function: a library that is first imported in the test would keep the stand-in.
    monkeypatch.setattr("icl_engine.model.checkpoint.folder._commit_of", lambda _, revision: revision)


@pytest.fixture
def only_our_benchmarks(monkeypatch):
    """Reading the harness's own thousands of task files takes seconds."""
    from lm_eval.tasks import TaskManager

    original = TaskManager.__init__
    monkeypatch.setattr(
        TaskManager, "__init__", lambda self, **given: original(self, **given | {"include_defaults": False})
    )
