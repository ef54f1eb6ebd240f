"""The search over p and alpha."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, product
from typing import NamedTuple

import numpy as np
from torch import Tensor

from icl_engine.arguments import check_choice, check_count
from icl_engine.errors import ArgumentError, MaskError
from icl_engine.methods.search.searches import SEARCHES, loss_bound
from icl_engine.methods.search.trials import Trials
from icl_engine.runtime.interventions.mask import check_cell
from icl_engine.runtime.runner import Runner
from icl_engine.runtime.sampling import Decoding
from icl_engine.runtime.targets import Answers, accepted
from icl_engine.scoring.limits import fitting_limit, longest_answer
from icl_engine.tokenizer.prompt_tokens import Prompt


class Cell(NamedTuple):
    p: float
    alpha: float
    accuracy: float | None  # None where the search dropped the cell early


@dataclass(frozen=True)
class Grid:
    best: Cell | None  # the first with the highest accuracy; None if every cell scores 0
    cells: list[Cell]  # p outermost
    loss_bound: float  # how much accuracy "race" may have lost against "full"; 0 for the other searches
    trials: int  # pairs of a cell and a prompt that were run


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
    wanted = accepted(answers, count)
    if max_new_tokens is None:
        max_new_tokens = fitting_limit(longest_answer(chain(*wanted), engine.tokenizer.count))
    check_count("max_new_tokens", max_new_tokens)
    trials = Trials(runner, tokenised, wanted, ranked, cells, Decoding(max_new_tokens, stop=stops))
    SEARCHES[search](trials, len(alphas))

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
    )
