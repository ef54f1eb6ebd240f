"""A guard against a race in MKL, which computes torch's elementwise functions on x86."""

import torch

_FUNCTIONS = (torch.cos, torch.sin, torch.exp, torch.log, torch.sqrt, torch.tanh, torch.erf)


def settle_vector_math() -> None:
    """Call each function on one thread, before any call on several.

    MKL picks its kernel in the first call. A second thread in that call may get one that is good to only
    four digits (https://github.com/pytorch/pytorch/issues/188792).
    """
    for dtype in (torch.float32, torch.float64):
        one = torch.ones(1, dtype=dtype, device="cpu")
        for function in _FUNCTIONS:
            function(one)
