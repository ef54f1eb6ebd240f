"""Asking a condition about new texts, which have no gold answer to be judged by."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice

import numpy as np

from icl_engine.errors import PromptError
from icl_engine.evaluation.condition import Condition
from icl_engine.execution.remote.prompt_cuts import PromptTooLongError
from icl_engine.execution.session import Answer, Ask, Session, fits
from icl_engine.scoring.confidence import Lead
from icl_engine.scoring.parsing.thinking import without_thinking
from icl_engine.tasks.task import Example


@dataclass(frozen=True)
class Labeller:
    condition: Condition  # in one reading
    session: Session | None  # None where the condition uses no model
    left_out: Callable[[str], None]  # is told the name of each query that the model cannot take, and why

    def fitting(self, queries: Sequence[Example]) -> list[Example]:
        """Return the queries whose prompts are not too long."""
        if not (session := self.session):
            return list(queries)
        each = zip(queries, self._asks(queries), strict=True)
        return [query for query, asks in each if all(fits(session, ask) for ask in asks)]

    def _asks(self, queries: Sequence[Example]) -> list[list[Ask]]:
        """Return the requests of each query."""
        asks = self.condition.asks(queries, None)
        return [list(islice(asks, self.condition.asks_per_query)) for _ in queries]

    def written(self, queries: Sequence[Example], stage: str) -> list[str | None]:
        """Return the answer that is written for each query, or None."""
        texts = (answer.text if answer else None for answer in self._answers(queries, stage))
        return [self.condition.task.scorer.prediction(without_thinking(text or "")) for text in texts]

    def leads(self, queries: Sequence[Example], stage: str) -> list[Lead | None]:
        """Return the two best labels of each query, or None where no label was given."""
        condition, task = self.condition, self.condition.task

        def lead(query: Example, answer: Answer) -> Lead | None:
            if answer.label_logprobs or answer.channel:
                return condition.lead(query, answer)
            label = task.read(answer.text or "").label
            return None if label is None else Lead(task.labels.index(label), None, 0.0)

        return [
            lead(x, y) if y else None for x, y in zip(queries, self._answers(queries, stage), strict=True)
        ]

    def scores(self, queries: Sequence[Example], stage: str) -> list[np.ndarray | None]:
        """Return the scores of all the labels for each query, or None where the model cannot take it."""
        exact = replace(self, condition=replace(self.condition, keeps_labels=True))
        scores_of, reading = self.condition.label_scores, self.condition.readings[0]
        answers = zip(queries, exact._answers(queries, stage), strict=True)
        return [scores_of(query, answer, reading) if answer else None for query, answer in answers]

    def _answers(self, queries: Sequence[Example], stage: str) -> list[Answer | None]:
        """Answer all the queries but those that the model cannot take, such as one that is too long."""
        kept, given = dict(enumerate(queries)), list[Answer]()
        asks = dict(enumerate(self._asks(queries)))
        while session := self.session:
            try:
                given = session.answer(chain.from_iterable(asks.values()), stage)
                break
            except (PromptError, PromptTooLongError) as error:
                causes = {
                    index: cause
                    for index, own in asks.items()
                    for ask in own
                    if (cause := _refusal(session, ask, error))
                }
                if not causes:
                    raise
            for index, cause in causes.items():
                self.left_out(cause)
                del asks[index], kept[index]
        answers = dict(zip(kept, self.condition.read(list(kept.values()), iter(given)), strict=True))
        return [answers.get(index) for index in range(len(queries))]


def _refusal(session: Session, ask: Ask, raised: Exception) -> str | None:
    """Say why the model cannot take this request, if it is one that the error was about."""
    if isinstance(raised, PromptTooLongError):
        is_meant = ask.prompt == raised.prompt
        return f"{ask.name}: it is too long for the server's context" if is_meant else None
    try:
        session.prompt_length(ask)
    except PromptError as error:
        return str(error)
    return None
