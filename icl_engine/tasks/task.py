"""A task and its examples."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from functools import cache, cached_property
from typing import Any, NamedTuple

from icl_engine.arguments import check_choice
from icl_engine.errors import ArgumentError, TaskError
from icl_engine.scoring.limits import USUAL_LIMIT
from icl_engine.scoring.parsing.labels import Reader, Reading
from icl_engine.scoring.parsing.words import copy_key
from icl_engine.scoring.scorers import SCORERS
from icl_engine.scoring.scorers.base import Scorer
from icl_engine.tasks.templates import BLANK_LINE, Template


class MissingDataError(TaskError):
    """A task's data is not on this machine, and could not be downloaded."""


@dataclass(frozen=True)
class Example:
    """One input and its gold answer.

    Args:
        text: The input. Where a task has several inputs, it holds a line such as `Premise: ...` for each.
        answers: The accepted answers, or one as a string. A demonstration shows the first. For a task of kind
            `multi-label` they are the labels that all apply, which the task joins into one answer.
        group: What results are broken down by, such as an MMLU subject.
        pairs: The gold (span, label) pairs, in a task of kind `spans`.
        place: The file and row that the example came from, for messages.
    """

    text: str
    answers: tuple[str, ...]
    group: str = ""
    pairs: tuple[tuple[str, str], ...] = ()
    place: str = field(default="", compare=False, repr=False)

    def __post_init__(self) -> None:
        given = self.answers
        answers = tuple(given) if isinstance(given, Iterable) and not isinstance(given, str) else (given,)
        if not all(isinstance(text, str) for text in (self.text, *answers)):
            raise TaskError(
                f"an example is a text and its answers, all strings, not {self.text!r:.60} and {given!r:.60}"
            )
        object.__setattr__(self, "answers", answers)


@dataclass(frozen=True)
class TaskDigests:
    """SHA-256 digests of a task's content. They do not depend on its name, or on the files that it was read from."""

    train: str
    test: str
    description: str  # of the instruction, the labels and all else


@dataclass(frozen=True)
class TaskSource:
    """How a task was loaded, so that a run's record can load it again."""

    task: str | None  # a built-in name or an absolute path; None for a table in memory
    options: dict[str, Any]  # the other arguments of `load_task` that were given, with absolute paths
    has_test_frame: bool = False  # whether the test rows were a table in memory


class Loaded(NamedTuple):
    source: TaskSource
    digests: TaskDigests  # of the task that the source gave


@dataclass(frozen=True)
class Task:
    """What a model is asked, the examples, and how a response is judged. `load_task` makes one from a file.

    Args:
        name: What results call the task.
        kind: "labels", "multi-label", "open", "spans" or "generation", which chooses the scorer.
        labels: The label words, if the kind has any.
        train: The examples that serve as demonstrations, and that masks are found on.
        test: The examples that are scored.
        instruction: The text that opens every prompt.
        max_new_tokens: The longest response.
        metric: "accuracy", "f1", "rouge-l" or "bleu-2".
        categories: The category of each group. Examples of one category share their demonstrations and their mask.
        formats: For each label, other texts that count as that label.
        synonyms: For each label, texts that mean it in the wrong format.
        replies: For each label, synonyms that count only at the start of a response, such as "yes".
        input_names: What prompts call the inputs.
        answer_name: What prompts call the answer.
        limit_is_fixed: Keep `max_new_tokens` even where an answer needs more.
        input_columns: The columns of the table that the inputs came from.
        template: A wording of the examples that replaces the names of the inputs and the answer.
        answer_columns: The columns of the table that the answers came from.
        loaded: How `load_task` found the task.
    """

    name: str
    kind: str
    labels: tuple[str, ...]
    train: tuple[Example, ...] = field(repr=False)
    test: tuple[Example, ...] = field(repr=False)
    instruction: str
    max_new_tokens: int = USUAL_LIMIT
    metric: str = "accuracy"
    categories: Mapping[str, str] = field(default_factory=dict, repr=False, hash=False)
    formats: Mapping[str, tuple[str, ...]] = field(default_factory=dict, repr=False, hash=False)
    synonyms: Mapping[str, tuple[str, ...]] = field(default_factory=dict, repr=False, hash=False)
    replies: Mapping[str, tuple[str, ...]] = field(default_factory=dict, repr=False, hash=False)
    input_names: tuple[str, ...] = ("Text",)
    answer_name: str = "Label"
    limit_is_fixed: bool = False
    input_columns: tuple[str, ...] = field(default=(), compare=False, repr=False)
    template: Template | None = field(default=None, repr=False)
    answer_columns: tuple[str, ...] = field(default=(), compare=False, repr=False)
    loaded: Loaded | None = field(default=None, compare=False, repr=False)

    def __post_init__(self) -> None:
        check_choice("kind", self.kind, SCORERS)
        if SCORERS[self.kind].answers_are_sets:
            gold = cache(self.scorer.gold_answers)
            for split in ("train", "test"):
                rows = (
                    x if x.answers == gold(x.answers) else replace(x, answers=gold(x.answers))
                    for x in getattr(self, split)
                )
                object.__setattr__(self, split, tuple(rows))

    def read(self, response: str, strict: bool = False) -> Reading:
        """Return the category and the label of `response`. With `strict`, only an exact match is ISIF."""
        return self.scorer.read(response, strict)

    @cached_property
    def scorer(self) -> Scorer:
        names = [*self.input_names, *(self.template.shown_names if self.template else ())]
        reader = Reader(self.labels, self.formats, self.synonyms, self.replies, names)
        return SCORERS[self.kind](reader, self.metric)

    @cached_property
    def digests(self) -> TaskDigests:
        # A field at its default is left out, so that a later release's new field changes no digest.
        described = {
            each.name: value
            for each in fields(self)
            if each.compare and each.name not in ("name", "train", "test")
            if (value := getattr(self, each.name)) not in (each.default, {})
        }
        train, test = (
            [(x.text, x.answers, x.group, x.pairs) for x in rows] for rows in (self.train, self.test)
        )
        return TaskDigests(*map(_sha256, (train, test, described)))

    @property
    def source(self) -> TaskSource | None:
        """How to load the task again, or None if it was built in Python, or changed since it was loaded."""
        return self.loaded.source if self.loaded and self.loaded.digests == self.digests else None

    @cached_property
    def _absent_break(self) -> str | None:
        """The first of a line break and a blank line that no label or training answer holds, or None."""
        answers = {*self.labels, *(example.answers[0] for example in self.train)}
        return next(
            (text for text in ("\n", BLANK_LINE) if not any(text in answer for answer in answers)), None
        )


def _sha256(content: Any) -> str:
    def plain(value: Any) -> Any:
        return dict(value) if isinstance(value, Mapping) else str(value)

    return hashlib.sha256(json.dumps(content, sort_keys=True, default=plain).encode()).hexdigest()


def require_one_label(task: Task, purpose: str) -> None:
    """Refuse a task whose answer is not exactly one label. `purpose` names what needs one, in the plural."""
    if not task.scorer.ranks:
        raise ArgumentError(
            f"{purpose} need a task with labels, one for each example, and {task.name} is of kind {task.kind}"
        )


def end_of_answer(task: Task) -> str:
    """Return the text that ends an answer in a plain prompt: the shortest that no training answer holds."""
    return task._absent_break or BLANK_LINE + opening_of(task)


def opening_of(task: Task) -> str:
    """Return the first words of an example in plain text. A template may have none."""
    return task.template.opening if task.template else f"{task.input_names[0]}:"


def category_of(task: Task, example: Example) -> str:
    """Return the example's category. Examples of one category share their demonstrations and their mask."""
    return task.categories.get(example.group, example.group)


def by_category(task: Task, examples: Iterable[Example]) -> dict[str, list[Example]]:
    """Group examples by their category, with the categories in sorted order."""
    grouped = defaultdict(list)
    for example in examples:
        grouped[category_of(task, example)].append(example)
    return dict(sorted(grouped.items()))


def text_key(example: Example) -> str:
    """Return a key that copies of a text share, whatever their case, spacing and Unicode form."""
    return copy_key(example.text)


def unseen_in_test(task: Task) -> tuple[Example, ...]:
    """Return the training rows that repeat no test text."""
    tested = set(map(text_key, task.test))
    return tuple(example for example in task.train if text_key(example) not in tested)
