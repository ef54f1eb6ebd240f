"""Settings of SetFit and LoRA, tried on four tasks that no result is reported on.

Every finished trial is a line of the file, and is not run again. `rivals.py` has the best settings as its defaults.
"""

import argparse
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
from few_labels import lora_scores, setfit_scores
from intents import eight_intents, with_labels
from rivals import LoraSettings, SetFitSettings

import icl_engine as icl
from icl_engine.cli.options import DEFAULT_MODEL
from icl_engine.execution.opening import open_engine_session
from icl_engine.execution.store import open_store
from icl_engine.experiments.amplify.amplification import Amplification
from icl_engine.files import write_file
from icl_engine.methods.options import AmplifyOptions

TASKS = ("rest14", "conll03", "other-intents", "tweet-hate")
TRIALS = {
    "lora": [LoraSettings(rate, 0.9) for rate in (3e-4, 1e-3, 3e-3)] + [LoraSettings(1e-3, 0.6)],
    "setfit": [
        SetFitSettings(2e-5, -1),
        SetFitSettings(1e-4, 30),
        SetFitSettings(3e-4, 30),
        SetFitSettings(2e-4, 60),
    ],
}


def trial_task(name: str, data_dir: str | None) -> icl.Task:
    """Load a task for trials. Of a task with spans, it keeps the sentences whose spans all have one label."""
    if name == "other-intents":
        return eight_intents(data_dir, first=5)
    task = icl.load_task(name, data_dir)
    if task.kind == "labels":
        return task

    def labelled(rows: tuple[icl.Example, ...]) -> tuple[icl.Example, ...]:
        return tuple(icl.Example(x.text, x.pairs[0][1]) for x in rows if len({y for _, y in x.pairs}) == 1)

    plain = icl.Task(name, "labels", task.labels, labelled(task.train), labelled(task.test), "")
    return with_labels(plain, name, [x for x in task.labels if x != "conflict"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--data-dir")
    parser.add_argument("--rivals", nargs="+", default=list(TRIALS), choices=TRIALS)
    parser.add_argument("--save", type=Path, metavar="FILE.csv", required=True)
    args = parser.parse_args()
    lines = pd.read_csv(args.save).to_dict("records") if args.save.exists() else []
    done = {(x["model"], x["task"], x["settings"]) for x in lines}
    with open_store(None) as store, open_engine_session(args.model, store) as session:
        for name, rival in product(TASKS, args.rivals):
            run = Amplification(trial_task(name, args.data_dir), AmplifyOptions(train=48, test=150))
            for settings in (x for x in TRIALS[rival] if (args.model, name, repr(x)) not in done):
                scores = (
                    lora_scores(session, run, settings) if rival == "lora" else setfit_scores(run, settings)
                )
                accuracy = round(float(np.mean(scores)), 4)
                lines.append(
                    {"model": args.model, "task": name, "settings": repr(settings), "accuracy": accuracy}
                )
                print(lines[-1], flush=True)
                write_file(args.save, pd.DataFrame(lines).to_csv(index=False))


if __name__ == "__main__":
    main()
