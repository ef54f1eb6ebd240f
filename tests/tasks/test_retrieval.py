import subprocess
import sys
from pathlib import Path
from unittest.mock import MagicMock

import numpy as np
import pytest
import torch

from icl_engine import Error, Example, load_task
from icl_engine.scoring.classifier import classify
from icl_engine.tasks.demonstrations import encoder
from icl_engine.tasks.demonstrations.choosing import choose_demonstrations
from icl_engine.tasks.demonstrations.retrieval import Retriever


@pytest.fixture
def cache(tmp_path, monkeypatch):
    import huggingface_hub.constants  # noqa: F401  (settles where models are kept before the cache moves)

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache"


class Counting(Retriever):
    """Counts what reaches the encoder."""

    encoded = 0

    @property
    def _model(self):
        return self

    def encode(self, texts, **options):
        self.encoded += len(texts)
        return np.ones((len(texts), 2))


def test_the_default_encoder_finds_a_paraphrase_and_is_not_loaded_again(sample, cache):
    target = sample.train[7]
    queries = [Example(f"Honestly, {target.text.lower()}", target.answers)]
    chosen = choose_demonstrations(sample, queries, "retrieval", 3, 0, Retriever(device="cpu"))
    assert chosen[0][-1] == target
    again = Counting()
    assert choose_demonstrations(sample, queries, "retrieval", 3, 0, again) == chosen
    assert again.encoded == 0
    assert np.linalg.norm(again.embed([queries[0].text])) == pytest.approx(1, abs=1e-5)


def test_a_callers_autocast_does_not_round_the_embeddings(cache):
    retriever = Retriever(device="cpu")
    with torch.autocast("cpu"):
        inside = retriever.embed(["a film"])
    assert np.array_equal(inside, retriever._encode(["a film"]))


def test_the_cache_key_covers_the_encoder_its_files_and_the_texts(cache, write):
    def encoded(name, texts):
        retriever = Counting(name)
        retriever.embed(texts)
        return retriever.encoded

    folder = write("encoder/weights", "old").parent
    assert [encoded(folder, ["a", "b"]), encoded(folder, ["a", "b"])] == [2, 0]
    assert [encoded(folder, ["ab", ""]), encoded("some/other", ["a", "b"])] == [2, 2]
    write("encoder/weights", "trained further")
    assert encoded(folder, ["a", "b"]) == 2
    for path in cache.rglob("*.npy"):
        path.write_bytes(path.read_bytes()[:-4])
    assert [encoded(folder, ["a", "b"]), encoded(folder, ["a", "b"])] == [2, 0]


def test_a_folder_that_is_no_encoder_is_a_clear_error(cache, write):
    with pytest.raises(Error, match="cannot load the encoder"):
        Retriever(write("encoder/config.json", "{}").parent).embed(["a"])


@pytest.mark.parametrize(
    ("device", "gpu"), [("cuda:1", 1), ("cuda:0", 0), ("cuda", 2), ("auto", 2), ("cpu", None)]
)
def test_the_index_and_the_encoder_go_to_the_device_that_was_asked_for(monkeypatch, device, gpu):
    import faiss

    to_gpus, library = MagicMock(side_effect=lambda index, **_: index), MagicMock()
    monkeypatch.setattr(faiss, "get_num_gpus", lambda: 3)
    monkeypatch.setattr(faiss, "index_cpu_to_gpus_list", to_gpus)
    monkeypatch.setitem(sys.modules, "sentence_transformers", library)
    for name, value in {"is_available": True, "device_count": 3, "current_device": 2}.items():
        monkeypatch.setattr(torch.cuda, name, MagicMock(return_value=value))
    library.SentenceTransformer.return_value.encode.return_value = np.eye(2)
    retriever = Retriever(device=device, caches_queries=False)
    vectors = retriever.embed_queries(["a", "b"])
    assert retriever.nearest(vectors, vectors, 1).tolist() == [[0], [1]]
    assert [call.kwargs for call in to_gpus.call_args_list] == ([] if gpu is None else [{"gpus": [gpu]}])
    assert library.SentenceTransformer.call_args.kwargs["device"] == ("cpu" if gpu is None else f"cuda:{gpu}")


def test_an_encoder_that_runs_out_of_memory_stops_the_run(cache, monkeypatch):
    monkeypatch.setattr(Counting, "encode", MagicMock(side_effect=torch.OutOfMemoryError))
    with pytest.raises(Error, match="ran out of memory"):
        Counting().unavailable(["a"])


@pytest.mark.parametrize("order", ["faiss, torch", "torch, faiss"])
def test_faiss_and_torch_work_together_in_either_import_order(order):
    script = f"""
import {order}
from icl_engine.tasks.demonstrations.retrieval import Retriever
vectors = torch.nn.functional.normalize(torch.randn(2000, 256) @ torch.randn(256, 256))
nearest = Retriever().nearest(vectors.numpy(), vectors.numpy(), 1)[:, 0]
print(nearest.tolist() == (vectors @ vectors.T).argmax(1).tolist())
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert result.stdout == "True\n"


def test_all_of_a_long_text_counts(cache):
    task = load_task(Path(__file__).parents[2] / "examples/tickets.csv", input="text", answer="label")
    opening = "This message is confidential, and our team will answer it within two working days. " * 18
    retriever = Retriever(device="cpu")
    assert len(retriever._model.tokenizer.tokenize(opening)) > retriever._model.max_seq_length
    train, test = (retriever.embed([opening + x.text for x in rows]) for rows in (task.train, task.test))
    found = classify(train, [x.answers[0] for x in task.train], test)
    assert np.mean([label == x.answers[0] for label, x in zip(found, task.test, strict=True)]) > 0.9
    words = ["word"] * 1000
    changed = [" ".join([*words[:at], "refund", *words[at:]]) for at in range(0, 1001, 125)]
    base, *others = retriever.embed([" ".join([*words, "word"]), *changed, "!" * 999 + "?", "!" * 1000])
    assert all(np.abs(each - base).max() > 1e-3 for each in others) and not np.allclose(*others[-2:])
    short = [x.text for x in task.train]
    assert np.array_equal(retriever.embed(short), retriever._model.encode(short, normalize_embeddings=True))


def test_the_cache_follows_the_weights_behind_a_hub_id(cache, write, monkeypatch):
    def encoded(weights):
        write("snapshot/model.safetensors", weights)
        retriever = Counting("some/encoder")
        retriever.embed(["a"])
        return retriever.encoded

    monkeypatch.setattr(encoder, "_folder_of", lambda *_: write("snapshot/config.json", "{}").parent)
    assert [encoded("old"), encoded("old"), encoded("new"), encoded("old")] == [1, 0, 1, 0]
