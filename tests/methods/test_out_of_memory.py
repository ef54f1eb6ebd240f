"""Wherever scoring runs out of the device's memory, the error names that."""

import pytest
import torch
from speakers import chat
from torch.overrides import TorchFunctionMode

import icl_engine as icl

CHATS = [chat(text, "good", "yes") for text in ("the film", "it is bad")]


class Full(TorchFunctionMode):
    """Fails the call of that number, among those of a kind."""

    def __init__(self, is_of_kind, failing):
        super().__init__()
        self.is_of_kind, self.failing, self.calls = is_of_kind, failing, 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if self.is_of_kind(function, kwargs or {}):
            self.calls += 1
            if self.calls == self.failing:
                raise torch.OutOfMemoryError("CUDA out of memory")
        return function(*args, **kwargs or {})


KINDS = {
    "a new total": lambda function, options: (
        function is torch.zeros_like or (function is torch.zeros and "device" in options)
    ),
    "adding to it": lambda function, _: function is torch.Tensor.add_,
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "given",
    [{}, {"statistic": "abs-sum"}, {"method": "lape"}, {"method": "attribution", "answers": ["yes", "no"]}],
    ids=["variance", "abs-sum", "lape", "attribution"],
)
def test_it_is_an_error_that_names_the_cause(tiny, given, kind):
    engine = icl.Engine.load(tiny, "cpu", backend="reference")
    with Full(KINDS[kind], None) as counted:
        icl.neuron_scores(engine, CHATS, **given)
    for failing in (1, counted.calls):
        with pytest.raises(icl.Error, match="ran out of memory on cpu"), Full(KINDS[kind], failing):
            icl.neuron_scores(engine, CHATS, **given)
        assert torch.is_grad_enabled()
