"""The grid search on its own, for a caller's prompts and scores."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from torch import Tensor

from icl_engine.execution.opening import open_engine_session
from icl_engine.execution.store import open_store
from icl_engine.files import PathLike
from icl_engine.methods.catalog import PAPER_GRID
from icl_engine.methods.search.grid import Grid, search_grid
from icl_engine.runtime.engine import Engine
from icl_engine.runtime.interventions.mask import Layers, per_neuron, ranks, tie_at_cut
from icl_engine.runtime.runner import Runner
from icl_engine.runtime.targets import Answers
from icl_engine.tokenizer.prompt_tokens import Prompt
from icl_engine.tokenizer.stops import Stop, checked_stops


def grid_search(
    engine: Engine,
    prompts: Sequence[Prompt],
    answers: Answers,
    scores: Tensor,
    ps: Sequence[float] = PAPER_GRID.ps,
    alphas: Sequence[float] = PAPER_GRID.alphas,
    search: str = "exact",
    *,
    max_new_tokens: int | None = None,
    layers: Layers = None,
    stop: Stop = None,
    progress: bool = False,
    out: PathLike | None = None,
) -> Grid:
    """Score `Mask.top(scores, p, alpha, layers=layers)` by greedy exact match.

    An answer is a string, or all the accepted ones. By default `max_new_tokens` is 20, or what the longest needs.
    A response ends before the first `stop` text, as in `generate`.
    Finished trials are stored in the folder `out`, and the same call goes on from them.
    """
    scores = per_neuron(scores, "scores")
    ranked = ranks(scores, layers)
    stops = checked_stops(stop)
    with _runner(engine, progress, out) as runner:
        grid = search_grid(runner, prompts, answers, ranked, ps, alphas, search, max_new_tokens, stops)
    ties = (tie_at_cut(scores, ranked, p) for p in sorted({cell.p for cell in grid.cells}))
    if tie := next(filter(None, ties), None):
        warnings.warn(tie, stacklevel=2)
    return grid


@contextmanager
def _runner(engine: Engine, progress: bool, out: PathLike | None) -> Iterator[Runner]:
    """A session's keys need a digest of the weights, so there is none unless it has a use."""
    if not progress and out is None:
        yield Runner(engine)
        return
    with open_store(out) as store, open_engine_session(engine, store, progress) as session:
        yield session
