"""A full search of some of the paper's cells, screened and in float32: the cells that differ, and the time."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from common import attribution, engine_setup, parser_for, save

from icl_engine.benchmark.machine import measure_cold
from icl_engine.benchmark.suite import describe
from icl_engine.cli.flags import comma_list
from icl_engine.methods.search.grid import grid_search
from icl_engine.model.backends.backend import cheaper_types
from icl_engine.tasks.loading import load_task

TASKS = ["sst2", "trec", "ag-news", "antonym", "present-past"]


def main(argv: Sequence[str] | None = None) -> None:
    parser = parser_for(__doc__, prompts=48)
    parser.add_argument("--tasks", type=comma_list(str), default=TASKS)
    parser.add_argument("--ps", type=comma_list(float), default=[0.05, 0.1, 0.25, 0.5])
    parser.add_argument("--alphas", type=comma_list(float), default=[1.1, 1.3, 1.7, 2.5])
    args, results = parser.parse_args(argv), []
    loaded = engine_setup(args)
    engine = loaded.engine
    for dtype in cheaper_types():  # loading is not timed
        with engine.computing(dtype):
            pass
    for name in args.tasks:
        setup = replace(loaded, task=load_task(name, args.data_dir))
        queries = setup.queries(args.prompts)
        work = setup.prompts(queries), [query.answers for query in queries], attribution(setup)
        search = partial(grid_search, engine, *work, args.ps, args.alphas, "full")
        plain, screened = (measure_cold(partial(search, screen=screen), engine) for screen in (False, True))
        cells = list(zip(plain.output.cells, screened.output.cells, strict=True))
        results.append(
            {
                "task": name,
                "cells": len(cells),
                "cells_above_zero": sum(cell.accuracy > 0 for cell, _ in cells),
                "differing_cells": sum(first != second for first, second in cells),
                "trials": screened.output.trials,
                "rechecked": screened.output.rechecked,
                "seconds": screened.seconds,
                "ratio": plain.seconds / screened.seconds,
            }
        )
        print(results[-1], flush=True)
        save(args.save, describe(loaded, results))


if __name__ == "__main__":
    main()
