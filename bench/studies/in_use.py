"""A tuned mask in use: whether its confidence is calibrated and tells unknown intents apart, and its cost on MMLU."""

import argparse
import json
from pathlib import Path

import numpy as np
from intents import eight_intents
from sklearn.metrics import roc_auc_score

import icl_engine as icl
from icl_engine.cli.options import DEFAULT_MODEL
from icl_engine.files import write_file
from icl_engine.scoring.confidence import calibration_error
from icl_engine.scoring.intervals import paired_interval
from icl_engine.tasks.prompts import build_prompt
from icl_engine.tasks.sampling import take

ROWS, THRESHOLDS = 320, (0.7, 0.9)


def confidence_figures(
    run: icl.Results, engine: icl.Engine, task: icl.Task, unknown: list[str], row: str
) -> dict:
    test = take(task.test, ROWS, 0)
    predictions = run.predict([x.text for x in test], row, model=engine)
    right = np.array([each.label in x.answers for each, x in zip(predictions, test, strict=True)])
    confidences = np.array([each.confidence for each in predictions])
    figures = {
        "rows": len(test),
        "accuracy": right.mean(),
        "calibration_error": calibration_error(confidences, right),
    }
    if not unknown:
        return figures
    of_unknown = np.array([each.confidence for each in run.predict(unknown, row, model=engine)])
    figures["unknown_auroc"] = roc_auc_score(
        [1] * len(confidences) + [0] * len(of_unknown), [*confidences, *of_unknown]
    )
    for threshold in THRESHOLDS:
        kept = confidences >= threshold
        figures[f"from_{threshold}"] = {
            "known_kept": kept.mean(),
            "their_accuracy": right[kept].mean() if kept.any() else None,
            "unknown_kept": (of_unknown >= threshold).mean(),
        }
    return figures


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
    engine, intents = icl.Engine.load(args.model), eight_intents(args.data_dir)
    results = {"model": args.model}
    others = [x for x in icl.load_task("banking77", args.data_dir).test if x.answers[0] not in intents.labels]
    for task in (intents, icl.load_task("sst2", args.data_dir), icl.load_task("trec", args.data_dir)):
        run = icl.amplify(engine, task, test=1, reading="free")
        unknown = [x.text for x in take(others, ROWS // 2, 0)] if task is intents else []
        results[task.name] = {
            x: confidence_figures(run, engine, task, unknown, x) for x in ("amplified", "embeddings")
        }
        if task.name == "sst2":
            results["mmlu"] = mmlu_figures(engine, icl.load_task("mmlu", args.data_dir), args.mmlu, run.mask)
        print(results, flush=True)
        if args.save:
            write_file(args.save, json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
