"""Parts of BANKING77, as someone with support tickets would have them."""

from dataclasses import replace

import icl_engine as icl


def eight_intents(data_dir: str | None) -> icl.Task:
    """Return a task of every tenth intent in sorted order, with the instruction that a user's table would get."""
    task = icl.load_task("banking77", data_dir)
    labels = task.labels[::10]
    train, test = (tuple(x for x in rows if x.answers[0] in labels) for rows in (task.train, task.test))
    instruction = f"Classify the input as one of: {', '.join(labels)}."
    return replace(task, name="8-intents", labels=labels, train=train, test=test, instruction=instruction)
