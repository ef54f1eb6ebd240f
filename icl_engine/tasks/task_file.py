"""The task file format. Every task is loaded from a `TaskFile`, which for a table is derived and not read."""

import re
from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, PositiveInt, model_validator

from icl_engine.errors import ArgumentError
from icl_engine.scoring.parsing.matching import normalise
from icl_engine.scoring.parsing.words import fold
from icl_engine.scoring.scorers import SCORERS, Kind
from icl_engine.scoring.scorers.base import Metric
from icl_engine.tasks.documents import Section

_DELIMITER = r'^[^\r\n" ]$'


def checked_delimiter(given: str | None) -> str | None:
    """A tab is hard to type in a shell, so the word `tab` and the two characters \\t stand for one."""
    delimiter = "\t" if given in ("tab", "\\t") else given
    if delimiter is not None and not (isinstance(delimiter, str) and re.fullmatch(_DELIMITER, delimiter)):
        raise ArgumentError(
            f"delimiter must be `tab`, or one character that is no space or quote, not {given!r}"
        )
    return delimiter


def as_typed(value: Any) -> Any:
    """Return a number or truth value as the text that a file has for it. Any other value is left as it is."""
    if isinstance(value, bool):
        return str(value).lower()
    return str(value) if isinstance(value, int | float) else value


def _as_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def _named_columns(value: Any) -> Any:
    """`premise` is short for `Premise: premise`."""
    if isinstance(value, dict):
        return value
    columns = [as_typed(column) for column in _as_list(value)]
    if not all(isinstance(column, str) for column in columns):
        raise ValueError("expected a column, a list of columns, or field names with their columns")
    return {column[:1].upper() + column[1:]: column for column in columns}


def _described_labels(value: Any) -> Any:
    """A plain list, or a word with nothing after it, is a label with no other form."""
    if isinstance(value, list):
        return {str(as_typed(word)): {} for word in value}
    return {word: forms or {} for word, forms in value.items()} if isinstance(value, dict) else value


Text = Annotated[str, BeforeValidator(as_typed)]
Word = Annotated[str, Field(pattern=r"\S"), BeforeValidator(as_typed)]
Words = Annotated[tuple[Word, ...], BeforeValidator(_as_list)]
Fields = Annotated[dict[Word, Words], BeforeValidator(_named_columns)]  # a field's columns are joined
Format = Literal[
    "table", "superni", "conll", "semeval", "mmlu", "trec", "tweet-eval", "hate-speech18", "stories", "reddit"
]


class Label(Section):
    values: Words = ()  # what stands for the label in the data, besides the label word
    formats: Words = ()
    synonyms: Words = ()
    replies: Words = ()


class Files(Section):
    train: Word
    test: Word | None = None
    encoding: str = "utf-8"
    sheet: Word | None = None  # in an Excel workbook
    test_sheet: Word | None = None
    columns: Words = ()  # the names of the columns, for a table with no header
    delimiter: str | None = Field(default=None, pattern=_DELIMITER)
    quoting: bool | None = None


class Hub(Section):
    # An owner is required, because a bare name may select a loader of `datasets` that unpickles.
    path: str = Field(pattern=r"^[\w-][\w.-]*/[\w.-]+$")
    name: Word | None = None
    revision: Word | None = None
    data_files: Word | dict[str, str] | None = None
    train: Word = "train"
    test: Word | None = None
    input: Fields = Field(default_factory=dict)
    answer: Fields = Field(default_factory=dict)


class TaskFile(Section):
    version: int = Field(default=1, ge=1, le=1)
    name: Word | None = None
    about: Text = ""
    kind: Kind | None = None
    instruction: Text | None = None
    format: Format = "table"
    files: Files | None = None
    hub: Hub | None = None
    input: Fields = Field(min_length=1)
    answer: Fields = Field(min_length=1, max_length=1)
    group: Word | None = None
    categories: dict[Word, Words] = Field(default_factory=dict)
    labels: Annotated[dict[Word, Label], BeforeValidator(_described_labels)] = Field(default_factory=dict)
    skip: Annotated[tuple[Text, ...], BeforeValidator(_as_list)] = ()
    layout: Literal["by-label", "by-span"] = "by-label"
    split: Literal["stratified", "halves"] = "stratified"
    test_size: PositiveInt | None = None
    seed: int = 0
    metric: Metric | None = None
    max_new_tokens: PositiveInt | None = None

    @model_validator(mode="before")
    @classmethod
    def _flags_are_one_answer(cls, given: Any) -> Any:
        """In a task whose answer is a set, a list of columns holds a 0 or a 1 for each label."""
        is_multi_label = isinstance(given, dict) and given.get("kind") == "multi-label"
        if is_multi_label and isinstance(given.get("answer"), list):
            return given | {"answer": {"Labels": given["answer"]}}
        return given

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not (self.files or self.hub):
            raise ValueError("a task needs `files` or `hub`, to say where its examples are")
        scorer = SCORERS[self.kind or "labels"]
        if scorer.has_labels and not scorer.classifies and not self.labels:  # its answers do not show them
            raise ValueError(f"a task of kind {self.kind} needs `labels`")
        if self.labels and not scorer.has_labels:
            raise ValueError(f"a task of kind {self.kind} has no `labels`")
        if self.metric not in (None, *scorer.metrics):
            raise ValueError(f"the metric {self.metric} does not suit a task of kind {self.kind or 'labels'}")
        if self.categories and not self.group:
            raise ValueError("`categories` needs `group`, the column that holds each example's group")
        in_responses, in_data = [], []
        for word, label in self.labels.items():
            in_responses += [(fold(x), word) for x in (word, *label.formats, *label.synonyms, *label.replies)]
            in_data += [(x, word) for x in label.values or [word]]
        _check_apart("to exact match", [(normalise(word), word) for word in self.labels])
        _check_apart("in a response", in_responses)
        _check_apart("in the data", in_data)
        return self


def _check_apart(where: str, spellings: Sequence[tuple[str, str]]) -> None:
    owners: dict[str, str] = {}
    for spelling, label in spellings:
        if (owner := owners.setdefault(spelling, label)) != label:
            raise ValueError(f"the labels {owner!r} and {label!r} are both {spelling!r} {where}")
