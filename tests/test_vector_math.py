"""The race strikes a few processes in a hundred, so these check the order of calls that rules it out."""

import torch
from speakers import chat, sentences
from torch.utils._python_dispatch import TorchDispatchMode

import icl_engine as icl
from icl_engine.runtime.targets import answer_targets, gain_gradient
from icl_engine.tasks.demonstrations.retrieval import Retriever

# From ATen/cpu/vml.h
THROUGH_MKL = {
    *("acos", "asin", "atan", "cos", "erf", "erfc", "erfinv", "exp"),
    *("log", "log10", "log2", "sin", "sqrt", "tan", "tanh", "trunc"),
}


class FirstCalls(TorchDispatchMode):
    """The number of elements in each function's first call, by name and type."""

    def __init__(self):
        super().__init__()
        self.sizes = {}

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        name = function.overloadpacket.__name__.rstrip("_")
        if name in THROUGH_MKL:
            self.sizes.setdefault((name, args[0].dtype), args[0].numel())
        return function(*args, **(kwargs or {}))


def test_an_engine_calls_each_function_on_one_element_first(tiny):
    chats = [chat(text) for text in sentences(3)]
    with FirstCalls() as calls:
        engine = icl.Engine.load(tiny, device="cpu")
        engine.generate(chats, max_new_tokens=2, temperature=1.0)
        gain_gradient(engine, answer_targets(engine, chats, ["yes"] * 3))
    assert ("cos", torch.float32) in calls.sizes
    assert set(calls.sizes.values()) == {1}, calls.sizes


def test_an_encoder_does_too(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    with FirstCalls() as calls:
        Retriever("sentence-transformers/all-MiniLM-L6-v2", "cpu").embed(["a text"])
    assert set(calls.sizes.values()) == {1}, calls.sizes
