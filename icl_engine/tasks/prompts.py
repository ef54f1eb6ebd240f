"""Prompts, in the placements of both papers. Text is only ever joined, never filled into a template."""

from collections.abc import Sequence

from icl_engine.choices import PLACEMENTS
from icl_engine.errors import ArgumentError
from icl_engine.runtime.plain import Cue, PlainPrompt
from icl_engine.runtime.stops import LINE_BREAK
from icl_engine.tasks.task import Example, Task

Messages = list[dict[str, str]]
_BLANK_LINE = "\n\n"
_OPENING_CUE = "Here are some solved examples."
_CLOSING_CUE = "That was the last example. Now answer the one that follows."


def build_prompt(
    task: Task,
    query: Example,
    demonstrations: Sequence[Example] = (),
    placement: str = "turns",
    detailed: bool = False,
) -> Messages | str:
    """Chat messages, or a string for "plain". With `detailed`, the instruction lists the labels."""
    if placement not in PLACEMENTS:
        raise ArgumentError(f"there is no placement {placement!r}; choose from: {', '.join(PLACEMENTS)}")
    instruction = _detailed_instruction(task) if detailed else task.instruction
    if placement == "turns":
        return _as_turns(instruction, query, demonstrations)
    solved = [_solved(task, example) for example in demonstrations]
    if solved and placement == "system-cues":
        solved = [[_OPENING_CUE], *solved, [_CLOSING_CUE]]
    if placement in ("system", "system-cues"):
        return _chat(
            "".join(_paragraphs([instruction], *solved)), [("user", "".join(_question(task, query)))]
        )
    pieces = _paragraphs([instruction], *solved, _question(task, query))
    return PlainPrompt.joined(pieces) if placement == "plain" else _chat("", [("user", "".join(pieces))])


def _as_turns(instruction: str, query: Example, demonstrations: Sequence[Example]) -> Messages:
    turns = [turn for x in demonstrations for turn in (("user", x.text), ("assistant", x.answers[0]))]
    return _chat(instruction, [*turns, ("user", query.text)])


def end_of_answer(task: Task) -> str:
    """What follows an answer to a "plain" prompt: the least that no training answer holds."""
    answers = {*task.labels, *(example.answers[0] for example in task.train)}
    breaks = (text for text in (LINE_BREAK, _BLANK_LINE) if not any(text in answer for answer in answers))
    return next(breaks, f"{_BLANK_LINE}{task.input_names[0]}:")


def cut_continuation(task: Task, response: str, at_limit: bool = False) -> str:
    """A response to a "plain" prompt, without the further examples that the model goes on to invent."""
    opening = f"{task.input_names[0]}:"
    answer, went_on, _ = response.partition(f"\n{opening}")
    before, _, last_line = answer.rpartition("\n")
    if at_limit and not went_on and before.strip() and opening.startswith(last_line):
        answer = before  # the limit fell within the next example's first word
    return answer.rstrip()


def _detailed_instruction(task: Task) -> str:
    if not task.labels:
        raise ArgumentError(f"a detailed instruction lists the labels, and the task {task.name} has none")
    ask = "Give each one of these labels" if task.kind == "spans" else "Answer with one of these labels only"
    return f"{task.instruction} {ask}: {', '.join(task.labels)}.".lstrip()


def _question(task: Task, example: Example) -> list[str]:
    named = [Cue(f"{task.input_names[0]}: ")] if len(task.input_names) == 1 else []
    return [*named, example.text, Cue(f"\n{task.answer_name}:")]


def _solved(task: Task, example: Example) -> list[str]:
    return [*_question(task, example), ("\n" if task.kind == "spans" else " ") + example.answers[0]]


def _paragraphs(*paragraphs: list[str]) -> list[str]:
    """Their pieces, with blank lines between."""
    return [piece for each in paragraphs if any(each) for piece in (Cue(_BLANK_LINE), *each)][1:]


def _chat(system: str, turns: list[tuple[str, str]]) -> Messages:
    opening = [("system", system)] if system else []
    return [{"role": role, "content": content} for role, content in opening + turns]
