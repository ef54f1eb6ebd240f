"""Predictions for a table of any length. The work is stored beside the output until that is whole."""

import codecs
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path

from icl_engine.errors import ArgumentError, StorageError, TaskError
from icl_engine.execution.progress import Progress, bars
from icl_engine.execution.store import open_store
from icl_engine.outputs import make_room
from icl_engine.predict.choosing import Chosen
from icl_engine.predict.predictor import CHUNK, Prediction, Predictor, check_min_confidence
from icl_engine.records import Record
from icl_engine.tasks.readers.cells import cell_text
from icl_engine.tasks.readers.columns import naming_errors, select, spelling
from icl_engine.tasks.readers.delimited import delimiter_of
from icl_engine.tasks.readers.examples import has_input, input_text
from icl_engine.tasks.readers.tables import parquet_schema, read_lines
from icl_engine.tasks.table_writing import Extended, TableWriter
from icl_engine.tasks.task import Example
from icl_engine.tasks.task_file import Files
from icl_engine.tasks.text import Line, encoding_of

PREDICTION = "prediction"
ADDED: dict[str, type] = {PREDICTION: str, "confidence": float, "runner_up": str}


class Labelled(Record):
    out: str
    condition: str
    rows: int
    predicted: int
    empty_texts: int
    below_min_confidence: int
    unreadable: int  # rows that the model cannot take, such as those too long for its context
    calibration_rows: int | None
    calibration_accuracy: float | None
    defused_cells: int


@dataclass(frozen=True)
class NewRows:
    path: Path
    files: Files
    columns: Sequence[str] = ()  # by default the run's own
    group: str | None = None  # a column

    def wanted(self, chosen: Chosen) -> list[str]:
        """Return the columns that are read."""
        inputs = [column for columns in input_fields(chosen, self.columns).values() for column in columns]
        return [*inputs, self.group] if self.group else inputs

    def queries(self, chosen: Chosen, names_errors: bool = False) -> Iterator[tuple[Line, Example]]:
        fields, wanted = input_fields(chosen, self.columns), self.wanted(chosen)
        lines = read_lines(self.path, self.files, wanted)
        for line in naming_errors(lines, wanted) if names_errors else lines:
            row = select(line, wanted)
            if not has_input(row, fields):
                yield line, Example("", ())
                continue
            group = cell_text(row.place, self.group, row.cells[self.group]) if self.group else None
            yield line, chosen.query(input_text(row, fields), group, row.place)


def input_fields(chosen: Chosen, given: Sequence[str]) -> Mapping[str, Sequence[str]]:
    """Return the columns of each of the task's inputs: by name if they have the task's names, or else in order."""
    names, own = chosen.task.input_names, chosen.task.input_columns
    if not (columns := given or own):
        raise ArgumentError("name the column that holds the texts with --input")
    if len(names) == 1:
        return {names[0]: columns}
    if len(columns) != len(names):
        raise ArgumentError(
            f"the run's task has {len(names)} inputs, so give --input for each: {', '.join(names)}"
        )
    for known in (names, own):
        if sorted(map(spelling, known)) == sorted(map(spelling, columns)):
            order = list(map(spelling, known))
            columns = sorted(columns, key=lambda column: order.index(spelling(column)))
    return {name: [column] for name, column in zip(names, columns, strict=True)}


def label_table(
    predictor: Predictor,
    table: NewRows,
    out: Path,
    min_confidence: float,
    progress: bool,
    confidence: bool = True,
) -> Labelled:
    chosen = predictor.chosen
    check_min_confidence(chosen, min_confidence, confidence)
    writer = _writer(table, table.wanted(chosen), out)
    _check_free(out, table.path, table.files.delimiter)
    _survey(chosen, table, writer)
    predictor.check()
    work, tally = out.with_name(f".{out.name}.work"), _Tally()
    with open_store(work) as store:
        if confidence:
            predictor.calibrate(store, progress)
        answer = partial(predictor.predict, store, min_confidence=min_confidence, confidence=confidence)
        with bars(progress) as bar:
            bar.stage("Predicting", writer.rows)
            writer.write(work / "table", _predicted(chosen, answer, table, tally, bar))
        make_room({out: work / "table"})
        (work / "table").replace(out)
    shutil.rmtree(work)
    calibration = predictor.calibration
    return Labelled(
        out=str(out),
        condition=chosen.row.name,
        rows=writer.rows,
        **vars(tally),
        unreadable=predictor.unreadable,
        calibration_rows=calibration.rows if calibration else None,
        calibration_accuracy=calibration.accuracy if calibration else None,
        defused_cells=writer.defused,
    )


@dataclass
class _Tally:
    predicted: int = 0
    empty_texts: int = 0
    below_min_confidence: int = 0


def _predicted(
    chosen: Chosen,
    answer: Callable[[list[Example]], list[Prediction]],
    table: NewRows,
    tally: _Tally,
    bar: Progress,
) -> Iterator[Extended]:
    rows = table.queries(chosen)
    while chunk := list(islice(rows, CHUNK)):
        found = answer([query for _, query in chunk])
        for (line, query), prediction in zip(chunk, found, strict=True):
            tally.predicted += prediction.label is not None
            tally.empty_texts += not query.text
            tally.below_min_confidence += prediction.label is None and prediction.confidence is not None
            yield line, prediction
        bar.advance(len(chunk))


def _survey(chosen: Chosen, table: NewRows, writer: TableWriter) -> None:
    """Read the whole table once, so that a bad row is named before any work."""
    for line, _ in table.queries(chosen, names_errors=True):
        writer.expect(line)
    if not writer.rows:
        raise TaskError(f"{table.path} has no rows")
    if taken := [name for name in writer.header if name.strip() in ADDED]:
        raise TaskError(f"{table.path} has a column {taken[0]!r} already; rename it, so that it is not lost")


def written_suffix(table: Path) -> str:
    """Return the ending of a table's predictions, unless the user names another."""
    return {".xlsm": ".xlsx", ".txt": ".tsv"}.get(table.suffix.lower(), table.suffix.lower())


def _writer(table: NewRows, wanted: Sequence[str], out: Path) -> TableWriter:
    """Make the writer of the output. Where that has the table's format, it keeps its delimiter and its schema."""
    path, suffix = table.path, out.suffix.lower()
    writer = TableWriter(suffix, ADDED, "\t" if suffix == ".tsv" else ",")
    if suffix != written_suffix(path):
        return writer
    if suffix == ".parquet":
        writer.schema = parquet_schema(path)
    elif suffix in (".csv", ".tsv"):
        writer.delimiter = delimiter_of(path, table.files, wanted)
        if codecs.lookup(encoding_of(path, table.files.encoding)).name != "utf-8":
            writer.encoding = "utf-8-sig"  # Excel takes a file with no mark for the system's encoding
    return writer


def _check_free(out: Path, table: Path, delimiter: str | None) -> None:
    """Refuse a file that holds no predictions. One that does is set aside later, if the new ones differ."""
    if not out.exists():
        return
    with suppress(TaskError, StopIteration):
        files = Files(
            train=out.name, delimiter=delimiter if out.suffix.lower() == written_suffix(table) else None
        )
        if not out.samefile(table) and set(ADDED) <= set(next(read_lines(out, files, list(ADDED))).names):
            return
    raise StorageError(f"{out} exists and is not an earlier output of predict; choose another --out")
