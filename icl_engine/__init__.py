"""A compiled inference engine for studying in-context learning."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from icl_engine.errors import Error

if TYPE_CHECKING:
    from icl_engine.execution.remote.model import RemoteModel
    from icl_engine.experiments.amplify.amplification import amplify
    from icl_engine.experiments.compare.comparison import compare
    from icl_engine.experiments.results import Results, load_run
    from icl_engine.methods.scores import neuron_scores
    from icl_engine.methods.search.grid import Cell
    from icl_engine.methods.search.grid_search import grid_search
    from icl_engine.predict.predictor import Prediction
    from icl_engine.runtime.engine import Completion, Engine
    from icl_engine.runtime.interventions.mask import Mask
    from icl_engine.runtime.interventions.patches import Patch
    from icl_engine.runtime.likelihood import Likelihood
    from icl_engine.scoring.decomposition import decompose
    from icl_engine.scoring.parsing.labels import Reading
    from icl_engine.tasks.loading import load_task
    from icl_engine.tasks.task import Example, Task

__version__ = "0.9.0"
__all__ = [
    "Cell",
    "Completion",
    "Engine",
    "Error",
    "Example",
    "Likelihood",
    "Mask",
    "Patch",
    "Prediction",
    "Reading",
    "RemoteModel",
    "Results",
    "Task",
    "amplify",
    "compare",
    "decompose",
    "grid_search",
    "load_run",
    "load_task",
    "neuron_scores",
]

# Imported on first use, so that `--help` and reading responses never wait for torch.
_MODULES = {
    "Cell": "methods.search.grid",
    "Completion": "runtime.engine",
    "Engine": "runtime.engine",
    "Example": "tasks.task",
    "Likelihood": "runtime.likelihood",
    "Mask": "runtime.interventions.mask",
    "Patch": "runtime.interventions.patches",
    "Prediction": "predict.predictor",
    "Reading": "scoring.parsing.labels",
    "RemoteModel": "execution.remote.model",
    "Results": "experiments.results",
    "Task": "tasks.task",
    "amplify": "experiments.amplify.amplification",
    "compare": "experiments.compare.comparison",
    "decompose": "scoring.decomposition",
    "grid_search": "methods.search.grid_search",
    "load_run": "experiments.results",
    "load_task": "tasks.loading",
    "neuron_scores": "methods.scores",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
