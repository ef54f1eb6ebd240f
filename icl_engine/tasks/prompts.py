"""Prompts, in the placements of both papers. Text is only ever joined, never filled into a template."""

from collections.abc import Sequence

from icl_engine.choices import PLACEMENTS
from icl_engine.errors import ArgumentError
from icl_engine.tasks.task import Example, Task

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
    """Chat messages, or a string for "plain". With `detailed`, the instruction lists the labels."""
    if placement not in PLACEMENTS:
        raise ArgumentError(f"there is no placement {placement!r}; choose from: {', '.join(PLACEMENTS)}")
    instruction = _detailed_instruction(task) if detailed else task.instruction
    if placement == "turns":
        return as_turns(instruction, query, demonstrations)
    solved = [_solved(task, example) for example in demonstrations]
    if solved and placement == "system-cues":
        solved = [_OPENING_CUE, *solved, _CLOSING_CUE]
    if placement in ("system", "system-cues"):
        return _chat(_paragraphs(instruction, *solved), [("user", _question(task, query))])
    text = _paragraphs(instruction, *solved, _question(task, query))
    return text if placement == "plain" else _chat("", [("user", text)])


def as_turns(instruction: str, query: Example, demonstrations: Sequence[Example]) -> Messages:
    turns = [turn for x in demonstrations for turn in (("user", x.text), ("assistant", x.answers[0]))]
    return _chat(instruction, [*turns, ("user", query.text)])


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


def _question(task: Task, example: Example) -> str:
    text = f"{task.input_names[0]}: {example.text}" if len(task.input_names) == 1 else example.text
    return f"{text}\n{task.answer_name}:"


def _solved(task: Task, example: Example) -> str:
    return _question(task, example) + ("\n" if task.kind == "spans" else " ") + example.answers[0]


def _paragraphs(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


def _chat(system: str, turns: list[tuple[str, str]]) -> Messages:
    opening = [("system", system)] if system else []
    return [{"role": role, "content": content} for role, content in opening + turns]
