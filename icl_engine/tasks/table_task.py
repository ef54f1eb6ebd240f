"""The task file that a table stands for: deriving it from the table, and writing it down for its owner to refine."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from pydantic import ValidationError

from icl_engine.errors import ArgumentError, StorageError, TaskError
from icl_engine.files import write_file
from icl_engine.tasks.readers.cells import cell_text
from icl_engine.tasks.readers.columns import INPUT, INSTRUCTION, OUTPUT, listing, spelling, with_chat_columns
from icl_engine.tasks.readers.sources import Source
from icl_engine.tasks.readers.tables import Table, filled_lines
from icl_engine.tasks.task import Task
from icl_engine.tasks.task_file import Files, TaskFile

_PREFACE = """\
# A label's `formats` count as that label in a response, as the label word does.
# Its `synonyms` count as the label in the wrong format.
"""


class TableOptions(NamedTuple):
    """The arguments of `load_task` that say of a table what a task file would."""

    input: str | Sequence[str] | None
    answer: str | None
    encoding: str
    seed: int
    sheet: str | None
    test_file: Any  # a file, a frame or None
    test_sheet: str | None
    kind: str | None
    delimiter: str | None


def describe_table(table: Table, options: TableOptions) -> TaskFile:
    try:
        files = Files(
            train=table.name,
            encoding=options.encoding,
            sheet=options.sheet or None,
            test_sheet=options.test_sheet or None,
            delimiter=options.delimiter,
        )
        return TaskFile.model_validate(
            {"files": files, "seed": options.seed} | _fields(table, files, options)
        )
    except ValidationError as error:
        fault = error.errors()[0]
        raise ArgumentError(f"{fault['loc'][0]} cannot be {fault['input']!r}") from error


def _fields(table: Table, files: Files, options: TableOptions) -> dict[str, Any]:
    input, answer = options.input, options.answer
    columns = [input] if isinstance(input, str | int) else list(input or ())
    # A set of labels may have a column of 0 and 1 for each.
    answers = [x.strip() for x in str(answer).split(",")] if options.kind == "multi-label" else [str(answer)]
    for name in answers:
        if name.strip().casefold() in (str(column).strip().casefold() for column in columns):
            raise ArgumentError(f"the column {name!r} cannot be both an input and the answer")
    if not columns or answer in (None, ""):
        return _usual_fields(table, files, columns, answer)
    return {"input": columns, "answer": {"Labels": answers} if len(answers) > 1 else answer}


def _usual_fields(table: Table, files: Files, columns: Sequence[str], answer: str | None) -> dict[str, Any]:
    """Find the inputs and the answer of a table in Alpaca's form, or of chats.

    An instruction that all rows share is the task's. One that differs between rows is part of the input.
    """
    instructions: set[str] = set()
    has_inputs = False
    for line in map(with_chat_columns, filled_lines(table, files, ())):
        cells = dict(zip(map(spelling, line.names), line.cells, strict=True))
        if not (columns or cells.keys() & {INSTRUCTION, INPUT}) or not (answer or OUTPUT in cells):
            raise TaskError(
                f"{table}: name the columns to use with --input and --answer; there are {listing(line.names)}"
            )
        instructions.add(cell_text(line.place, INSTRUCTION, cells.get(INSTRUCTION)))
        has_inputs = has_inputs or bool(cell_text(line.place, INPUT, cells.get(INPUT)))
    if not instructions:
        raise TaskError(f"{table} has no examples")
    fields: dict[str, Any] = {"input": columns or [INPUT], "answer": answer or OUTPUT}
    if len(instructions) == 1 and (has_inputs or columns):
        return fields | {"instruction": instructions.pop() or None}
    joined = [INSTRUCTION, INPUT] if has_inputs else [INSTRUCTION]
    return fields if columns else fields | {"input": {"Input": joined}}


def write_task_file(target: Path, source: Source, task: Task) -> None:
    """Write the task file for `task`, which was loaded from the tables of `source`."""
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
