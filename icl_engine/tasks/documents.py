"""The one YAML reader: safe, bounded, and checked against a schema."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar, TypeVar, get_args

import yaml
from pydantic import BaseModel, ConfigDict, ValidationError

from icl_engine.arguments import suggestion
from icl_engine.errors import TaskError
from icl_engine.files import PathLike
from icl_engine.tasks.text import read_text

MAX_BYTES = 4 * 2**20
MAX_DEPTH = 20
MAX_VALUES = 100_000  # in a document, with every alias written out

Schema = TypeVar("Schema", bound=BaseModel)


class Section(BaseModel):
    """A part of a document's schema."""

    model_config = ConfigDict(frozen=True, extra="forbid")


class _Loader(yaml.CSafeLoader):
    """This loader leaves `no`, `007` and `1.10` as typed, since they may be labels. The schema converts the rest."""

    yaml_implicit_resolvers: ClassVar[dict] = {}  # type: ignore[misc]

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(
                    problem=f"{key.value!r} is given twice", problem_mark=key.start_mark
                )
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


for _tag, _pattern in {
    "null": "null|~|",
    "bool": "true|false",
    "int": "0|-?[1-9][0-9]{0,17}",
    "float": r"-?(?:0|[1-9][0-9]{0,6})\.(?!0000)(?:0|[0-9]{0,6}[1-9])",
    "merge": "<<",
}.items():
    _Loader.add_implicit_resolver(f"tag:yaml.org,2002:{_tag}", re.compile(rf"(?:{_pattern})\Z"), None)


def read_document(path: PathLike, schema: type[Schema]) -> Schema:
    """Read a YAML file into `schema`. If that has a field `version`, its default is the newest version accepted."""
    text = read_text(Path(path), limit=MAX_BYTES, remedy="save the file as UTF-8")
    try:
        _check_limits(text)
        content = yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise TaskError(f"{path}{line}: {' '.join(filter(None, [error.context, error.problem]))}") from error
    except yaml.YAMLError as error:
        raise TaskError(f"{path} is not YAML: {error}") from error
    if content is None:
        raise TaskError(f"{path} is empty")
    _check_version(path, content, schema)
    try:
        return schema.model_validate(content, extra="forbid")
    except ValidationError as error:
        # A misspelt key also leaves a key missing; the spelling is the cause.
        fault = min(error.errors(), key=lambda each: each["type"] != "extra_forbidden")
        line_number, keys = _locate(yaml.compose(text, _Loader), fault["loc"])
        raise TaskError(f"{path}, line {line_number}: {_explain(fault, keys, schema)}") from error


def _check_limits(text: str) -> None:
    """Walk the parser's events, so that nothing is built from a file beyond the limits."""
    values = 0
    opened: list[tuple[str | None, int]] = []
    anchored: dict[str | None, int] = {}
    for event in yaml.parse(text, _Loader):
        problem = None
        if isinstance(event, yaml.AliasEvent):
            values += anchored.get(event.anchor, 1)
            if any(anchor == event.anchor for anchor, _ in opened):
                problem = f"the alias *{event.anchor} holds itself"
        elif isinstance(event, yaml.ScalarEvent | yaml.CollectionStartEvent):
            if isinstance(event, yaml.CollectionStartEvent):
                opened.append((event.anchor, values))
            values += 1
            if event.tag not in (None, "!", "tag:yaml.org,2002:str"):
                problem = f"the tag {event.tag} is not allowed; put text that starts with ! in quotes"
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = opened.pop()
            anchored[anchor] = values - start
        if len(opened) > MAX_DEPTH:
            problem = f"nested more than {MAX_DEPTH} levels deep"
        if values > MAX_VALUES:
            problem = f"more than {MAX_VALUES:,} values, counting what the aliases stand for"
        if problem:
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=event.start_mark)  # type: ignore[arg-type]


def _check_version(path: PathLike, content: Any, schema: type[BaseModel]) -> None:
    newest = schema.model_fields["version"].default if "version" in schema.model_fields else None
    version = content.get("version") if isinstance(content, dict) else None
    if isinstance(newest, int) and isinstance(version, int | float) and version > newest:
        raise TaskError(
            f"{path} has format version {version}, and this icl-engine reads up to {newest}: upgrade it"
        )


def _locate(node: Any, location: Sequence[int | str]) -> tuple[int, list[str]]:
    """Return the line of a schema error, and the keys of its location that are in the file."""
    line, keys = node.start_mark.line, []
    for part in map(str, location):
        children = {}
        if isinstance(node, yaml.MappingNode):
            children = {str(key.value): (key, value) for key, value in node.value}
        elif isinstance(node, yaml.SequenceNode):
            children = {str(index): (value, value) for index, value in enumerate(node.value)}
        if part in children:
            line, node = children[part][0].start_mark.line, children[part][1]
            keys.append(part)
    return line + 1, keys


def _explain(fault: Any, keys: list[str], schema: type[BaseModel]) -> str:
    if fault["type"] == "extra_forbidden":
        *parents, key = fault["loc"]
        for parent in parents:
            if parent in schema.model_fields:
                schema = next(_models_in(schema.model_fields[parent].annotation), schema)
        known = [field.alias or name for name, field in schema.model_fields.items()]
        return f"unknown key {key!r}; {suggestion(str(key), known)}"
    message = fault["msg"].removeprefix("Value error, ")
    if fault["type"] == "missing":
        message = f"the key {fault['loc'][-1]!r} is missing"
    elif fault["type"] in ("model_type", "dict_type"):
        message = "expected keys with values"
    return f"{'.'.join(keys)}: {message}" if keys else message


def _models_in(annotation: Any) -> Iterator[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in get_args(annotation):
        yield from _models_in(argument)
