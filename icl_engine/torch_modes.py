"""Computing the same way inside a caller's `torch.inference_mode()` or `torch.autocast()` as outside."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch


@contextmanager
def own_modes() -> Iterator[None]:
    """No inference mode and no autocast.

    A buffer made in inference mode could not be written in a later call, and autocast would round the products.
    """
    gradients = torch.is_grad_enabled()  # leaving inference mode would turn them on
    with torch.inference_mode(False), torch.set_grad_enabled(gradients), ExitStack() as stack:
        for kind in ("cpu", "cuda"):
            if torch.is_autocast_enabled(kind):
                stack.enter_context(torch.autocast(kind, enabled=False))
        yield
