"""A task with each example written label first, as the channel reading has it (Min et al. 2022)."""

import re
from dataclasses import replace

from icl_engine.tasks.task import Example, Task
from icl_engine.tasks.templates import Template


class LabelFirst:
    """Turns a task around, so that the label is the input and the text is the answer.

    `Review: {input}\\nSentiment: {answer}` becomes `Sentiment: {answer}\\nReview: {input}`: an example is cut at
    the first white space after its last input, and its two parts change places.
    """

    def __init__(self, task: Task, placement: str) -> None:
        # Chat turns with no template hold the bare text and the bare label.
        self._template = task.template or (None if placement == "turns" else _own_wording(task))
        self._closing, turned = "", None
        if template := self._template:
            self._closing, *parted = re.split(r"(\s+)", template.cue + template.gap, maxsplit=1)
            joint, before_label = parted or (" ", "")
            before_text = template.ending + joint + template.slots[0].before
            turned = Template.around_one_input(before_label, before_text, template.separator)
        self.task = replace(task, train=(), test=(), input_names=(task.answer_name,), template=turned)

    def example(self, example: Example, label: str) -> Example:
        """Return the example with `label` as its input, and its own text as the answer."""
        text = example.text
        if self._template:
            text = "".join(self._template.question(text, "inputs")[1:-1]) + self._closing
        return replace(example, text=label, answers=(text,))


def _own_wording(task: Task) -> Template:
    """Return the wording of a task with no template. A text with several inputs holds their names already."""
    before_text = f"{task.input_names[0]}: " if len(task.input_names) == 1 else ""
    return Template.around_one_input(before_text, f"\n{task.answer_name}: ")
