"""The task file that would stand beside a table."""

from collections.abc import Sequence
from typing import Any

from pydantic import ValidationError

from icl_engine.errors import ArgumentError, TaskError
from icl_engine.tasks.readers.cells import cell_text
from icl_engine.tasks.readers.columns import INPUT, INSTRUCTION, OUTPUT, listing, spelling, with_chat_columns
from icl_engine.tasks.readers.tables import Table, filled_lines
from icl_engine.tasks.task_file import Files, TaskFile


def describe_table(
    table: Table,
    files: Files,
    input: str | Sequence[str] | None,
    answer: str | None,
    seed: int,
    kind: str | None,
) -> TaskFile:
    columns = [input] if isinstance(input, str | int) else list(input or ())
    if str(answer).strip().casefold() in (str(column).strip().casefold() for column in columns):
        raise ArgumentError(f"the column {answer!r} cannot be both an input and the answer")
    fields: dict[str, Any] = {"input": columns, "answer": answer}
    if not columns or answer in (None, ""):
        fields = _usual_fields(table, files, columns, answer)
    elif kind == "multi-label" and "," in str(answer):  # a column of 0 and 1 for each label
        fields["answer"] = {"Labels": [column.strip() for column in str(answer).split(",")]}
    try:
        return TaskFile.model_validate({"files": files, "seed": seed, **fields})
    except ValidationError as error:
        fault = error.errors()[0]
        raise ArgumentError(f"{fault['loc'][0]} cannot be {fault['input']!r}") from error


def _usual_fields(table: Table, files: Files, columns: Sequence[str], answer: str | None) -> dict[str, Any]:
    """Of Alpaca's form and of chats. An instruction that all rows share is the task's, and any other is input."""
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
