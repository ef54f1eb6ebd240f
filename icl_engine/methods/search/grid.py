"""The search of a grid of masks, for `amplify` and for a caller's own prompts and scores."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain, product
from typing import NamedTuple

import numpy as np
from torch import Tensor

from icl_engine.arguments import check_choice, check_count
from icl_engine.errors import ArgumentError, MaskError, ModelError, Notice
from icl_engine.files import PathLike
from icl_engine.methods.catalog import PAPER_GRID
from icl_engine.methods.search.screening import ScreenedTrials
from icl_engine.methods.search.screening_jobs import plan_screening
from icl_engine.methods.search.searches import SEARCHES, loss_bound
from icl_engine.methods.search.trials import Trials
from icl_engine.runtime.engine import Engine
from icl_engine.runtime.interventions.mask import Layers, check_cell, per_neuron, ranks, tie_at_cut
from icl_engine.runtime.runner import Job, Runner
from icl_engine.runtime.sampling import Decoding
from icl_engine.runtime.targets import Answers, accepted
from icl_engine.scoring.limits import fitting_limit, longest_answer
from icl_engine.tokenizer.prompt_tokens import Prompt
from icl_engine.tokenizer.stops import Stop, checked_stops


class Cell(NamedTuple):
    """One mask of a grid search, with its score.

    p: the share of neurons that are amplified
    alpha: the gain of those neurons
    accuracy: the share of prompts that were answered rightly, or None if the search dropped the cell early
    """

    p: float
    alpha: float
    accuracy: float | None


@dataclass(frozen=True)
class Grid:
    best: Cell | None  # the first cell with the highest accuracy, or None if every cell scores 0
    cells: list[Cell]  # in the order of p, then of alpha
    loss_bound: float  # how much accuracy "race" may have lost against "full"; 0 for the other searches
    trials: int  # how many pairs of a cell and a prompt were run
    rechecked: int = 0  # how many of them a screened search computed again in float32
    screened: bool = False


def grid_cells(ps: Sequence[float], alphas: Sequence[float]) -> list[tuple[float, float]]:
    try:
        cells = [(float(p), float(alpha)) for p, alpha in product(ps, alphas)]
    except (TypeError, ValueError) as error:
        raise ArgumentError(f"ps and alphas must be lists of numbers: {error}") from error
    if not cells:
        raise ArgumentError("the grid is empty: it needs at least one p and one alpha")
    for cell in cells:
        check_cell(*cell)
    return cells


def search_grid(
    runner: Runner,
    prompts: Sequence[Prompt],
    answers: Answers,
    ranked: Tensor,
    ps: Sequence[float],
    alphas: Sequence[float],
    search: str,
    max_new_tokens: int | None,
    stops: tuple[str, ...] = (),
    screen: bool | None = None,
) -> Grid:
    engine = runner.engine
    check_choice("search", search, SEARCHES)
    if list(ranked.shape) != (shape := [engine.config.layers, engine.config.neurons]):
        raise MaskError(
            f"the scores are {list(ranked.shape)}, and {engine.name} has {shape} layers and neurons"
        )
    if not (tokenised := engine.tokenise(prompts)):
        raise ArgumentError("a search needs at least one prompt")
    count, cells = len(tokenised), grid_cells(ps, alphas)
    accepted_answers = accepted(answers, count)
    if max_new_tokens is None:
        max_new_tokens = fitting_limit(longest_answer(chain(*accepted_answers), engine.tokenizer.count))
    check_count("max_new_tokens", max_new_tokens)
    decoding = Decoding(max_new_tokens, stop=stops)
    work = runner, tokenised, accepted_answers, ranked, cells, len(alphas), decoding
    times = _screening_times(runner, search, screen)
    trials = Trials(*work) if times is None else ScreenedTrials(*work, times)
    trials.search(SEARCHES[search])

    right = np.where(trials.untried == 0, trials.right, -1)
    scored = [
        Cell(*cell, None if hits < 0 else hits / count)
        for cell, hits in zip(cells, right.tolist(), strict=True)
    ]
    winner = int(right.argmax())
    return Grid(
        best=scored[winner] if right[winner] > 0 else None,
        cells=scored,
        loss_bound=loss_bound(trials, winner) if search == "race" else 0.0,
        trials=int(trials.outcomes.size - trials.untried.sum()),
        rechecked=trials.rechecked,
        screened=times is not None,
    )


def _screening_times(runner: Runner, search: str, screen: bool | None) -> dict[str, float] | None:
    """Return the types to screen in, as `ScreenedTrials` takes them, or None if the search is not screened."""
    check_screen(screen, runner)
    if not (search == "race" and runner.backend == "cpu-native" if screen is None else screen):
        return None
    if (times := runner.ask(Job(plan_screening, ()))) is None:
        cause = f"screening needs the weights of {runner.engine.name} in float32 too, and they do not fit the memory"
        if screen:
            raise ModelError(cause)
        warnings.warn(f"The race is not screened: {cause}.", Notice, stacklevel=1)
    return times


def check_screen(screen: bool | None, runner: Runner) -> None:
    if screen not in (None, True, False):
        raise ArgumentError(f"screen must be True, False or None, not {screen!r}")
    if screen and runner.on_gpu:
        raise ArgumentError("screening runs only on a CPU, since it needs int8")


def grid_search(
    engine: Engine,
    prompts: Sequence[Prompt],
    answers: Answers,
    scores: Tensor,
    ps: Sequence[float] = PAPER_GRID.ps,
    alphas: Sequence[float] = PAPER_GRID.alphas,
    search: str = "exact",
    *,
    screen: bool | None = None,
    max_new_tokens: int | None = None,
    layers: Layers = None,
    stop: Stop = None,
    progress: bool = False,
    out: PathLike | None = None,
) -> Grid:
    """Find the p and alpha at which `Mask.top(scores, p, alpha, layers=layers)` has the best greedy exact match.

    engine: the model to search on
    prompts: strings, chats or lists of token ids
    answers: for each prompt, a string or a list of all the accepted strings
    scores: the neurons' scores, [layers, neurons]
    ps, alphas: the shares of neurons and the gains to try (default: the paper's grid)
    search: "full" runs every trial; "exact" finds the same cell with fewer; "race" is quickest, but may miss it
    screen: whether trials run in int8, and again in float32 near a tie (default: in a race on a CPU)
    max_new_tokens: the longest response (default: 20, or what the longest answer needs)
    layers: the layers whose neurons are ranked (default: all)
    stop: a text, or several, before the first of which a response ends
    progress: whether to show a progress bar
    out: a folder that stores finished trials, so that the same call goes on from them
    """
    scores = per_neuron(scores, "scores")
    ranked = ranks(scores, layers)
    stops = checked_stops(stop)
    with _runner(engine, progress, out) as runner:
        grid = search_grid(
            runner, prompts, answers, ranked, ps, alphas, search, max_new_tokens, stops, screen
        )
    ties = (tie_at_cut(scores, ranked, p) for p in sorted({cell.p for cell in grid.cells}))
    if tie := next(filter(None, ties), None):
        warnings.warn(tie, stacklevel=2)
    return grid


@contextmanager
def _runner(engine: Engine, progress: bool, out: PathLike | None) -> Iterator[Runner]:
    """Open a session only if it has a use, since it needs a digest of the weights, and pydantic."""
    if not progress and out is None:
        yield Runner(engine)
        return
    from icl_engine.execution.opening import open_engine_session
    from icl_engine.execution.store import open_store

    with open_store(out) as store, open_engine_session(engine, store, progress) as session:
        yield session
