"""The parts of the results that both experiments record alike."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

from icl_engine.execution.session import Answer, Session
from icl_engine.results.run import TaskRecord, Usage
from icl_engine.scoring.parsing.thinking import is_unfinished
from icl_engine.tasks.task import Example, Task


def task_record(task: Task) -> TaskRecord:
    return TaskRecord.model_validate({name: getattr(task, name) for name in TaskRecord.model_fields})


def config_of(session: Session, task: Task, options: Mapping[str, Any]) -> dict[str, Any]:
    config = {"model": session.name, "task": task.name, **options, "model_identity": session.identity}
    return json.loads(json.dumps(config, default=str))


def usage_of(answers: Sequence[Answer], with_echoes: bool = False) -> Usage:
    echoed = sum(answer.echoed_tokens for answer in answers) if with_echoes else 0
    return Usage(
        prompt_tokens=echoed + sum(answer.prompt_tokens for answer in answers),
        completion_tokens=sum(answer.completion_tokens for answer in answers),
    )


class Endings(TypedDict):
    """Counts of responses that did not end by themselves."""

    cut: int
    unfinished_thinking: int


def endings_of(answers: Sequence[Answer]) -> Endings:
    return Endings(
        cut=sum(answer.is_cut for answer in answers),
        unfinished_thinking=sum(is_unfinished(answer.text or "") for answer in answers),
    )


def asked_as(split: str, index: int, example: Example) -> str:
    """How an error names a row."""
    return f"{split} example {index} ({example.text[:40]!r})"
