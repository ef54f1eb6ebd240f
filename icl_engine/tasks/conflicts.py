"""Texts that a task's data gives under more than one label. No model can be right on all their rows."""

from collections import defaultdict
from pathlib import PurePath

from icl_engine.scoring.label_errors import Conflict, LabelledRow
from icl_engine.tasks.task import Example, Task, text_key


def conflicts_in(task: Task) -> list[Conflict]:
    """Find the texts whose copies within a group, in the training and test rows, have no label in common."""
    if not task.scorer.ranks:
        return []
    copies: dict[tuple[str, str], list[tuple[str, Example]]] = defaultdict(list)
    for split, examples in (("training", task.train), ("test", task.test)):
        for index, example in enumerate(examples):
            place = PurePath(example.place).name or f"{split} example {index}"  # without the user's folders
            copies[example.group, text_key(example)].append((place, example))
    return [
        Conflict(
            text=rows[0][1].text, rows=[LabelledRow(place=place, label=x.answers[0]) for place, x in rows]
        )
        for rows in copies.values()
        if len(rows) > 1 and not set.intersection(*(set(x.answers) for _, x in rows))
    ]
