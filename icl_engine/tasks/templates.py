"""A user's own wording of a demonstration. It is cut into pieces once, so braces in data are never read."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from string import Formatter
from typing import NamedTuple, Self

from icl_engine.arguments import suggestion
from icl_engine.errors import ArgumentError, TaskError
from icl_engine.tasks.parts import Part, input_spans, marked
from icl_engine.tokenizer.plain import Cue

BLANK_LINE = "\n\n"
_WHOLE_INPUT, _ANSWER = -1, -2


class _Slot(NamedTuple):
    before: str
    field: int  # the index of one of the task's inputs, or _WHOLE_INPUT or _ANSWER


@dataclass(frozen=True)
class Template:
    text: str
    input_names: tuple[str, ...]
    slots: tuple[_Slot, ...]
    cue: str  # what a query ends with
    gap: str  # the spaces between the cue and an answer
    ending: str  # what follows an answer on its line
    separator: str  # what stands between examples

    @classmethod
    def parse(cls, text: str, input_names: Sequence[str], answer_name: str) -> Self:
        try:
            slots, rest = _cut(text, _fields(input_names, answer_name))
        except ValueError as error:
            raise ArgumentError(f"the template {text!r} cannot be used: {error}") from error
        cue = slots[-1].before.rstrip(" \t")
        ending, line_break, further = rest.partition("\n")
        separator = line_break + further
        if not separator.endswith("\n"):
            separator += BLANK_LINE
        gap = slots[-1].before.removeprefix(cue)
        return cls(text, tuple(input_names), tuple(slots[:-1]), cue, gap, ending.rstrip(), separator)

    @classmethod
    def around_one_input(cls, before_input: str, before_answer: str, separator: str = BLANK_LINE) -> Self:
        """Make the template that has these texts before the whole input and before the answer. Braces are text."""
        first, second = (x.replace("{", "{{").replace("}", "}}") for x in (before_input, before_answer))
        return replace(cls.parse(f"{first}{{input}}{second}{{answer}}", (), "answer"), separator=separator)

    def question(self, text: str, part: Part) -> list[str]:
        """Return the pieces of an example's text, up to where its answer begins. Its inputs are marked as `part`."""
        inputs = [marked(part, each) for each in self._inputs(text)] if self.takes_inputs_apart else []
        whole = marked(part, text, names=self.input_names)
        filled = ((Cue(x.before), whole if x.field == _WHOLE_INPUT else inputs[x.field]) for x in self.slots)
        return [*(piece for pair in filled for piece in pair), Cue(self.cue)]

    @property
    def takes_inputs_apart(self) -> bool:
        return any(slot.field != _WHOLE_INPUT for slot in self.slots)

    def _inputs(self, text: str) -> list[str]:
        """Split an example's text into its inputs, which it holds as lines such as `Premise: ...`."""
        if (spans := input_spans(text, self.input_names)) is None:
            raise TaskError(
                f"the template takes inputs apart, and {text[:60]!r} does not have exactly one line that opens with "
                f"each of {', '.join(self.input_names)}; {{input}} would give it whole"
            )
        return [text[start:end] for start, end in spans]

    @property
    def opening(self) -> str:
        """The words that open a further example. They are empty if it opens with its input."""
        return (self.separator + self.slots[0].before).strip().partition("\n")[0]

    @property
    def shown_names(self) -> list[str]:
        """The names that the template gives the inputs, such as `Review` in `Review: {input}`."""
        lines = (slot.before.rstrip().rpartition("\n")[2] for slot in self.slots)
        return [line.removesuffix(":") for line in lines if line.endswith(":")]


def _fields(input_names: Sequence[str], answer_name: str) -> dict[str, int]:
    """Map each name that a template may use to its field. A task's own names outweigh the general ones."""
    fields = {"input": _WHOLE_INPUT, "text": _WHOLE_INPUT, "label": _ANSWER, answer_name.casefold(): _ANSWER}
    for index, name in enumerate(input_names):
        fields[name.casefold()] = index if len(input_names) > 1 else _WHOLE_INPUT
    fields.setdefault("answer", _ANSWER)
    return fields


def _cut(text: str, fields: dict[str, int]) -> tuple[list[_Slot], str]:
    """Cut a template into its slots, and the text after the last one."""
    slots, before = [], ""
    try:
        parts = list(Formatter().parse(text))
    except ValueError as error:
        raise ValueError("a brace has no partner; write {{ and }} for braces that are text") from error
    for literal, name, spec, conversion in parts:
        before += literal
        if name is None:
            continue
        if spec or conversion:
            raise ValueError("a field is a bare name; write {{ and }} for braces that are text")
        if name.strip().casefold() not in fields:
            raise ValueError(f"there is no field {{{name}}}; {suggestion(name, fields)}")
        slots.append(_Slot(before, fields[name.strip().casefold()]))
        before = ""
    if len(slots) < 2 or [slot.field for slot in slots].count(_ANSWER) != 1 or slots[-1].field != _ANSWER:
        raise ValueError("it needs {input}, and after that {answer} once")
    return slots, before
