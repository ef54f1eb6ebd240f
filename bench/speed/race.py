"""The race over the paper's 150 cells, beside transformers' full grid, of which a sample of cells is timed."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from statistics import mean

import numpy as np
from common import parser_for, save, setup_from

from icl_engine.benchmark.machine import measure, measure_cold
from icl_engine.benchmark.settings import best_settings
from icl_engine.benchmark.suite import describe
from icl_engine.benchmark.workloads import NEW_TOKENS, GridCell, disagreement
from icl_engine.methods.search.grid import Cell, grid_search
from icl_engine.runtime.interventions.mask import Mask

SAMPLE_PROMPTS = 96  # on which the peer's settings are chosen


def peer_seconds(work: GridCell, cell: Cell, limit: int) -> float:
    gains = Mask.top(work.scores, cell.p, cell.alpha).gains
    peer = measure(partial(work.baseline.generate, work.prompts, limit, gains), work.engine.device)
    if limit == NEW_TOKENS and cell.accuracy not in (None, work.accuracy(peer.output)):
        raise disagreement(f"the accuracy of {cell}")
    return peer.seconds


def main(argv: Sequence[str] | None = None) -> None:
    parser = parser_for(__doc__, prompts=256)
    parser.add_argument(
        "--loss", action="store_true", help="also find the true winner, which takes far longer"
    )
    parser.add_argument("--no-screen", dest="screen", action="store_false", default=None)
    args = parser.parse_args(argv)
    with setup_from(args) as setup:
        setup = replace(setup, task=replace(setup.task, test=(*setup.task.test, *setup.task.train)))
        engine, work = setup.engine, GridCell(setup, args.prompts)
        search = partial(grid_search, engine, work.prompts, work.answers, work.scores)
        race = measure_cold(partial(search, search="race", screen=args.screen), engine)
        grid, seconds = race.output, {limit: list[float]() for limit in (NEW_TOKENS, work.max_new_tokens)}
        drawn = [grid.cells[index] for index in np.random.default_rng(0).permutation(len(grid.cells))]
        with best_settings(GridCell(setup, min(args.prompts, SAMPLE_PROMPTS))):
            for cell in [grid.best or drawn[-1], *drawn][: args.rounds]:
                for limit, spent in seconds.items():
                    spent.append(peer_seconds(work, cell, limit))
        ratios = {limit: len(grid.cells) * mean(spent) / race.seconds for limit, spent in seconds.items()}
        best = search(search="exact", screen=False).best if args.loss else None
        result = {
            "prompts": len(work.prompts),
            "seconds": race.seconds,
            "share_of_trials": grid.trials / len(grid.cells) / len(work.prompts),
            "share_rechecked": grid.rechecked / grid.trials,
            "peer_seconds_of_sampled_cells": seconds,
            "ratio": ratios[NEW_TOKENS],
            "ratio_with_fewest_tokens": ratios[work.max_new_tokens],
            "winner": grid.best,
            "loss_bound": grid.loss_bound,
            "loss": best and best.accuracy - (grid.best.accuracy if grid.best else 0),
        }
        print(result)
        save(args.save, describe(setup, [result]))


if __name__ == "__main__":
    main()
