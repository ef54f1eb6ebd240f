import pytest
from speakers import make_speaker, skip_charts

import icl_engine as icl


@pytest.fixture
def no_charts(monkeypatch):
    skip_charts(monkeypatch)


@pytest.fixture(scope="session")
def engine(tmp_path_factory):
    return icl.Engine.load(make_speaker(tmp_path_factory.mktemp("speaker")), "cpu")
