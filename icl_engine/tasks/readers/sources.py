"""Where a task file's rows come from: files beside it, the data folder, or the Hub."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from icl_engine.errors import TaskError
from icl_engine.tasks.readers.cells import cell_text
from icl_engine.tasks.readers.columns import select_columns
from icl_engine.tasks.readers.corpora import READERS, require
from icl_engine.tasks.readers.examples import make_examples
from icl_engine.tasks.readers.hub import read_hub
from icl_engine.tasks.readers.tables import Table, read_table
from icl_engine.tasks.task import Example, MissingDataError
from icl_engine.tasks.task_file import TaskFile
from icl_engine.tasks.text import Row

BUILTIN_FOLDER = Path(__file__).parents[1] / "builtin"


class Source(NamedTuple):
    """A task whose description has been found, and whose examples have not been read yet."""

    origin: Table  # a task file, or the table of training rows
    spec: TaskFile
    tables: Sequence[Table] = ()  # the training and test tables, where no task file names them
    data_dir: Path | None = None
    options: Mapping[str, Any] = {}  # the arguments of `load_task` that it was found with


class Part(NamedTuple):
    """The examples of one file or Hub split."""

    examples: list[Example]
    definition: str  # the instruction that Super-NaturalInstructions data brings along


def read_parts(source: Source) -> list[Part]:
    """Read the training part, and then the test part if the data has one."""
    origin, spec, tables, data_dir, _ = source
    if tables or not isinstance(origin, Path):
        return _table_parts(spec, tables)
    files, hub, folder = spec.files, spec.hub, origin.parent
    beside = files is not None and (folder / files.train).exists()
    if hub and not (files and (beside or data_dir)):
        spec = spec.model_copy(update={"input": hub.input or spec.input, "answer": hub.answer or spec.answer})
        splits = filter(None, [hub.train, hub.test])
        return [_part(f"{hub.path} ({split})", read_hub(hub, split, spec.format), spec) for split in splits]
    assert files is not None  # the schema asks for one source at least
    if data_dir is None and not beside and folder == BUILTIN_FOLDER:
        raise MissingDataError(
            f"the task cannot be downloaded: give --data-dir, a folder that holds {files.train}"
        )
    root = folder if beside or data_dir is None else data_dir
    paths = [require(root / name) for name in filter(None, [files.train, files.test])]
    if spec.format == "table":
        return _table_parts(spec, paths)
    return [_part(str(path), READERS[spec.format](path, files), spec) for path in paths]


def _table_parts(spec: TaskFile, tables: Sequence[Table]) -> list[Part]:
    assert spec.files is not None
    test_files = spec.files.model_copy(update={"sheet": spec.files.test_sheet or spec.files.sheet})
    # A publisher's blank text is part of the benchmark; in a user's table it is a slip.
    return [
        _part(str(table), read_table(table, files, _columns(spec)), spec, blank_inputs=False)
        for table, files in zip(tables, (spec.files, test_files), strict=False)
    ]


def _columns(spec: TaskFile) -> list[str]:
    fields = [*spec.input.values(), *spec.answer.values(), [spec.group] if spec.group else []]
    return list(dict.fromkeys(column for columns in fields for column in columns))


def _part(origin: str, read_rows: Iterable[Row], spec: TaskFile, blank_inputs: bool = True) -> Part:
    rows, wanted = list(read_rows), _columns(spec)
    examples = list(make_examples([select_columns(*row, wanted) for row in rows], spec, blank_inputs))
    if not examples:
        raise TaskError(f"{origin} has no examples")
    definition = rows[0].cells.get("definition") if spec.format == "superni" else None
    paragraphs = definition if isinstance(definition, list) else [definition]
    return Part(examples, "\n".join(cell_text(origin, "Definition", each) for each in paragraphs))
