"""A task in other words: another template, other label words, or both."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property

from icl_engine.errors import ArgumentError
from icl_engine.scoring.parsing.matching import normalise
from icl_engine.scoring.parsing.mentions import contains_answer
from icl_engine.tasks.task import Example, Task
from icl_engine.tasks.templates import Template


class Wording:
    """A task with a template and label words. `words` has a word for each of the task's labels, in their order."""

    def __init__(self, task: Task, template: str | None = None, words: Sequence[str] | None = None) -> None:
        self.original, self.words = task, tuple(words or task.labels)
        self.template = (
            None if template is None else Template.parse(template, task.input_names, task.answer_name)
        )
        if len(self.words) != len(task.labels):
            raise ArgumentError(
                f"{task.name} needs {len(task.labels)} label words, for {', '.join(task.labels)}, "
                f"and got {len(self.words)}: {', '.join(self.words)}"
            )
        self.is_relabelled = self.words != task.labels
        is_clear = all(word and "\n" not in word for word in self.words)
        if self.is_relabelled and not (is_clear and len(set(map(normalise, self.words))) == len(self.words)):
            raise ArgumentError(
                "label words must be filled, on one line, and differ in more than case and final punctuation: "
                + repr(self.words)
            )
        self._word_of = dict(zip(task.labels, self.words, strict=True))

    def examples(self, examples: Sequence[Example]) -> tuple[Example, ...]:
        if not self.is_relabelled:
            return tuple(examples)
        return tuple(replace(x, answers=tuple(self._word_of.get(y, y) for y in x.answers)) for x in examples)

    @cached_property
    def task(self) -> Task:
        task = replace(self.original, template=self.template) if self.template else self.original
        if not self.is_relabelled:
            return task
        return replace(
            task,
            labels=self.words,
            train=self.examples(task.train),
            test=self.examples(task.test),
            instruction=self._instruction(),
            formats=self._of_kept_words(task.formats),
            synonyms=self._of_kept_words(task.synonyms),
            replies=self._of_kept_words(task.replies),
        )

    def _of_kept_words(self, forms: Mapping[str, tuple[str, ...]]) -> dict[str, tuple[str, ...]]:
        """Other ways of saying a word stay with that word, whichever class it now stands for."""
        return {word: listed for word, listed in forms.items() if word in self.words}

    def _instruction(self) -> str:
        """Only a plain list of the labels is reworded. Elsewhere a label may be an ordinary word."""
        task = self.original
        if set(self.words) == set(task.labels):
            return task.instruction
        return task.instruction.replace(", ".join(task.labels), ", ".join(self.words))

    @property
    def stale_labels(self) -> list[str]:
        """The labels that have been given another word, and that the instruction still names."""
        replaced = (label for label in self.original.labels if label not in self.words)
        return [label for label in replaced if contains_answer(self.task.instruction, [label])]
