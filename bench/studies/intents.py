"""Parts of BANKING77, as someone with support tickets would have them."""

from collections.abc import Sequence
from dataclasses import replace

import icl_engine as icl


def with_labels(task: icl.Task, name: str, labels: Sequence[str]) -> icl.Task:
    """Return the rows of a task that have these labels, with the instruction that a user's table would get."""
    train, test = (tuple(x for x in rows if x.answers[0] in labels) for rows in (task.train, task.test))
    instruction = f"Classify the input as one of: {', '.join(labels)}."
    return replace(task, name=name, labels=tuple(labels), train=train, test=test, instruction=instruction)


def eight_intents(data_dir: str | None, first: int = 0) -> icl.Task:
    """Return a task of every tenth intent in sorted order, from the `first` on."""
    task = icl.load_task("banking77", data_dir)
    return with_labels(task, "8-intents", task.labels[first::10])
