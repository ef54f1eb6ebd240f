"""The benchmark's use of vLLM, against a stand-in for the library."""

import importlib
import sys
import weakref
from contextlib import nullcontext
from types import SimpleNamespace

import pytest


@pytest.mark.parametrize("failing", [None, "the workload", "the shutdown"])
def test_vllm_is_stopped_and_then_its_memory_is_freed(monkeypatch, failing):
    events, servers = [], weakref.WeakSet()

    def step(name):
        events.append(name)
        if name == failing:
            raise RuntimeError(name)

    class Server:
        def __init__(self, model, **options):
            self.llm_engine = SimpleNamespace(
                engine_core=SimpleNamespace(shutdown=lambda: step("the shutdown"))
            )
            servers.add(self)

    cleaning = SimpleNamespace(cleanup_dist_env_and_memory=lambda: step(f"cleaning with {len(servers)} held"))
    monkeypatch.setitem(sys.modules, "vllm", SimpleNamespace(LLM=Server))
    monkeypatch.setitem(sys.modules, "vllm.distributed", cleaning)
    engine = SimpleNamespace(name="some/model", dtype="bfloat16", end_tokens=[2])
    work = SimpleNamespace(engine=engine, mask=None, prompts=[[1]], max_new_tokens=1)
    outcome = pytest.raises(RuntimeError, match=failing) if failing else nullcontext()
    with outcome, importlib.import_module("peers").vllm(work) as peer:
        assert peer.server in servers
        step("the workload")
    assert events == ["the workload", "the shutdown", "cleaning with 0 held"]
