"""List the built-in tasks, or check one and show its counts, labels and a prompt. Loads no model."""

import argparse
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Any

from icl_engine.cli.options import add_json_option, add_task_options, print_json, source_from
from icl_engine.errors import ArgumentError, TaskError

if TYPE_CHECKING:
    from icl_engine.tasks.task import Task

_PREVIEW_SHOTS = 2
_SHOWN_CHARACTERS = 60


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_task_options(parser, None)
    parser.add_argument(
        "--write", type=Path, metavar="FILE.yaml", help="write the task file for a table, to refine"
    )
    add_json_option(parser)


def run(args: argparse.Namespace) -> None:
    from icl_engine.tasks.loading import task_of
    from icl_engine.tasks.readers.tables import TABLE_SUFFIXES
    from icl_engine.tasks.table_task import write_task_file

    source = None if args.task is None else source_from(args)
    if args.write and not (source and source.tables):
        raise ArgumentError(
            f"--write needs a table to describe: a file ending in {', '.join(TABLE_SUFFIXES)}"
        )
    if source is None:
        _list_tasks(args.json)
        return
    task = task_of(source, args.instruction)
    overview = _overview(task, args.seed)
    if args.write:
        write_task_file(args.write, source, task)
        overview["written"] = str(args.write)
    (print_json if args.json else _show_overview)(overview)


def _list_tasks(as_json: bool) -> None:
    from icl_engine.tasks.loading import builtin_names, describe_builtin

    specs = {name: describe_builtin(name) for name in builtin_names()}
    tasks = [{"name": name, "kind": spec.kind, "about": spec.about} for name, spec in specs.items()]
    if as_json:
        print_json({"tasks": tasks})
    else:
        _print_table(["Task", "Kind", "About"], [list(entry.values()) for entry in tasks])


def _overview(task: "Task", seed: int) -> dict[str, Any]:
    from icl_engine.tasks.conflicts import conflicts_in
    from icl_engine.tasks.demonstrations.choosing import choose_demonstrations
    from icl_engine.tasks.prompts import build_prompt
    from icl_engine.tasks.task import unseen_in_test

    try:
        (demonstrations,) = choose_demonstrations(task, task.test[:1], "random", _PREVIEW_SHOTS, seed)
    except TaskError:  # a task too small for demonstrations still has a zero-shot prompt
        demonstrations = ()
    train, test = (
        Counter(label for x in split for label in task.scorer.labels_of(x))
        for split in (task.train, task.test)
    )
    return {
        "name": task.name,
        "kind": task.kind,
        "metric": task.metric,
        "train": len(task.train),
        "test": len(task.test),
        "repeated_rows": len(task.train) - len(unseen_in_test(task)),
        "conflicts": [conflict.as_json() for conflict in conflicts_in(task)],
        "labels": {label: {"train": train[label], "test": test[label]} for label in task.labels},
        "prompt": build_prompt(task, task.test[0], demonstrations),
        "answers": list(task.test[0].answers),
    }


def _show_overview(overview: dict[str, Any]) -> None:
    counts = [[overview[key] for key in ("name", "kind", "metric", "train", "test")]]
    _print_table(["Task", "Kind", "Metric", "Train", "Test"], counts)
    if overview["repeated_rows"]:
        print(f"Training rows that repeat a test text, and are not trained on: {overview['repeated_rows']:,}")
    if conflicts := overview["conflicts"]:
        print(f"Texts that have more than one label: {len(conflicts):,}")
        rows = [
            [each["text"][:_SHOWN_CHARACTERS], x["label"], x["place"]]
            for each in conflicts
            for x in each["rows"]
        ]
        _print_table(["Text", "Label", "Row"], rows)
    if overview["labels"]:
        _print_table(["Label", "Train", "Test"], [[x, *n.values()] for x, n in overview["labels"].items()])
    turns = [[message["role"], message["content"]] for message in overview["prompt"]]
    _print_table(
        ["Role", "Prompt for the first test example"], [*turns, ["(expected)", overview["answers"][0]]]
    )
    if "written" in overview:
        print(f"Wrote {overview['written']}")


def _print_table(headings: list[str], rows: list[list[Any]]) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    from icl_engine.report.figures import printable

    table = Table(*(Column(heading, overflow="fold") for heading in headings), box=box.SIMPLE_HEAD)
    for row in rows:
        # Text is never read as markup.
        table.add_row(*(Text("\n".join(map(printable, str(cell).split("\n")))) for cell in row))
    Console().print(table)
