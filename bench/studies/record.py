"""Runs a study in pieces, each one model on one task, and records them. A recorded piece is not run again."""

import argparse
import time
from collections.abc import Iterator
from pathlib import Path

from outcomes import RecordedRun, file_of, letter, read_runs, write_runs

from icl_engine.benchmark.machine import describe
from icl_engine.experiments.study.file import read_study
from icl_engine.experiments.study.plan import Plan
from icl_engine.experiments.study.running import run_study
from icl_engine.model.backends.backend import choose_device
from icl_engine.report.runs import read_run
from icl_engine.results.folder import read_results
from icl_engine.results.study import StudyResults


def run_piece(plan: Plan, out: Path, dtype: str) -> Iterator[RecordedRun]:
    start = time.monotonic()
    study = run_study(plan, out, dtype=dtype, progress=True).record
    seconds = time.monotonic() - start
    assert isinstance(study, StudyResults)
    for listed in study.runs:
        data = read_results(out / listed.folder)
        assert not isinstance(data, StudyResults)
        responses = read_run(out / listed.folder, data, listed.about).responses
        stored = data.as_json()
        versus = data.row("amplified").versus_baseline if data.is_amplify else None
        yield RecordedRun(
            model=listed.model,
            task=listed.task,
            method=data.method or None,
            seed=data.config["seed"],
            outcomes={
                row: ["".join(map(letter, each)) for each in runs.values()] for row, runs in responses.items()
            },
            majority=data.majority,
            p=stored.get("p"),
            alpha=stored.get("alpha"),
            strongest_baseline=versus.name if versus else None,
            version=data.versions["icl-engine"],
            machine=describe(choose_device("auto")),
            dtype=dtype,
            seconds=round(seconds / len(study.runs)),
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
    args = parser.parse_args()
    study = read_study(args.study)
    path = args.save or file_of(str(study.name))
    runs = read_runs(path)
    done = {(run.model, run.task) for run in runs}
    tasks = Plan(study, args.data_dir).tasks
    left = [(model, task) for model in study.models for task in tasks if (model.label, task) not in done]
    for model, task in left[: args.pieces]:
        plan = Plan(study.model_copy(update={"models": (model,)}), args.data_dir, [task])
        runs += run_piece(plan, args.out, args.dtype)
        write_runs(path, runs)
        print(f"Recorded {task} on {model.label}", flush=True)


if __name__ == "__main__":
    main()
