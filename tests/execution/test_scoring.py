"""Variance scores in a session: resumed with other memory, and on workers that send little."""

import pickle
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
from speakers import chat, sentences

import icl_engine as icl
from icl_engine.execution import partials
from icl_engine.execution.local.session import EngineSession
from icl_engine.execution.progress import Progress
from icl_engine.execution.store import open_store
from icl_engine.methods import scores, variance
from icl_engine.methods.catalog import METHODS
from icl_engine.runtime import memory

CHATS = [chat(text) for text in sentences(8)]
SHARDS, LAYERS = 4, 3
MEAN_BYTES, SCORE_BYTES = 106 * 72 * 4, 106 * 4


class Machine:
    """Has room for some layers' means, and records the layers of each pass over a shard."""

    def __init__(self, monkeypatch):
        self.room, self.stop_after, self.passes = LAYERS, None, []
        gradients = variance.weight_gradients

        def recorded(engine, targets, layers, weight):
            if len(self.passes) == self.stop_after:
                self.stop_after = None
                raise KeyboardInterrupt
            self.passes.append(list(layers))
            return gradients(engine, targets, layers, weight)

        monkeypatch.setattr(variance, "weight_gradients", recorded)
        monkeypatch.setattr(memory, "working_bytes", lambda _: self.room * MEAN_BYTES // 2)


class Wire:
    """Stands in for Ray's workers. Each has a cache of its own, and all that they return is counted."""

    def __init__(self, engine, workers, folder, monkeypatch):
        self.engine, self.device, self.checked_backend = engine, "cpu", engine.checked_backend
        self.workers, self.folder, self.monkeypatch, self.returned = workers, folder, monkeypatch, 0

    def count(self):
        return self.workers

    def execute_one_each(self, jobs):
        assert len(jobs) == self.workers
        for place, job in enumerate(jobs):
            self.monkeypatch.setenv("XDG_CACHE_HOME", str(self.folder / f"worker-{place}"))
            sent = pickle.dumps(pickle.loads(pickle.dumps(job))(self.engine))
            self.returned += len(sent)
            yield pickle.loads(sent)


@pytest.fixture
def machine(expected, monkeypatch):
    monkeypatch.setattr(scores, "SHARD_PROMPTS", len(CHATS) // SHARDS)
    monkeypatch.setattr(partials, "SAVE_SECONDS", 0)
    monkeypatch.setattr(partials, "time", SimpleNamespace(monotonic=lambda: 0))
    return Machine(monkeypatch)


@pytest.fixture(scope="module")
def tiny_engine(tiny):
    """With float32 products. In 16 bits, a last bit that depends on the shards can round a value the other way."""
    engine = icl.Engine.load(tiny, "cpu")
    ops = engine.ops
    ops.linear_backward16, ops.update_variance16 = ops.linear_backward, ops.update_variance
    return engine


@pytest.fixture(scope="module")
def expected(tiny_engine):
    return icl.neuron_scores(tiny_engine, CHATS)


@pytest.fixture
def run(tiny_engine, machine, expected, tmp_path):
    """Gives the passes that it made. Unless it is stopped, its scores are right and it leaves no running sum."""

    def run(room=LAYERS, stop_after=None, workers=None):
        machine.room, machine.stop_after, machine.passes = room, stop_after, []
        stopping = nullcontext() if stop_after is None else pytest.raises(KeyboardInterrupt)
        with stopping, open_store(tmp_path / "run") as store:
            session = EngineSession(tiny_engine, store, Progress(False), workers)
            found = scores.score(session, METHODS["final-word"], scores.ScoringInputs(CHATS))
            torch.testing.assert_close(found, expected, rtol=1e-4, atol=0)
            assert not list(tmp_path.rglob("*partial-*"))
        return machine.passes

    return run


def test_a_run_goes_on_in_less_memory_from_where_it_stopped(run):
    assert run(stop_after=3) == [[0, 1, 2]] * 3
    assert run(room=1) == [[0], [1], [2]]
    assert run(room=2) == []


def test_finished_layers_are_kept_whatever_the_groups(run):
    assert run(room=1, stop_after=SHARDS + 1) == [[0]] * SHARDS + [[1]]
    assert run() == [[2]] + [[1, 2]] * (SHARDS - 1)


@pytest.mark.parametrize("kept", [0, 20, -1])
def test_a_cut_running_sum_starts_again_alone(run, tmp_path, kept):
    run(stop_after=2)
    (path,) = tmp_path.glob("run/partial-*-1.safetensors")
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.warns(UserWarning, match="damaged"):
        assert run() == [[1]] * 2 + [[0, 1, 2]] * 2


def test_a_layer_that_is_ahead_takes_no_prompt_twice(run, tmp_path):
    run(stop_after=2)
    for layer in (0, 2):
        next(tmp_path.glob(f"run/partial-*-{layer}.safetensors")).unlink()
    assert len(run()) == SHARDS


@pytest.mark.parametrize(
    ("workers", "room", "groups"),
    [(1, 3, [[0, 1, 2]]), (2, 3, [[0, 1], [2]]), (2, 1, [[0], [2], [1]]), (8, 3, [[0], [1], [2]])],
)
def test_workers_return_scores_alone(run, tiny_engine, tmp_path, monkeypatch, workers, room, groups):
    wire = Wire(tiny_engine, workers, tmp_path, monkeypatch)
    assert run(room, workers=wire) == [group for group in groups for _ in range(SHARDS)]
    assert LAYERS * SCORE_BYTES < wire.returned < LAYERS * (SCORE_BYTES + 512) < MEAN_BYTES / 10


def test_a_worker_goes_on_from_its_own_disk(run, tiny_engine, tmp_path, monkeypatch):
    wire = Wire(tiny_engine, 2, tmp_path, monkeypatch)
    run(stop_after=SHARDS + 3, workers=wire)
    assert not list(tmp_path.glob("run/partial-*"))
    assert run(workers=wire) == [[2]]


def test_a_worker_needs_no_cache(run, tiny_engine, tmp_path, monkeypatch):
    (tmp_path / "worker-0").write_text("not a folder")
    assert len(run(workers=Wire(tiny_engine, 1, tmp_path, monkeypatch))) == SHARDS
