"""A task and its examples."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

from icl_engine.analysis.reading import Reader, Reading
from icl_engine.errors import TaskError


class MissingDataError(TaskError):
    """A task's data is not on this machine, and could not be downloaded."""


@dataclass(frozen=True)
class Example:
    text: str
    answers: tuple[str, ...]  # all are accepted; a demonstration shows the first
    group: str = ""  # such as an MMLU subject
    pairs: tuple[tuple[str, str], ...] = ()  # the gold (span, label) pairs, in a span task


@dataclass(frozen=True)
class Task:
    name: str
    kind: str  # "labels", "open", "spans" or "generation"
    labels: tuple[str, ...]
    train: tuple[Example, ...] = field(repr=False)
    test: tuple[Example, ...] = field(repr=False)
    instruction: str
    max_new_tokens: int = 20
    metric: str = "accuracy"  # or "f1", "rouge-l", "bleu-2"
    categories: Mapping[str, str] = field(default_factory=dict, repr=False, hash=False)  # by group
    formats: Mapping[str, tuple[str, ...]] = field(default_factory=dict, repr=False, hash=False)  # by label
    synonyms: Mapping[str, tuple[str, ...]] = field(default_factory=dict, repr=False, hash=False)
    replies: Mapping[str, tuple[str, ...]] = field(default_factory=dict, repr=False, hash=False)
    input_names: tuple[str, ...] = ("Text",)  # where there are several, an example's text holds them
    answer_name: str = "Label"

    def read(self, response: str, strict: bool = False) -> Reading:
        """A response's category and label. With `strict`, only an exact match is ISIF."""
        return self._reader.read(response, strict)

    def label_named(self, name: str) -> str | None:
        """The label of which `name`, as a whole, is the word, a format or a synonym."""
        return self._reader.label_named(name)

    @cached_property
    def _reader(self) -> Reader:
        return Reader(self.labels, self.formats, self.synonyms, self.replies, self.input_names)


def category_of(task: Task, example: Example) -> str:
    """Examples of one category share their demonstrations and their mask."""
    return task.categories.get(example.group, example.group)
