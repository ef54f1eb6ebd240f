import zlib

import numpy as np
import pytest
from speakers import make_speaker, skip_charts

import icl_engine as icl
from icl_engine.tasks.demonstrations.retrieval import Retriever


@pytest.fixture
def no_charts(monkeypatch):
    skip_charts(monkeypatch)


@pytest.fixture(scope="session")
def engine(tmp_path_factory):
    return icl.Engine.load(make_speaker(tmp_path_factory.mktemp("speaker")), "cpu")


@pytest.fixture
def hashed_embeddings(monkeypatch):
    def encode(_, texts):
        vectors = np.stack(
            [np.random.default_rng(zlib.crc32(x.lower().encode())).normal(size=4) for x in texts]
        )
        return (vectors / np.linalg.norm(vectors, axis=1, keepdims=True)).astype(np.float32)

    monkeypatch.setattr(Retriever, "_encode", encode)
    monkeypatch.setattr(Retriever, "digest", None)
