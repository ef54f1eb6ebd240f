"""Prompts, in the placements of both papers. Text is only ever joined, never formatted."""

from collections.abc import Sequence

from icl_engine.choices import PLACEMENTS
from icl_engine.errors import ArgumentError
from icl_engine.tasks.task import Example, Task, end_of_answer, opening_of
from icl_engine.tasks.templates import BLANK_LINE
from icl_engine.tokenizer.plain import Cue, PlainPrompt

Messages = list[dict[str, str]]
_OPENING_CUE = "Here are some solved examples."
_CLOSING_CUE = "That was the last example. Now answer the one that follows."


def build_prompt(
    task: Task,
    query: Example,
    demonstrations: Sequence[Example] = (),
    placement: str = "turns",
    detailed: bool = False,
) -> Messages | str:
    """Return chat messages, or a string if `placement` is "plain". With `detailed`, the instruction lists labels."""
    if placement not in PLACEMENTS:
        raise ArgumentError(f"there is no placement {placement!r}; choose from: {', '.join(PLACEMENTS)}")
    instruction = _detailed_instruction(task) if detailed else task.instruction
    if placement == "turns":
        return _as_turns(task, instruction, query, demonstrations)
    examples, question = [_solved(task, example) for example in demonstrations], _question(task, query)
    if placement in ("system", "system-cues"):
        solved = _in_a_row(task, examples)
        cued = [[_OPENING_CUE], solved, [_CLOSING_CUE]] if solved and placement == "system-cues" else [solved]
        return _chat("".join(_paragraphs([instruction], *cued)), [("user", "".join(question))])
    pieces = _paragraphs([instruction], _in_a_row(task, [*examples, question]))
    if placement == "plain":
        return PlainPrompt.joined(pieces, task.template.gap if task.template else None)
    return _chat("", [("user", "".join(pieces))])


def _as_turns(task: Task, instruction: str, query: Example, demonstrations: Sequence[Example]) -> Messages:
    def asked(example: Example) -> tuple[str, str]:
        return "user", "".join(_question(task, example)).rstrip() if task.template else example.text

    turns = [turn for x in demonstrations for turn in (asked(x), ("assistant", x.answers[0] + _ending(task)))]
    return _chat(instruction, [*turns, asked(query)])


def _ending(task: Task) -> str:
    return task.template.ending if task.template else ""


def labels_as_written(task: Task) -> tuple[str, ...]:
    """Return each label with whatever the task's template puts after an answer."""
    return tuple(label + _ending(task) for label in task.labels)


def without_ending(task: Task, response: str) -> str:
    return response.rstrip().removesuffix(ending) if (ending := _ending(task)) else response


def cut_continuation(task: Task, response: str, at_limit: bool = False) -> str:
    """Cut a response to a "plain" prompt before the further examples that the model goes on to invent."""
    if not (opening := opening_of(task)):
        start = len(response) - len(response.lstrip())
        return (response[:start] + response[start:].partition(end_of_answer(task))[0]).rstrip()
    answer, went_on, _ = response.partition(f"\n{opening}")
    before, _, last_line = answer.rpartition("\n")
    if at_limit and not went_on and before.strip() and opening.startswith(last_line):
        answer = before  # the limit fell within the next example's first word
    return answer.rstrip()


def _detailed_instruction(task: Task) -> str:
    if not task.labels:
        raise ArgumentError(f"a detailed instruction lists the labels, and the task {task.name} has none")
    return f"{task.instruction} {task.scorer.label_request}: {', '.join(task.labels)}.".lstrip()


def _question(task: Task, example: Example) -> list[str]:
    if task.template:
        return task.template.question(example.text)
    named = [Cue(f"{task.input_names[0]}: ")] if len(task.input_names) == 1 else []
    return [*named, example.text, Cue(f"\n{task.answer_name}:")]


def _solved(task: Task, example: Example) -> list[str]:
    gap = task.template.gap if task.template else task.scorer.answer_gap
    return [*_question(task, example), gap + example.answers[0] + _ending(task)]


def _in_a_row(task: Task, examples: Sequence[list[str]]) -> list[str]:
    return _paragraphs(*examples, separator=task.template.separator if task.template else BLANK_LINE)


def _paragraphs(*paragraphs: list[str], separator: str = BLANK_LINE) -> list[str]:
    """Chain the pieces of the paragraphs that are not empty, with the separator between paragraphs."""
    return [piece for each in paragraphs if any(each) for piece in (Cue(separator), *each)][1:]


def _chat(system: str, turns: list[tuple[str, str]]) -> Messages:
    opening = [("system", system)] if system else []
    return [{"role": role, "content": content} for role, content in opening + turns]
