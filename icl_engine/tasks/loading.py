"""Loading a task: built in, or a user's task file, table or Super-NaturalInstructions file."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from icl_engine.arguments import check_choice, suggestion
from icl_engine.errors import ArgumentError, TaskError
from icl_engine.files import PathLike
from icl_engine.scoring.scorers import SCORERS
from icl_engine.tasks.answers import has_closed_answers, labels_in, refuse_lists_of_labels, respellings
from icl_engine.tasks.documents import read_document
from icl_engine.tasks.readers.frames import Frame, frame_name, is_a, is_frame
from icl_engine.tasks.readers.sources import BUILTIN_FOLDER, Part, Source, read_parts
from icl_engine.tasks.readers.tables import TABLE_SUFFIXES, InMemory, Table, is_table, table_file
from icl_engine.tasks.readers.workbooks import WORKBOOK_SUFFIXES
from icl_engine.tasks.sampling import Split, sample_in_order, split_halves, split_stratified
from icl_engine.tasks.table_task import TableOptions, describe_table
from icl_engine.tasks.task import Example, Loaded, Task, TaskSource, text_key
from icl_engine.tasks.task_file import TaskFile, checked_delimiter


def builtin_names() -> list[str]:
    return sorted(path.stem for path in BUILTIN_FOLDER.glob("*.yaml"))


def describe_builtin(name: str) -> TaskFile:
    return read_document(BUILTIN_FOLDER / f"{name}.yaml", TaskFile)


def load_task(
    name_or_file: "PathLike | Frame",
    data_dir: PathLike | None = None,
    input: str | Sequence[str] | None = None,
    answer: str | None = None,
    *,
    instruction: str | None = None,
    encoding: str = "utf-8",
    seed: int = 0,
    sheet: str | None = None,
    test_file: "PathLike | Frame | None" = None,
    test_sheet: str | None = None,
    kind: str | None = None,
    delimiter: str | None = None,
) -> Task:
    """Load a task.

    Args:
        name_or_file: A built-in task's name, a task file, a table's file, a DataFrame or a `datasets.Dataset`.
        data_dir: A folder that holds the files of the built-in tasks, which are otherwise downloaded.
        input: The table's column of inputs, or several.
        answer: The table's column of answers. For `multi-label`, it may name a 0/1 column for each label, as "a,b,c".
        instruction: The text that opens every prompt, in place of the task's own.
        encoding: The encoding of a text file.
        seed: The seed with which a table is split into training and test rows.
        sheet: The sheet of an Excel workbook; by default the first.
        test_file: A table of test rows. The first table then trains whole.
        test_sheet: The sheet that holds the test rows.
        kind: The kind of task, such as "labels" or "open"; by default it follows from how often the answers repeat.
        delimiter: The character between the cells of a text file.
    """
    options = TableOptions(input, answer, encoding, seed, sheet, test_file, test_sheet, kind, delimiter)
    return task_of(find_source(name_or_file, data_dir, options), instruction)


def find_source(given: Any, data_dir: PathLike | None, options: TableOptions) -> Source:
    options = options._replace(delimiter=checked_delimiter(options.delimiter))
    if is_a(given, "datasets", "DatasetDict"):
        raise ArgumentError(
            f"a DatasetDict has several splits ({', '.join(given)}): give one, and another as test_file"
        )
    origin = InMemory(frame_name(given), given) if is_frame(given) else _find(_name_of(given))
    if isinstance(origin, InMemory) or is_table(origin, options.encoding):
        tables = _tables(origin, options)
        return Source(
            origin, _of_kind(describe_table(origin, options), options.kind), tables, None, options._asdict()
        )
    spec = _of_kind(_described(origin, options), options.kind)
    if options.input or options.answer:
        raise ArgumentError(f"--input and --answer name the columns of a table, and {given} is none")
    if options.sheet or options.test_sheet or options.test_file is not None:
        raise ArgumentError(f"--sheet and --test-file go with a table, and {given} is none")
    folder = None if data_dir is None else Path(data_dir).expanduser()
    return Source(origin, spec, (), folder, options._asdict() | {"data_dir": folder})


def _of_kind(spec: TaskFile, kind: str | None) -> TaskFile:
    if kind is None:
        return spec
    check_choice("kind", kind, SCORERS)
    try:
        return TaskFile.model_validate(spec.model_dump(exclude_unset=True) | {"kind": kind})
    except ValidationError as error:
        cause = error.errors()[0]["msg"].removeprefix("Value error, ")
        raise ArgumentError(f"--kind {kind} does not suit the task: {cause}") from error


def _name_of(given: Any) -> str:
    if not isinstance(given, str | os.PathLike):
        raise ArgumentError(
            f"a task is a name, a file, a DataFrame or a datasets.Dataset, not a {type(given).__name__}"
        )
    return os.fspath(given)


def _tables(train: Table, options: TableOptions) -> list[Table]:
    """Return the table of training rows, and then the table of test rows if there is one."""
    tables, test = [train], options.test_file
    if is_frame(test):
        tables.append(InMemory(f"test {frame_name(test)}", test))
    elif test is not None:
        tables.append(table_file(_name_of(test)))
    elif options.test_sheet:  # another sheet of the same workbook
        tables.append(train)
    has_workbook = any(str(table).lower().endswith(WORKBOOK_SUFFIXES) for table in tables)
    if (options.sheet or options.test_sheet) and not has_workbook:
        raise ArgumentError(f"--sheet names a sheet of an Excel workbook, and {train} is none")
    return tables


def _described(path: Path, options: TableOptions) -> TaskFile:
    """Read a task file, or describe a Super-NaturalInstructions file as one."""
    suffix = path.suffix.lower()
    overrides = {"delimiter": options.delimiter} if options.delimiter else {}
    if options.encoding != "utf-8":
        overrides["encoding"] = options.encoding
    if suffix == ".json":
        fields = {"input": "input", "answer": "output", "files": {"train": path.name, **overrides}}
        return TaskFile.model_validate({"format": "superni", "split": "halves", **fields})
    if suffix not in (".yaml", ".yml"):
        raise TaskError(f"{path} is no task: its name must end in .yaml, {', '.join(TABLE_SUFFIXES)}")
    spec = read_document(path, TaskFile)
    if spec.files:
        return spec.model_copy(update={"files": spec.files.model_copy(update=overrides)})
    return spec


def _find(name: str) -> Path:
    if name in builtin_names():
        return BUILTIN_FOLDER / f"{name}.yaml"
    path = Path(name).expanduser()
    if path.is_file():
        return path
    if path.suffix or len(path.parts) > 1:
        raise TaskError(f"there is no file {path}")
    raise TaskError(f"{name!r} is neither a file nor a built-in task; {suggestion(name, builtin_names())}")


def task_of(source: Source, instruction: str | None) -> Task:
    """Read the examples of a source, and make its task. `instruction` replaces the task's own."""
    path, spec, parts = source.origin, source.spec, read_parts(source)
    if spec.kind is None and spec.format == "table":
        refuse_lists_of_labels([each for part in parts for each in part.examples])
    as_labels = parts if spec.labels else _spelled_alike(parts)
    examples = [each for part in as_labels for each in part.examples]
    kind = spec.kind or ("labels" if spec.labels or has_closed_answers(examples) else "open")
    scorer = SCORERS[kind]
    parts = as_labels if scorer.classifies else parts
    labels = tuple(spec.labels) or (labels_in(examples) if scorer.classifies else ())
    if scorer.classifies and len(labels) < 2:
        raise TaskError(f"{path}: every answer is {''.join(labels)!r}, and a task needs two labels at least")
    train, test = _split(spec, parts, by_label=scorer.ranks)
    if not train or not test:
        texts = len({text_key(example) for example in examples})
        count = (
            f"{len(examples)}" if texts == len(examples) else f"{len(examples)}, with {texts} different texts"
        )
        raise TaskError(f"{path}: too few examples ({count}) to have some to train and some to test")
    (answer_name,) = spec.answer
    default = parts[0].definition or scorer.default_instruction(labels, answer_name)
    opening = next(text for text in (instruction, spec.instruction, default) if text is not None)
    task = Task(
        name=spec.name or Path(path.name).stem,
        kind=kind,
        labels=labels,
        train=train,
        test=test,
        instruction=opening.strip(),
        max_new_tokens=spec.max_new_tokens or scorer.token_limit,
        metric=spec.metric or scorer.metrics[0],
        categories={group: category for category, groups in spec.categories.items() for group in groups},
        formats={word: label.formats for word, label in spec.labels.items() if label.formats},
        synonyms={word: label.synonyms for word, label in spec.labels.items() if label.synonyms},
        replies={word: label.replies for word, label in spec.labels.items() if label.replies},
        input_names=tuple(spec.input),
        answer_name=answer_name,
        limit_is_fixed=spec.max_new_tokens is not None,
        input_columns=tuple(column for columns in spec.input.values() for column in columns),
        answer_columns=tuple(spec.answer[answer_name]),
    )
    return with_source(task, path, {**source.options, "instruction": instruction})


def with_source(task: Task, origin: Table, options: Mapping[str, Any]) -> Task:
    """Return the task with a note of the file and the options that it was loaded from."""
    given = {name: value for name, value in options.items() if value is not None and not is_frame(value)}
    given |= {x: Path(given[x]).expanduser().absolute() for x in ("test_file", "data_dir") if x in given}
    name = None
    if isinstance(origin, Path):
        name = (
            origin.stem
            if origin.parent == BUILTIN_FOLDER and origin.suffix == ".yaml"
            else str(origin.absolute())
        )
    plain = json.loads(json.dumps(given, default=lambda x: x.tolist() if hasattr(x, "tolist") else str(x)))
    source = TaskSource(name, plain, is_frame(options.get("test_file")))
    return replace(task, loaded=Loaded(source, task.digests))


def _spelled_alike(parts: list[Part]) -> list[Part]:
    """Give each label that is a number one spelling in all the parts."""
    if not (renamed := respellings([part.examples for part in parts])):
        return parts

    def respelled(example: Example) -> Example:
        return replace(example, answers=tuple(dict.fromkeys(renamed.get(x, x) for x in example.answers)))

    return [part._replace(examples=list(map(respelled, part.examples))) for part in parts]


def _split(spec: TaskFile, parts: list[Part], by_label: bool) -> Split:
    train, *rest = (tuple(part.examples) for part in parts)
    if not rest and spec.split == "stratified":
        return split_stratified(train, spec.test_size or len(train) // 2, spec.seed, by_label)
    train, test = (train, rest[0]) if rest else split_halves(train)
    return train, sample_in_order(test, spec.test_size, spec.seed)
