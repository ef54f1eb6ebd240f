"""A compiled inference engine for studying in-context learning."""

import lazy_loader

__version__ = "0.9.0"

# The names in __init__.pyi are imported on first use, so that `--help` and reading responses never wait for torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
