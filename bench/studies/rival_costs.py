"""The training time and the size of a tuned mask, `combined` and their rivals, on one task's 48 rows in one run."""

import argparse
import json
import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from few_labels import alone_with
from rivals import Cost, LoraSettings, SetFitSettings, setfit_logprobs, train_lora

import icl_engine as icl
from icl_engine.benchmark.machine import describe
from icl_engine.cli.options import DEFAULT_MODEL
from icl_engine.execution.local.session import EngineSession
from icl_engine.execution.opening import open_engine_session
from icl_engine.execution.store import open_store
from icl_engine.experiments.amplify.amplification import Amplification
from icl_engine.files import write_file
from icl_engine.methods.finders import find
from icl_engine.methods.options import AmplifyOptions


def costs(session: EngineSession, task: icl.Task) -> Iterator[tuple[str, Cost]]:
    options = AmplifyOptions(train=48, test=1)
    run = Amplification(task, options)
    training = run.training[""]
    session.engine.next_token_logits(["Load the weights."])
    width = run.retriever.embed([f"Load the encoder at {time.time()}."]).shape[1]

    started = time.perf_counter()
    mask = find(session, training).intervention
    yield "tuned", Cost(time.perf_counter() - started, mask.gains.nbytes)
    _, conditions, validation = alone_with(session, run, mask)
    validation.with_weights(conditions)
    yield (
        "combined",
        Cost(time.perf_counter() - started, mask.gains.nbytes + 4 * (width + 1) * len(task.labels)),
    )

    started = time.perf_counter()
    patches = find(session, Amplification(task, replace(options, method="i2cl")).training[""]).intervention
    yield "i2cl", Cost(time.perf_counter() - started, sum(patch.vector.nbytes for patch in patches))
    with tempfile.TemporaryDirectory() as folder:
        yield "lora", train_lora(session, training, LoraSettings(), Path(folder))
    yield "setfit", setfit_logprobs(training, SetFitSettings(), ["One text."])[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--task", default="sst2")
    parser.add_argument("--data-dir")
    parser.add_argument("--save", type=Path, metavar="FILE.json", required=True)
    args = parser.parse_args()
    engine, task = icl.Engine.load(args.model, "cpu", "bfloat16"), icl.load_task(args.task, args.data_dir)
    found = {"model": args.model, "task": args.task, "machine": describe(engine.device), "rows": {}}
    with open_store(None) as store, open_engine_session(engine, store) as session:
        for name, cost in costs(session, task):
            found["rows"][name] = cost._asdict()
            print(name, cost, flush=True)
    write_file(args.save, json.dumps(found, indent=1) + "\n")


if __name__ == "__main__":
    main()
