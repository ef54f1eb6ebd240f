"""Runs a study in pieces, each one model on one task, and records them. A recorded piece is not run again."""

import argparse
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path

from outcomes import RecordedRun, file_of, letter, measures, read_runs, write_runs

import icl_engine
from icl_engine.benchmark.machine import describe
from icl_engine.evaluation.evaluate import evaluate
from icl_engine.execution.opening import open_engine_session
from icl_engine.execution.store import open_store
from icl_engine.experiments.study.file import StudyFile, read_study
from icl_engine.experiments.study.plan import LocalSource, Plan
from icl_engine.experiments.study.running import run_study
from icl_engine.methods.finders import find
from icl_engine.model.backends.backend import choose_device
from icl_engine.report.figures import grouped
from icl_engine.report.runs import read_run
from icl_engine.results.folder import read_results
from icl_engine.results.responses import Response
from icl_engine.results.row import AMPLIFY_ROWS
from icl_engine.results.study import StudyResults
from icl_engine.scoring.parsing.matching import majority_rate
from icl_engine.tasks.task import Example, Task

Passes = Mapping[str, Iterable[Sequence[Response]]]  # by row: the responses under each seed or draw


def _letters(passes: Passes) -> dict[str, list[str]]:
    return {row: ["".join(map(letter, each)) for each in own] for row, own in passes.items()}


def _measures(
    task: Task, examples: Sequence[Example], passes: Iterable[Sequence[Response]]
) -> dict[str, list[list[float]]]:
    found = [list(map(partial(measures, task), examples, each)) for each in passes]
    return {name: [[x[name] for x in each] for each in found] for name in found[0][0]}


def _recorded(model: str, task: str, dtype: str) -> partial[RecordedRun]:
    machine, version = describe(choose_device("auto")), icl_engine.__version__
    return partial(RecordedRun, model=model, task=task, version=version, machine=machine, dtype=dtype)


def run_piece(study: StudyFile, task: str, args: argparse.Namespace) -> Iterator[RecordedRun]:
    """Run the study's one model on a task, as `icl-engine run` does."""
    plan, start = Plan(study, args.data_dir, [task]), time.monotonic()
    results = run_study(plan, args.out, dtype=args.dtype, progress=True).record
    seconds, comparison = time.monotonic() - start, plan.models[0].runs[task].decompose
    assert isinstance(results, StudyResults)
    for listed in results.runs:
        data = read_results(args.out / listed.folder)
        assert not isinstance(data, StudyResults)
        responses = read_run(args.out / listed.folder, data, listed.about).responses
        passes, numbers = {row: list(each.values()) for row, each in responses.items()}, {}
        if comparison and data.task.metric != "accuracy":
            numbers = {row: _measures(comparison.task, comparison.test, own) for row, own in passes.items()}
        stored = data.as_json()
        versus = data.row("amplified").versus_baseline if data.is_amplify else None
        yield _recorded(listed.model, task, args.dtype)(
            method=data.method or None,
            seed=data.config["seed"],
            shots=data.config["shots"] if data.is_amplify else 5,
            outcomes={} if numbers else _letters(passes),
            measures=numbers,
            majority=data.majority,
            p=stored.get("p"),
            alpha=stored.get("alpha"),
            strongest_baseline=versus.name if versus else None,
            seconds=round(seconds / len(results.runs)),
        )


def run_lean_piece(study: StudyFile, task: str, args: argparse.Namespace) -> Iterator[RecordedRun]:
    """Find each mask as `amplify` does, and answer the test rows under `args.rows` alone. No row is held out."""
    (planned,) = Plan(study, args.data_dir).models  # with every task, since `lape` contrasts them
    assert isinstance(planned.source, LocalSource)
    engine = planned.source.engine("auto", args.dtype)
    with open_store(args.out) as store, open_engine_session(engine, store, progress=True) as session:
        for run in planned.runs[task].amplify:
            start, others = time.monotonic(), planned.counterparts(run) if run.method.contrasts_tasks else ()
            groups = [other.training_prompts(session) for other in others] or None
            found = {name: find(session, each, groups).intervention for name, each in run.training.items()}
            listed, _ = run.conditions.listed(session, run.token_limit(session), retrieve=False)
            lean = [condition for condition in listed if condition.name in args.rows]
            conditions = list(run.conditions.with_interventions(session, lean, found, run.fitted))
            passes = grouped(evaluate(session, conditions, run.test), lambda one: one.condition.name)
            yield _recorded(planned.name, task, args.dtype)(
                method=run.method.name,
                seed=run.options.seed,
                shots=run.options.shots,
                outcomes=_letters({row: [one.responses for one in own] for row, own in passes.items()}),
                majority=majority_rate([example.answers for example in run.test]),
                p=getattr(found.get(""), "p", None),
                alpha=getattr(found.get(""), "alpha", None),
                seconds=round(time.monotonic() - start),
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", metavar="STUDY", help="a study file, or a built-in study")
    parser.add_argument("--data-dir", metavar="DIR")
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument(
        "--out", type=Path, default=Path("runs/recorded"), help="the studies share this store"
    )
    parser.add_argument("--save", type=Path, metavar="FILE.jsonl", help="by default in bench/results/studies")
    parser.add_argument("--pieces", type=int, metavar="N", help="stop after this many")
    parser.add_argument(
        "--rows", nargs="+", choices=AMPLIFY_ROWS, help="of an `amplify` study, answer only these rows"
    )
    args = parser.parse_args()
    study = read_study(args.study)
    path = args.save or file_of(str(study.name))
    runs = read_runs(path)
    done = {(run.model, run.task) for run in runs}
    tasks = Plan(study, args.data_dir).tasks
    left = [(model, task) for model in study.models for task in tasks if (model.label, task) not in done]
    for model, task in left[: args.pieces]:
        of_model = study.model_copy(update={"models": (model,)})
        runs += (run_lean_piece if args.rows else run_piece)(of_model, task, args)
        write_runs(path, runs)
        print(f"Recorded {task} on {model.label}", flush=True)


if __name__ == "__main__":
    main()
