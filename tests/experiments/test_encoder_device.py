"""Embeddings are made and searched on the device that was asked for."""

import numpy as np
import pytest
from scripted import numbered_task

import icl_engine as icl
from icl_engine.cli.main import main
from icl_engine.tasks.demonstrations.retrieval import Retriever

pytestmark = [
    pytest.mark.usefixtures("no_charts", "own_calibrations"),
    pytest.mark.filterwarnings("ignore:Only . training rows"),
]
TASK = numbered_task(["yes", "no"], 8, 2)


@pytest.fixture
def devices(monkeypatch):
    used = set()

    def embed(retriever, texts):
        used.add(retriever.device)
        return np.eye(4, dtype="float32")[[sum(text.encode()) % 4 for text in texts]]

    monkeypatch.setattr(Retriever, "embed", embed)
    monkeypatch.setattr(Retriever, "embed_queries", embed)
    return used


def test_compare_and_predict_use_the_engines(engine, devices):
    run = icl.compare(engine, TASK, settings="icl", demos="retrieval", shots=1, seeds=0)
    assert devices == {"cpu"}
    devices.clear()
    run.predict(["a text"], run.data["results"][-1]["condition"], model=engine)
    assert devices == {"cpu"}


def test_amplify_uses_the_engines_and_a_prediction_with_no_model_the_flags(engine, devices, tmp_path):
    icl.amplify(engine, TASK, shots=1, out=tmp_path / "run")
    assert devices == {"cpu"}
    devices.clear()
    (table := tmp_path / "new.csv").write_text("text\na text\n")
    flags = ["--condition", "embeddings", "--input", "text", "--device", "cuda:1"]
    assert main(["predict", str(tmp_path / "run"), str(table), *flags]) == 0
    assert devices == {"cuda:1"}
