"""Writing down the task file that a table stands for, for its owner to refine."""

import os
from pathlib import Path
from typing import Any

import yaml

from icl_engine.errors import ArgumentError, StorageError
from icl_engine.files import write_file
from icl_engine.tasks.task import Task
from icl_engine.tasks.task_file import TaskFile

_PREFACE = """\
# A label's `formats` count as that label in a response, as the label word does.
# Its `synonyms` count as the label in the wrong format.
"""


def write_task_file(target: Path, table: Path, spec: TaskFile, task: Task) -> None:
    """`spec` describes `table`, and `task` was loaded from it."""
    if target.suffix.lower() not in (".yaml", ".yml"):
        raise ArgumentError(f"a task file's name must end in .yaml, and {target} does not")
    if os.path.lexists(target):
        raise StorageError(f"{target} exists already; choose another name, or remove it")
    assert spec.files is not None
    location = os.path.relpath(table.parent.resolve() / table.name, target.parent.resolve())
    content: dict[str, Any] = {
        "version": spec.version,
        "name": task.name,
        "kind": task.kind,
        "instruction": task.instruction,
        "files": {"train": location, "encoding": spec.files.encoding},
        "input": {name: column for name, (column,) in spec.input.items()},
        "answer": {name: column for name, (column,) in spec.answer.items()},
        "seed": spec.seed,
    }
    if task.labels:
        content["labels"] = {label: {"formats": [], "synonyms": []} for label in task.labels}
    text = yaml.safe_dump(content, sort_keys=False, allow_unicode=True)
    write_file(target, (_PREFACE if task.labels else "") + text)
