"""The race over the paper's 150 cells, beside transformers' full grid, of which a sample of cells is timed."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from statistics import mean

import numpy as np
from common import parser_for, save, setup_from

from icl_engine.benchmark.machine import measure
from icl_engine.benchmark.suite import describe
from icl_engine.benchmark.workloads import GridCell, disagreement
from icl_engine.experiments.searching import grid_search
from icl_engine.neurons.mask import Mask


def main(argv: Sequence[str] | None = None) -> None:
    parser = parser_for(__doc__, prompts=256)
    parser.add_argument(
        "--loss", action="store_true", help="also find the true winner, which takes far longer"
    )
    args = parser.parse_args(argv)
    with setup_from(args) as setup:
        setup = replace(setup, task=replace(setup.task, test=(*setup.task.test, *setup.task.train)))
        engine, work = setup.engine, GridCell(setup, args.prompts)
        search = partial(grid_search, engine, work.prompts, work.answers, work.scores)
        race = measure(partial(search, search="race"), engine.device)
        grid, seconds = race.output, []
        drawn = [grid.cells[index] for index in np.random.default_rng(0).permutation(len(grid.cells))]
        for cell in [grid.best or drawn[-1], *drawn][: args.rounds]:
            gains = Mask.top(work.scores, cell.p, cell.alpha).gains
            peer = measure(
                partial(setup.baseline.generate, work.prompts, work.max_new_tokens, gains), engine.device
            )
            if cell.accuracy not in (None, work.accuracy(peer.output)):
                raise disagreement(f"the accuracy of {cell}")
            seconds.append(peer.seconds)
        best = search(search="exact").best if args.loss else None
        result = {
            "prompts": len(work.prompts),
            "seconds": race.seconds,
            "share_of_trials": grid.trials / len(grid.cells) / len(work.prompts),
            "peer_seconds_of_sampled_cells": seconds,
            "ratio": len(grid.cells) * mean(seconds) / race.seconds,
            "winner": grid.best,
            "loss_bound": grid.loss_bound,
            "loss": best and best.accuracy - (grid.best.accuracy if grid.best else 0),
        }
        print(result)
        save(args.save, describe(setup, [result]))


if __name__ == "__main__":
    main()
