"""The engine against itself: what masks, more prompts, a longer prefix, many labels or a second process cost it."""

import multiprocessing
from bisect import bisect
from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import replace
from functools import partial
from multiprocessing.connection import Connection
from statistics import median
from typing import Any

import numpy as np
import torch
from common import parser_for, save, setup_from

from icl_engine.benchmark.machine import Measured, measure
from icl_engine.benchmark.suite import describe
from icl_engine.benchmark.workloads import Setup, long_responses
from icl_engine.choices import ReadingName
from icl_engine.cli.flags import comma_list
from icl_engine.evaluation.condition import Condition
from icl_engine.evaluation.evaluate import Pass, evaluate
from icl_engine.evaluation.prompt_format import PromptFormat
from icl_engine.execution.local.session import JOB_ROWS
from icl_engine.execution.opening import open_session
from icl_engine.execution.store import open_store
from icl_engine.model.step import Indices
from icl_engine.runtime.engine import Engine
from icl_engine.runtime.interventions.mask import Mask
from icl_engine.runtime.sampling import Decoding
from icl_engine.scoring.ranking import CALIBRATION_ROWS
from icl_engine.tasks.demonstrations.selector import Selector
from icl_engine.tasks.sampling import take
from icl_engine.tasks.task import Example
from icl_engine.tasks.wording import Wording

MASKS = 128


def alternate(
    engine: Engine, rounds: int, first: Callable[[], Any], second: Callable[[], Any]
) -> dict[str, Any]:
    """Compare the second run's time with the first's. The order turns each round, so that drift cancels."""
    runs: dict[Callable[[], Any], list[Measured]] = {first: [], second: []}
    first()
    for number in range(rounds):
        for work in (first, second)[:: -1 if number % 2 else 1]:
            engine.forget()
            runs[work].append(measure(work, engine.device))
    return compared(*runs.values())


def compared(first: Sequence[Measured], second: Sequence[Measured]) -> dict[str, Any]:
    ratios = [after.seconds / before.seconds for before, after in zip(first, second, strict=True)]
    return {
        "time_ratio": median(ratios),
        "time_ratio_range": [min(ratios), max(ratios)],
        "seconds": [median(run.seconds for run in each) for each in (first, second)],
        "working_bytes": [max(run.working_bytes for run in each) for each in (first, second)],
        "outputs_changed": sum(a != b for a, b in zip(first[0].output, second[0].output, strict=False)),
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

    def cold(engine: Engine) -> Any:
        engine.forget()
        return engine.generate(asked)

    return {"prompts": len(asked)} | alternate(wide, rounds, partial(cold, wide), partial(cold, narrow))


def limit(setup: Setup, prompts: int, rounds: int) -> dict[str, Any]:
    """Time short answers under a limit of 4,096 tokens, against a limit of 20."""
    engine, asked = setup.engine, short_prompts(setup, min(prompts, 48))
    low, high = (partial(engine.generate, asked, most) for most in (20, 4096))
    return {"prompts": len(asked)} | alternate(engine, rounds, low, high)


def short_prompts(setup: Setup, count: int) -> list[Indices]:
    """Return 5-shot prompts that the model answers with one token."""
    asked = setup.engine.tokenise(setup.prompts(setup.queries(2 * count), 5))
    completions = setup.engine.generate(asked, 2)
    return [tokens for tokens, each in zip(asked, completions, strict=True) if each.finish_reason == "stop"][
        :count
    ]


def mixed(setup: Setup, prompts: int, rounds: int) -> dict[str, Any]:
    """Time short and long responses in one call, against a call for each kind."""
    engine, short = setup.engine, short_prompts(setup, min(prompts, 72))
    long, generate = (
        long_responses(setup, min(prompts, 18)).prompts,
        partial(engine.generate, max_new_tokens=min(1024, 16 * prompts)),
    )
    counts = {"prompts": [len(short), len(long)]}
    return counts | alternate(
        engine, rounds, lambda: generate(short) + generate(long), lambda: generate(short + long)
    )


def top_p(setup: Setup, prompts: int, rounds: int) -> dict[str, Any]:
    """Time top-p against greedy decoding. No token ends a response, so both sides compute the same rows."""
    engine = Engine(setup.engine.checkpoint, setup.engine.device, setup.engine.dtype)
    engine.end_tokens = []
    generate = partial(engine.generate, long_responses(setup, 96).prompts[:prompts], 32)
    return alternate(engine, rounds, generate, partial(generate, temperature=1.0, top_p=0.9))


def _serve(model: str, dtype: str, prompts: list[Indices], connection: Connection) -> None:
    engine = Engine.load(model, "cpu", dtype)
    while connection.recv():
        engine.forget()
        connection.send(engine.generate(prompts, 32))


def two_processes(setup: Setup, prompts: int, rounds: int) -> dict[str, Any]:
    """Time two processes, each with its default threads and the same work, against one alone."""
    engine, context, ends = setup.engine, multiprocessing.get_context("spawn"), list[Connection]()
    asked = long_responses(setup, prompts).prompts
    for _ in range(2):
        ours, theirs = context.Pipe()
        context.Process(target=_serve, args=(engine.name, engine.dtype, asked, theirs), daemon=True).start()
        theirs.close()
        ends.append(ours)

    def run(count: int) -> Any:
        for end in ends[:count]:
            end.send(True)
        return [end.recv() for end in ends[:count]][-1]

    run(2)
    result = alternate(engine, rounds, partial(run, 1), partial(run, 2))
    for end in ends:
        end.send(False)
    return result


def next_call(setup: Setup, prompts: int, rounds: int) -> dict[str, Any]:
    """Time one more query after a call of 16 on the same 100 demonstrations, against that first call."""
    engine, shots = setup.engine, min(100, 2 * prompts)
    *first, last = setup.prompts(setup.queries(17), shots)
    cold, runs = engine.generate([last]), []
    for _ in range(rounds):
        engine.forget()
        runs.append([measure(partial(engine.generate, each), engine.device) for each in (first, [last])])
    return (
        {"shots": shots, "tokens": len(engine.tokens_of(last))}
        | compared(*zip(*runs, strict=True))
        | {"outputs_changed": int(runs[0][1].output != cold)}
    )


def _answered(
    engine: Engine, condition: Condition, queries: Sequence[Example], reference: Sequence[Example] = ()
) -> Pass:
    """Answer the queries as a run does, in jobs."""
    with open_store(None) as store, open_session(engine, store) as session:
        return evaluate(session, [condition], queries, reference)[0]


def _responses(engine: Engine, condition: Condition, queries: Sequence[Example]) -> Any:
    return _answered(engine, condition, queries).responses


def _condition(setup: Setup, shots: int, reading: ReadingName = "free") -> Condition:
    format = PromptFormat(Wording(setup.task), setup.placement)
    return Condition("", format, Selector(setup.task, shots), Decoding(), readings=(reading,))


def longer_prefix(setup: Setup, prompts: int, rounds: int) -> dict[str, Any]:
    """Time a prefix a tenth longer than a job's tokens, against one a twelfth shorter. The context is raised to fit."""
    checkpoint, config, queries = copy(setup.engine.checkpoint), setup.engine.config, setup.queries(prompts)
    specs = tuple(replace(x, window=2**15) if x.window >= config.context else x for x in config.specs)
    checkpoint.config = replace(config, context=2**15, specs=specs)
    engine = Engine(checkpoint, setup.engine.device, setup.engine.dtype)

    def length(shots: int) -> int:
        return len(engine.tokens_of(setup.prompts(queries[:1], shots)[0]))

    shots = [
        bisect(range(min(1000, len(setup.task.train))), share * JOB_ROWS, key=length)
        for share in (11 / 12, 1.1)
    ]
    works = (partial(_responses, engine, _condition(setup, each), queries) for each in shots)
    timed = alternate(engine, rounds, *works) | {"outputs_changed": None}
    return {"prompts": len(queries), "tokens": list(map(length, shots))} | timed


def ranking(
    setup: Setup, prompts: int, rounds: int, shots: int, reading: ReadingName, rows: int = 0
) -> dict[str, Any]:
    """Time ranking the labels, against writing the answer.

    Calibration is done beforehand, on so many training `rows`. Without any, it drops no label.
    """
    engine, queries, condition = setup.engine, setup.queries(prompts), _condition(setup, shots, reading)
    if reference := setup.task.train[: min(prompts, rows)]:
        condition = _answered(engine, condition, queries[:1], reference).condition
    works = (partial(_responses, engine, each, queries) for each in (_condition(setup, shots), condition))
    timed = alternate(engine, rounds, *works) | {"outputs_changed": None}
    return {"prompts": len(queries), "labels": len(setup.task.labels)} | timed


CASES = {
    "masks": masks,
    "ten-times": ten_times,
    "bfloat16": bfloat16,
    "limit": limit,
    "mixed": mixed,
    "top-p": top_p,
    "two-processes": two_processes,
    "next-call": next_call,
    "longer-prefix": longer_prefix,
    "ranked": partial(ranking, shots=5, reading="ranked"),
    "ranked-zero-shot": partial(ranking, shots=0, reading="ranked"),
    "calibrated": partial(ranking, shots=5, reading="calibrated", rows=CALIBRATION_ROWS),
    "every-label": partial(ranking, shots=5, reading="calibrated"),
}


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
