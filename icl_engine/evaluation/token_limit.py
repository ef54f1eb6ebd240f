"""The limit on a response's tokens."""

from collections.abc import Sequence
from dataclasses import dataclass

from icl_engine.execution.session import Session
from icl_engine.scoring.limits import fitting_limit, longest_answer
from icl_engine.tasks.task import Example, Task


@dataclass(frozen=True)
class TokenLimit:
    tokens: int
    usual: int | None = None  # the task's, where `tokens` is higher in order to fit an answer
    note: str | None = None


def token_limit(session: Session, task: Task, examples: Sequence[Example], given: int | None) -> TokenLimit:
    """Return the `given` limit, or else the task's, raised until the longest answer of the examples fits."""
    limit = given or task.max_new_tokens
    if not (longest := longest_answer(task.scorer.answers_to_fit(examples), session.tokens_in)):
        return TokenLimit(limit)
    if not given and not task.limit_is_fixed:
        fitting = fitting_limit(longest, limit)
        return TokenLimit(fitting, usual=limit if fitting > limit else None)
    if longest <= limit or session.is_paid:  # a remote model's count is only a bound
        return TokenLimit(limit)
    note = (
        f"The longest answer has {longest} tokens, and a response is cut at {limit}, so it can never be right. "
        "Raise --max-new-tokens."
    )
    return TokenLimit(limit, note=note)
