"""What a mask that was tuned on SST-2 costs on MMLU."""

import argparse
import json
from pathlib import Path

import numpy as np

import icl_engine as icl
from icl_engine.cli.options import DEFAULT_MODEL
from icl_engine.files import write_file
from icl_engine.scoring.intervals import paired_interval
from icl_engine.tasks.prompts import build_prompt
from icl_engine.tasks.sampling import take


def mmlu_right(engine: icl.Engine, task: icl.Task, rows: int, mask: icl.Mask | None) -> list[float]:
    """Score each question zero-shot in a chat, taking the likeliest of the four letters as the answer."""
    test = take(task.test, rows, 0)
    prompts = [build_prompt(task, x) for x in test for _ in task.labels]
    likelihoods = engine.loglikelihood(prompts, list(task.labels) * len(test), mask)
    best = np.array([each.logprob for each in likelihoods]).reshape(len(test), -1).argmax(1)
    return [float(task.labels[index] in x.answers) for index, x in zip(best, test, strict=True)]


def mmlu_figures(engine: icl.Engine, task: icl.Task, rows: int, mask: icl.Mask) -> dict:
    before, after = (mmlu_right(engine, task, rows, each) for each in (None, mask))
    return {
        "rows": rows,
        "plain": np.mean(before),
        "masked": np.mean(after),
        "interval": paired_interval(before, after),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--data-dir")
    parser.add_argument("--mmlu", type=int, default=200, help="questions")
    parser.add_argument("--save", type=Path, metavar="FILE")
    args = parser.parse_args()
    engine = icl.Engine.load(args.model)
    run = icl.amplify(engine, icl.load_task("sst2", args.data_dir), train=48, test=1, reading="free")
    figures = mmlu_figures(engine, icl.load_task("mmlu", args.data_dir), args.mmlu, run.mask)
    print(figures)
    if args.save:
        write_file(args.save, json.dumps({"model": args.model, "mmlu": figures}, indent=1) + "\n")


if __name__ == "__main__":
    main()
