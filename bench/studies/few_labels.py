"""Masks beside their baselines, I2CL, LoRA and SetFit, with the same 48 labels for every side.

Every finished model, task, seed and row is a line of the file, and is not run again.
"""

import argparse
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
from intents import eight_intents
from rivals import LoraSettings, SetFitSettings, setfit_logprobs, train_lora

import icl_engine as icl
from icl_engine.cli.options import DEFAULT_MODEL
from icl_engine.evaluation.condition import Condition
from icl_engine.evaluation.evaluate import evaluate
from icl_engine.evaluation.rows import rare_labels_of
from icl_engine.execution.local.session import EngineSession
from icl_engine.execution.opening import open_engine_session
from icl_engine.execution.store import open_store
from icl_engine.experiments.amplify.amplification import Amplification
from icl_engine.experiments.amplify.validation import Validation
from icl_engine.files import write_file
from icl_engine.methods.controls import controls
from icl_engine.methods.finders import find
from icl_engine.methods.options import AmplifyOptions
from icl_engine.tasks.demonstrations.retrieval import Retriever

TASKS = ("sst2", "trec", "ag-news", "superni-274", "superni-403", "8-intents")
ROWS = ("tuned", "few-shot", "retrieval", "embeddings", "distilled", "i2cl", "lora", "setfit")
KEYS = ["model", "task", "seed", "row"]
Scores = tuple[str, list[float]]  # the name of a row with its reading, and each test example's score


def scores_by_reading(
    session: EngineSession,
    run: Amplification,
    row: str,
    readings: Sequence[str],
    mask: icl.Mask | None = None,
) -> Iterator[tuple[str, list[float]]]:
    """Yield the scores of one of `amplify`'s conditions in each of these readings, and ask for nothing else."""
    listed = next(x for x in run.conditions.listed(session, run.token_limit(session))[0] if x.name == row)
    condition = replace(listed, readings=tuple(readings), interventions={"": mask}, chooses_reading=False)
    reference = run.conditions.reference if "calibrated" in readings else ()
    (judged,) = evaluate(session, [condition], run.test, reference, row)
    for reading, judgements in judged.judgements.items():
        yield reading, [each.score for each in judgements]


def alone_with(
    session: EngineSession, run: Amplification, mask: icl.Mask
) -> tuple[Amplification, list[Condition], Validation]:
    """Cut the run down to its 48 rows, which are then cross-validated, and list `combined` and its two sides."""
    alone = Amplification(
        replace(run.task, train=run.training[""].rows), run.options, retriever=run.retriever
    )
    listed = alone.conditions.listed(session, alone.token_limit(session))[0]
    listed = [
        replace(x, readings=("ranked",)) for x in listed if x.name in ("amplified", "embeddings", "combined")
    ]
    conditions = list(alone.conditions.with_interventions(session, listed, {"": mask}, alone.fitted))
    return alone, conditions, alone.validation(session, conditions)


def combined_scores(session: EngineSession, run: Amplification, mask: icl.Mask) -> Iterator[Scores]:
    """Yield the scores of `combined`, and of whichever of it and its two sides `predict` would choose."""
    alone, conditions, validation = alone_with(session, run, mask)
    passes = {x.condition.name: x for x in evaluate(session, validation.with_weights(conditions), alone.test)}
    best = validation.validate(passes, is_uneven=bool(rare_labels_of(run.task))).record.best
    for name, row in (("combined", "combined"), ("chosen", best)):
        yield name, [each.score for each in passes[row].judgements["ranked"]]


def lora_scores(session: EngineSession, run: Amplification, settings: LoraSettings) -> list[float]:
    """Train LoRA with PEFT. The engine then loads the adapter, and reads it as it reads a mask."""
    with tempfile.TemporaryDirectory() as folder, open_store(None) as store:
        train_lora(session, run.training[""], settings, Path(folder))
        with open_engine_session(folder, store) as adapted:
            ((_, scores),) = scores_by_reading(adapted, run, "zero-shot", ["ranked"])
    return scores


def setfit_scores(run: Amplification, settings: SetFitSettings) -> list[float]:
    logprobs, _ = setfit_logprobs(run.training[""], settings, [x.text for x in run.test])
    best = [run.task.labels[index] for index in logprobs.argmax(1)]
    return [float(label in x.answers) for label, x in zip(best, run.test, strict=True)]


def scores_of(
    session: EngineSession, task: icl.Task, row: str, seed: int, test: int, retriever: Retriever
) -> Iterator[Scores]:
    method = row if row in ("distilled", "i2cl") else "tuned"
    run = Amplification(
        task, AmplifyOptions(method=method, train=48, test=test, seed=seed), retriever=retriever
    )
    if row == "embeddings":
        yield from ((row, scores) for _, scores in scores_by_reading(session, run, row, ["free"]))
    elif row == "lora":
        yield "lora, ranked", lora_scores(session, run, LoraSettings())
    elif row == "setfit":
        yield row, setfit_scores(run, SetFitSettings())
    elif row in ("few-shot", "retrieval"):
        readings = ["ranked", "calibrated"] if row == "few-shot" else ["ranked"]
        yield from (
            (f"{row}, {name}", scores) for name, scores in scores_by_reading(session, run, row, readings)
        )
    else:
        mask = find(session, run.training[""]).intervention
        yield from (
            (f"{row}, {name}", x)
            for name, x in scores_by_reading(session, run, "amplified", ["free", "ranked"], mask)
        )
        if row == "tuned":
            control = controls(session, mask, seed, None)[0]
            yield from (
                (f"random, {name}", x)
                for name, x in scores_by_reading(session, run, "random", ["ranked"], control)
            )
            yield from combined_scores(session, run, mask)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--data-dir")
    parser.add_argument("--tasks", nargs="*", default=TASKS)
    parser.add_argument("--rows", nargs="+", default=ROWS, choices=ROWS)
    parser.add_argument(
        "--seeds", nargs="+", type=int, default=[0, 1, 2], help="each draws its own test rows too"
    )
    parser.add_argument("--test", type=int, default=50)
    parser.add_argument("--save", type=Path, metavar="FILE.csv", required=True)
    args = parser.parse_args()
    lines = pd.read_csv(args.save).to_dict("records") if args.save.exists() else []
    done = {(x["model"], x["task"], x["seed"], x["row"].partition(",")[0]) for x in lines}
    retriever, engine = Retriever(), icl.Engine.load(args.model, dtype=args.dtype)
    with open_store(None) as store, open_engine_session(engine, store) as session:
        for seed, name in product(args.seeds, args.tasks):
            task = eight_intents(args.data_dir) if name == "8-intents" else icl.load_task(name, args.data_dir)
            for row in (row for row in args.rows if (args.model, name, seed, row) not in done):
                for row_name, scores in scores_of(session, task, row, seed, args.test, retriever):
                    right = "".join("R" if score else "w" for score in scores)
                    line = dict(zip(KEYS, (args.model, name, seed, row_name), strict=True))
                    lines.append(line | {"accuracy": round(float(np.mean(scores)), 4), "right": right})
                    print(name, seed, row_name, lines[-1]["accuracy"], flush=True)
                write_file(args.save, pd.DataFrame(lines).to_csv(index=False))


if __name__ == "__main__":
    main()
