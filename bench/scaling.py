"""The engine against itself: many masks against none, ten times the prompts, and bfloat16 against float32."""

from collections.abc import Callable, Sequence
from statistics import median
from typing import Any

import numpy as np
import torch
from common import parser_for, save, setup_from

from icl_engine.benchmark.machine import Measured, measure
from icl_engine.benchmark.suite import describe
from icl_engine.benchmark.workloads import Setup
from icl_engine.cli.flags import comma_list
from icl_engine.neurons.mask import Mask
from icl_engine.runtime.engine import Engine
from icl_engine.tasks.sampling import take

MASKS = 128


def alternate(
    engine: Engine, rounds: int, first: Callable[[], Any], second: Callable[[], Any]
) -> dict[str, Any]:
    """The second's time over the first's. The order turns each round, so that drift cancels."""
    runs: dict[Callable[[], Any], list[Measured]] = {first: [], second: []}
    first()
    for number in range(rounds):
        for work in (first, second)[:: -1 if number % 2 else 1]:
            engine.decoder.release()
            runs[work].append(measure(work, engine.device))
    ratios = [after.seconds / before.seconds for before, after in zip(*runs.values(), strict=True)]
    return {
        "time_ratio": median(ratios),
        "time_ratio_range": [min(ratios), max(ratios)],
        "seconds": [median(run.seconds for run in each) for each in runs.values()],
        "working_bytes": [max(run.working_bytes for run in each) for each in runs.values()],
        "outputs_changed": sum(
            a != b for a, b in zip(*(each[0].output for each in runs.values()), strict=False)
        ),
    }


def masks(setup: Setup, prompts: int, rounds: int) -> dict[str, Any]:
    """Each prompt starts with its own token, so that both sides compute the same rows."""
    engine, config = setup.engine, setup.engine.config
    rows = np.random.default_rng(0).integers(config.vocab, size=(MASKS, 8))
    rows[:, 0] = np.arange(MASKS)
    each = [Mask.top(torch.rand(config.layers, config.neurons)) for _ in range(MASKS)]
    return alternate(
        engine, 4 * rounds, lambda: engine.generate(rows, 1), lambda: engine.generate(rows, 1, each)
    )


def ten_times(setup: Setup, prompts: int, rounds: int) -> dict[str, Any]:
    engine = setup.engine
    many = engine.tokenise(setup.prompts(take([*setup.task.test, *setup.task.train], 10 * prompts, 0)))
    few = many[: len(many) // 10]
    rows = {"prompts": [len(few), len(many)], "tokens": [sum(map(len, few)), sum(map(len, many))]}
    return rows | alternate(engine, rounds, lambda: engine.generate(few, 2), lambda: engine.generate(many, 2))


def bfloat16(setup: Setup, prompts: int, rounds: int) -> dict[str, Any]:
    wide, narrow = setup.engine, Engine(setup.engine.checkpoint, setup.engine.device, "bfloat16")
    asked = wide.tokenise(setup.prompts(setup.queries(prompts), 5))
    narrow.generate(asked[:1])
    return {"prompts": len(asked)} | alternate(
        wide, rounds, lambda: wide.generate(asked), lambda: narrow.generate(asked)
    )


CASES = {"masks": masks, "ten-times": ten_times, "bfloat16": bfloat16}


def main(argv: Sequence[str] | None = None) -> None:
    parser = parser_for(__doc__, prompts=80)
    parser.add_argument("--cases", type=comma_list(str), default=list(CASES))
    args, results = parser.parse_args(argv), []
    with setup_from(args) as setup:
        for name in args.cases:
            results.append({"case": name} | CASES[name](setup, args.prompts, args.rounds))
            print(results[-1])
        save(args.save, describe(setup, results))


if __name__ == "__main__":
    main()
