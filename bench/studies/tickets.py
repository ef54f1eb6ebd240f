"""`amplify` and `predict` with their default settings, on tables like a support queue's.

It records the recall of a rare label, and how well confidence is calibrated and tells unknown intents apart. Every
finished table is a key of the file, and is not run again.
"""

import argparse
import json
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from intents import with_labels
from sklearn.metrics import roc_auc_score

import icl_engine as icl
from icl_engine.cli.options import DEFAULT_MODEL
from icl_engine.files import write_file
from icl_engine.scoring.confidence import calibration_error
from icl_engine.tasks.sampling import take

ROWS = ("amplified", "embeddings", "combined")
KNOWN, RARE, UNKNOWN = 200, 80, 100  # how many new texts are predicted
TRAINING, RARE_TRAINING = 184, 9  # the half that trains of a table of 368 rows, of which 18 are rare
QUEUES = {
    "urgent": ("lost_or_stolen", "compromised", "not_recognised"),
    "cards": (
        "card_arrival",
        "card_delivery",
        "physical_card",
        "activate_my_card",
        "card_not_working",
        "spare_card",
    ),
    "transfers": ("transfer",),
    "top-ups": ("top_up", "topping_up"),
}


class Queue(NamedTuple):
    task: icl.Task  # its test rows are the new texts
    rare: str | None = None
    unknown: Sequence[icl.Example] = ()


def _thinned(task: icl.Task, rare: str) -> Queue:
    def drawn(rows: Sequence[icl.Example], common: int, of_rare: int) -> tuple[icl.Example, ...]:
        own, others = ([x for x in rows if (x.answers[0] == rare) == wanted] for wanted in (True, False))
        return take(others, common, 0) + take(own, of_rare, 0)

    train = drawn(task.train, TRAINING - RARE_TRAINING, RARE_TRAINING)
    return Queue(replace(task, train=train, test=drawn(task.test, KNOWN, RARE)), rare)


def urgent(data_dir: str | None) -> Queue:
    """Sort BANKING77's intents into four queues, each intent into the first that has a part of its name."""
    bank = icl.load_task("banking77", data_dir)
    queue = {
        x: next((name for name, parts in QUEUES.items() if any(y in x for y in parts)), "")
        for x in bank.labels
    }
    train, test = (
        tuple(icl.Example(x.text, queue[x.answers[0]]) for x in rows) for rows in (bank.train, bank.test)
    )
    return _thinned(
        with_labels(icl.Task("", "labels", (), train, test, ""), "urgent", sorted(QUEUES)), "urgent"
    )


def hate18(data_dir: str | None) -> Queue:
    task = icl.load_task("hate18", data_dir)
    return _thinned(task, min(task.labels, key=[x.answers[0] for x in task.train].count))


def many_intents(data_dir: str | None) -> Queue:
    bank = icl.load_task("banking77", data_dir)
    task = with_labels(bank, "21-intents", bank.labels[2::3][:21])
    unknown = take([x for x in bank.test if x.answers[0] not in task.labels], UNKNOWN, 0)
    return Queue(
        replace(task, train=take(task.train, 300, 0), test=take(task.test, KNOWN, 0)), unknown=unknown
    )


TABLES: dict[str, Callable[[str | None], Queue]] = {
    "urgent": urgent,
    "21-intents": many_intents,
    "hate18": hate18,
}


def figures(run: icl.Results, engine: icl.Engine, queue: Queue, row: str) -> dict[str, float]:
    texts, count = [x.text for x in (*queue.task.test, *queue.unknown)], len(queue.task.test)
    predictions = run.predict(texts, row, model=engine)
    right = np.array([each.label in x.answers for each, x in zip(predictions, queue.task.test, strict=False)])
    if queue.rare:
        is_rare = np.array([queue.rare in x.answers for x in queue.task.test])
        return {"rare": right[is_rare].mean(), "common": right[~is_rare].mean()}
    confidences = np.array([each.confidence for each in predictions])
    return {
        "accuracy": right.mean(),
        "calibration_error": calibration_error(confidences[:count], right),
        "unknown_auroc": roc_auc_score(np.arange(len(texts)) < count, confidences),
        "known_kept": (confidences[:count] >= 0.9).mean(),
        "unknown_kept": (confidences[count:] >= 0.9).mean(),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--data-dir")
    parser.add_argument("--tables", nargs="+", default=list(TABLES), choices=TABLES)
    parser.add_argument("--save", type=Path, metavar="FILE.json", required=True)
    args = parser.parse_args()
    engine = icl.Engine.load(args.model, dtype=args.dtype)
    results = json.loads(args.save.read_text()) if args.save.exists() else {}
    for name in (name for name in args.tables if name not in results):
        queue = TABLES[name](args.data_dir)
        run = icl.amplify(engine, queue.task, test=1, reading="free")
        best = run.run.best_row.name
        rows = {row: figures(run, engine, queue, row) for row in dict.fromkeys([*ROWS, best])}
        if queue.rare:  # with so few rows of the rare label, they are not weighed
            few = icl.amplify(engine, queue.task, train=48, test=1, reading="free")
            rows["amplified, 48 rows"] = figures(few, engine, queue, "amplified")
        results[name] = {"model": args.model, "dtype": args.dtype, "best": best, "rows": rows}
        print(
            name,
            run.recipe.ways["amplified"].favour,
            results[name],
            run.held_out["scores"],
            run.combination,
            flush=True,
        )
        write_file(args.save, json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
