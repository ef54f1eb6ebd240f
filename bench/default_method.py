"""Compares the methods on training rows alone, of tasks that no recorded result is measured on."""

import argparse
from dataclasses import replace
from pathlib import Path

from common import save

import icl_engine as icl
from icl_engine.cli.options import DEFAULT_MODEL
from icl_engine.tasks.sampling import take

TASKS = ("sample", "tweet-hate", "superni-645")
METHODS = ("tuned", "distilled", "attribution", "final-word")
TRAIN, HELD_OUT = 32, 40


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-dir")
    parser.add_argument("--save", type=Path, metavar="FILE")
    args, engine, found = parser.parse_args(), icl.Engine.load(DEFAULT_MODEL), {}
    for name in TASKS:
        task = icl.load_task(name, args.data_dir)
        held_out = take(task.train, HELD_OUT, 0)
        task = replace(task, train=[row for row in task.train if row not in held_out], test=held_out)
        for method in METHODS:
            search = "race" if method in ("attribution", "final-word") else None
            accuracy = icl.amplify(engine, task, method=method, search=search, train=TRAIN).accuracy
            found.setdefault(name, {})[method] = accuracy
            print(name, method, accuracy, flush=True)
    save(args.save, found)


if __name__ == "__main__":
    main()
