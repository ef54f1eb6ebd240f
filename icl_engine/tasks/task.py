"""A task and its examples."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from icl_engine.errors import TaskError
from icl_engine.scoring.limits import USUAL_LIMIT
from icl_engine.scoring.parsing.labels import Reader, Reading
from icl_engine.scoring.parsing.words import copy_key
from icl_engine.tasks.templates import BLANK_LINE, Template


class MissingDataError(TaskError):
    """A task's data is not on this machine, and could not be downloaded."""


@dataclass(frozen=True)
class Example:
    text: str
    answers: tuple[str, ...]  # all are accepted; a demonstration shows the first
    group: str = ""  # such as an MMLU subject
    pairs: tuple[tuple[str, str], ...] = ()  # the gold (span, label) pairs, in a span task
    place: str = field(default="", compare=False, repr=False)  # its file and row

    def __post_init__(self) -> None:
        """One answer may be given as a string."""
        given = self.answers
        answers = tuple(given) if isinstance(given, Iterable) and not isinstance(given, str) else (given,)
        if not all(isinstance(text, str) for text in (self.text, *answers)):
            raise TaskError(
                f"an example is a text and its answers, all strings, not {self.text!r:.60} and {given!r:.60}"
            )
        object.__setattr__(self, "answers", answers)


@dataclass(frozen=True)
class Task:
    name: str
    kind: str  # "labels", "open", "spans" or "generation"
    labels: tuple[str, ...]
    train: tuple[Example, ...] = field(repr=False)
    test: tuple[Example, ...] = field(repr=False)
    instruction: str
    max_new_tokens: int = USUAL_LIMIT
    metric: str = "accuracy"  # or "f1", "rouge-l", "bleu-2"
    categories: Mapping[str, str] = field(default_factory=dict, repr=False, hash=False)  # by group
    formats: Mapping[str, tuple[str, ...]] = field(default_factory=dict, repr=False, hash=False)  # by label
    synonyms: Mapping[str, tuple[str, ...]] = field(default_factory=dict, repr=False, hash=False)
    replies: Mapping[str, tuple[str, ...]] = field(default_factory=dict, repr=False, hash=False)
    input_names: tuple[str, ...] = ("Text",)  # where there are several, an example's text holds them
    answer_name: str = "Label"
    limit_is_fixed: bool = False  # otherwise `max_new_tokens` rises to fit the longest answer
    input_columns: tuple[str, ...] = field(default=(), compare=False, repr=False)  # of its table
    template: Template | None = field(default=None, repr=False)  # in place of its fields' names

    def read(self, response: str, strict: bool = False) -> Reading:
        """A response's category and label. With `strict`, only an exact match is ISIF."""
        return self._reader.read(response, strict)

    def label_named(self, name: str) -> str | None:
        """The label of which `name`, as a whole, is the word, a format or a synonym."""
        return self._reader.label_named(name)

    @cached_property
    def _reader(self) -> Reader:
        names = [*self.input_names, *(self.template.shown_names if self.template else ())]
        return Reader(self.labels, self.formats, self.synonyms, self.replies, names)

    @cached_property
    def _absent_break(self) -> str | None:
        """The least break that no label or training answer holds."""
        answers = {*self.labels, *(example.answers[0] for example in self.train)}
        return next(
            (text for text in ("\n", BLANK_LINE) if not any(text in answer for answer in answers)), None
        )


def end_of_answer(task: Task) -> str:
    """What follows an answer to a "plain" prompt: the least that no training answer holds."""
    return task._absent_break or BLANK_LINE + opening_of(task)


def opening_of(task: Task) -> str:
    """The first words of an example in plain text. A template may have none."""
    return task.template.opening if task.template else f"{task.input_names[0]}:"


def category_of(task: Task, example: Example) -> str:
    """Examples of one category share their demonstrations and their mask."""
    return task.categories.get(example.group, example.group)


def text_key(example: Example) -> str:
    """Equal for copies of a text, whatever their case, spacing and Unicode form."""
    return copy_key(example.text)


def unseen_in_test(task: Task) -> tuple[Example, ...]:
    """The training rows that repeat no test text."""
    tested = set(map(text_key, task.test))
    return tuple(example for example in task.train if text_key(example) not in tested)
