"""Loading a task: built in, or a user's task file, table or Super-NaturalInstructions file."""

from collections.abc import Sequence
from pathlib import Path

from pydantic import ValidationError

from icl_engine.analysis.limits import USUAL_LIMIT
from icl_engine.arguments import suggestion
from icl_engine.errors import ArgumentError, TaskError
from icl_engine.files import PathLike
from icl_engine.tasks.documents import read_document
from icl_engine.tasks.examples import has_closed_answers, labels_in
from icl_engine.tasks.sampling import Split, sample_in_order, split_halves, split_stratified
from icl_engine.tasks.sources import Part, read_parts
from icl_engine.tasks.tables import TABLE_SUFFIXES, read_table
from icl_engine.tasks.task import Task, text_key
from icl_engine.tasks.task_file import METRICS, Files, TaskFile

BUILTIN_FOLDER = Path(__file__).with_name("builtin")
_MAX_NEW_TOKENS = {"labels": USUAL_LIMIT, "open": USUAL_LIMIT, "spans": 160, "generation": 128}


def builtin_names() -> list[str]:
    return sorted(path.stem for path in BUILTIN_FOLDER.glob("*.yaml"))


def describe_builtin(name: str) -> TaskFile:
    return read_document(BUILTIN_FOLDER / f"{name}.yaml", TaskFile)


def load_task(
    name_or_file: PathLike,
    data_dir: PathLike | None = None,
    input: str | Sequence[str] | None = None,
    answer: str | None = None,
    *,
    instruction: str | None = None,
    encoding: str = "utf-8",
    seed: int = 0,
) -> Task:
    """`input` and `answer` name a table's columns, and `seed` splits it. `instruction` overrides any."""
    path = _find(str(name_or_file))
    suffix = path.suffix.lower()
    if suffix in TABLE_SUFFIXES:
        spec = describe_table(path, input, answer, encoding, seed)
    elif suffix not in (".yaml", ".yml", ".json"):
        raise TaskError(f"{path} is no task: its name must end in .yaml, .json, {', '.join(TABLE_SUFFIXES)}")
    elif input or answer:
        raise ArgumentError(f"--input and --answer name the columns of a table, and {name_or_file} is none")
    elif suffix == ".json":
        fields = {"input": "input", "answer": "output", "files": Files(train=path.name, encoding=encoding)}
        spec = TaskFile.model_validate({"format": "superni", "split": "halves", **fields})
    else:
        spec = read_document(path, TaskFile)
        if spec.files and encoding != "utf-8":
            spec = spec.model_copy(update={"files": spec.files.model_copy(update={"encoding": encoding})})
    if instruction is not None:
        spec = spec.model_copy(update={"instruction": instruction})
    folder = Path(data_dir).expanduser() if data_dir is not None else None
    return _assemble(path, spec, read_parts(spec, path.parent, folder))


def describe_table(
    path: Path, input: str | Sequence[str] | None, answer: str | None, encoding: str, seed: int
) -> TaskFile:
    """The task file that would stand beside a table."""
    files = Files(train=path.name, encoding=encoding)
    if not input or not answer:
        next(read_table(path, files, wanted=()), None)  # raises, with the columns to choose from
    columns = [input] if isinstance(input, str) else list(input or ())
    if str(answer).strip().casefold() in (str(column).strip().casefold() for column in columns):
        raise ArgumentError(f"the column {answer!r} cannot be both an input and the answer")
    try:
        return TaskFile.model_validate({"files": files, "input": columns, "answer": answer, "seed": seed})
    except ValidationError as error:
        fault = error.errors()[0]
        raise ArgumentError(f"{fault['loc'][0]} cannot be {fault['input']!r}") from error


def _find(name: str) -> Path:
    if name in builtin_names():
        return BUILTIN_FOLDER / f"{name}.yaml"
    path = Path(name).expanduser()
    if path.is_file():
        return path
    if path.suffix or len(path.parts) > 1:
        raise TaskError(f"there is no file {path}")
    raise TaskError(f"{name!r} is neither a file nor a built-in task; {suggestion(name, builtin_names())}")


def _assemble(path: Path, spec: TaskFile, parts: list[Part]) -> Task:
    placed = [each for part in parts for each in part.placed]
    kind = spec.kind or ("labels" if spec.labels or has_closed_answers(placed) else "open")
    labels = tuple(spec.labels) or (labels_in(placed) if kind == "labels" else ())
    if kind == "labels" and len(labels) < 2:
        raise TaskError(f"{path}: every answer is {labels[0]!r}, and a task needs two labels at least")
    train, test = _split(spec, parts, by_label=kind == "labels")
    if not train or not test:
        texts = len({text_key(example) for _, example in placed})
        count = f"{len(placed)}" if texts == len(placed) else f"{len(placed)}, with {texts} different texts"
        raise TaskError(f"{path}: too few examples ({count}) to have some to train and some to test")
    instruction = parts[0].definition or _default_instruction(kind, labels, spec)
    return Task(
        name=spec.name or path.stem,
        kind=kind,
        labels=labels,
        train=train,
        test=test,
        instruction=(instruction if spec.instruction is None else spec.instruction).strip(),
        max_new_tokens=spec.max_new_tokens or _MAX_NEW_TOKENS[kind],
        metric=spec.metric or METRICS[kind][0],
        categories={group: category for category, groups in spec.categories.items() for group in groups},
        formats={word: label.formats for word, label in spec.labels.items() if label.formats},
        synonyms={word: label.synonyms for word, label in spec.labels.items() if label.synonyms},
        replies={word: label.replies for word, label in spec.labels.items() if label.replies},
        input_names=tuple(spec.input),
        answer_name=next(iter(spec.answer)),
        limit_is_fixed=spec.max_new_tokens is not None,
    )


def _split(spec: TaskFile, parts: list[Part], by_label: bool) -> Split:
    train, *rest = (tuple(example for _, example in part.placed) for part in parts)
    if not rest and spec.split == "stratified":
        return split_stratified(train, spec.test_size or len(train) // 2, spec.seed, by_label)
    train, test = (train, rest[0]) if rest else split_halves(train)
    return train, sample_in_order(test, spec.test_size, spec.seed)


def _default_instruction(kind: str, labels: Sequence[str], spec: TaskFile) -> str:
    if kind == "labels":
        return f"Classify the input as one of: {', '.join(labels)}."
    if kind == "spans":
        return "List the spans of the input that matter, each with its label."
    return f"Reply with the {next(iter(spec.answer)).lower()} for the input, and nothing else."
