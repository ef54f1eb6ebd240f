"""Where a task file's rows come from: files beside it, the data folder, or the Hub."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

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


@dataclass(frozen=True)
class Part:
    """The examples of one file or Hub split."""

    examples: list[Example]
    definition: str  # the instruction that Super-NaturalInstructions data brings along


def read_parts(spec: TaskFile, folder: Path, data_dir: Path | None) -> list[Part]:
    """The training part, then the test part if the data has one."""
    files, hub = spec.files, spec.hub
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
        return table_parts(spec, paths)
    return [_part(str(path), READERS[spec.format](path, files), spec) for path in paths]


def table_parts(spec: TaskFile, tables: Sequence[Table]) -> list[Part]:
    assert spec.files is not None
    # A publisher's blank text is part of the benchmark; in a user's table it is a slip.
    return [
        _part(str(table), read_table(table, files, _columns(spec)), spec, blank_inputs=False)
        for table, files in zip(tables, (spec.files, spec.files.of_test), strict=False)
    ]


def _columns(spec: TaskFile) -> list[str]:
    fields = [*spec.input.values(), *spec.answer.values(), [spec.group] if spec.group else []]
    return list(dict.fromkeys(column for columns in fields for column in columns))


def _part(origin: str, source: Iterable[Row], spec: TaskFile, blank_inputs: bool = True) -> Part:
    rows, wanted = list(source), _columns(spec)
    examples = list(make_examples([select_columns(*row, wanted) for row in rows], spec, blank_inputs))
    if not examples:
        raise TaskError(f"{origin} has no examples")
    definition = rows[0].cells.get("definition") if spec.format == "superni" else None
    paragraphs = definition if isinstance(definition, list) else [definition]
    return Part(examples, "\n".join(cell_text(origin, "Definition", each) for each in paragraphs))
