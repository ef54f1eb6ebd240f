"""Writing down the task file that a table stands for, for its owner to refine."""

import os
from pathlib import Path
from typing import Any

import yaml

from icl_engine.errors import ArgumentError, StorageError
from icl_engine.files import write_file
from icl_engine.tasks.loading import Source
from icl_engine.tasks.task import Task

_PREFACE = """\
# A label's `formats` count as that label in a response, as the label word does.
# Its `synonyms` count as the label in the wrong format.
"""


def write_task_file(target: Path, source: Source, task: Task) -> None:
    """`task` was loaded from the tables of `source`."""
    if target.suffix.lower() not in (".yaml", ".yml"):
        raise ArgumentError(f"a task file's name must end in .yaml, and {target} does not")
    if os.path.lexists(target):
        raise StorageError(f"{target} exists already; choose another name, or remove it")
    spec, tables = source.spec, [Path(str(table)) for table in source.tables]
    assert spec.files is not None
    locations = [os.path.relpath(x.parent.resolve() / x.name, target.parent.resolve()) for x in tables]
    reading = spec.files.model_dump(
        include={"encoding", "sheet", "test_sheet", "delimiter"}, exclude_none=True
    )
    content: dict[str, Any] = {
        "version": spec.version,
        "name": task.name,
        "kind": task.kind,
        "instruction": task.instruction,
        "files": dict(zip(("train", "test"), locations, strict=False)) | reading,
        "input": {name: x[0] if len(x) == 1 else list(x) for name, x in spec.input.items()},
        "answer": {name: x[0] if len(x) == 1 else list(x) for name, x in spec.answer.items()},
        "seed": spec.seed,
    }
    if task.labels:
        content["labels"] = {label: {"formats": [], "synonyms": []} for label in task.labels}
    text = yaml.safe_dump(content, sort_keys=False, allow_unicode=True)
    write_file(target, (_PREFACE if task.labels else "") + text)
