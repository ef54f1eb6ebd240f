"""What a chosen condition makes of new texts: a written answer, or its two best labels."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy as np

from icl_engine.errors import PromptError
from icl_engine.execution.remote.prompt_cuts import PromptTooLongError
from icl_engine.execution.session import Answer, Ask, Intervention, Session, fits
from icl_engine.predict.choosing import Chosen
from icl_engine.results.run import AmplifyResults
from icl_engine.runtime.sampling import Decoding
from icl_engine.scoring.classifier import Classifier, fit
from icl_engine.scoring.confidence import Lead
from icl_engine.scoring.limits import USUAL_LIMIT
from icl_engine.scoring.parsing.thinking import without_thinking
from icl_engine.tasks.prompts import cut_continuation, labels_as_written, without_ending
from icl_engine.tasks.task import Example, category_of


class Labeller(Protocol):
    def leads(self, queries: Sequence[Example], stage: str) -> list[Lead | None]:
        """None where no label was given."""

    def fitting(self, queries: Sequence[Example]) -> list[Example]:
        """Those that are not too long."""


@dataclass(frozen=True)
class ByModel:
    chosen: Chosen
    session: Session
    interventions: Mapping[str, Intervention | None]  # by category
    left_out: Callable[[str], None]  # is told the name of each query that the model cannot take, and why

    @property
    def ranks(self) -> bool:
        """A remote model may be unable to, so it does only where the run has shown that it can."""
        return self.chosen.task.kind == "labels" and (
            not self.session.is_paid or self.chosen.row.reading != "free"
        )

    def asks(self, queries: Sequence[Example]) -> list[Ask]:
        chosen, record, task = self.chosen, self.chosen.record, self.chosen.task
        stops = isinstance(record, AmplifyResults) and chosen.placement == "plain"
        writing = Decoding(
            record.max_new_tokens or USUAL_LIMIT, stop=(chosen.recipe.end_of_answer,) if stops else ()
        )
        return [
            Ask(
                query.place or repr(query.text[:40]),
                prompt,
                Decoding(0) if self.ranks else writing,
                self.interventions.get(category_of(task, query)),
                labels=labels_as_written(chosen.wording.task) if self.ranks else (),
                leaders_only=chosen.row.reading != "calibrated",
            )
            for query, prompt in zip(queries, chosen.prompts(queries), strict=True)
        ]

    def fitting(self, queries: Sequence[Example]) -> list[Example]:
        return [
            query for query, ask in zip(queries, self.asks(queries), strict=True) if fits(self.session, ask)
        ]

    def _answers(self, queries: Sequence[Example], stage: str) -> list[Answer | None]:
        """None for a query that the model cannot take, such as one that is too long. The others are answered."""
        asks = dict(enumerate(self.asks(queries)))
        while True:
            try:
                answers = dict(zip(asks, self.session.answer(asks.values(), stage), strict=True))
                return [answers.get(index) for index in range(len(queries))]
            except (PromptError, PromptTooLongError) as error:
                causes = {index: cause for index, ask in asks.items() if (cause := self._refusal(ask, error))}
                if not causes:
                    raise
            for index, cause in causes.items():
                self.left_out(cause)
                del asks[index]

    def _refusal(self, ask: Ask, raised: Exception) -> str | None:
        if isinstance(raised, PromptTooLongError):
            return (
                f"{ask.name}: it is too long for the server's context"
                if ask.prompt == raised.prompt
                else None
            )
        try:
            self.session.prompt_length(ask)
        except PromptError as error:
            return str(error)
        return None

    def written(self, queries: Sequence[Example], stage: str) -> list[str | None]:
        return [self._text(answer) if answer else None for answer in self._answers(queries, stage)]

    def _text(self, answer: Answer) -> str | None:
        task, text = self.chosen.wording.task, answer.text or ""
        if self.chosen.placement == "plain":
            text = cut_continuation(task, text, answer.is_cut)
        return without_thinking(without_ending(task, text)).strip() or None

    def leads(self, queries: Sequence[Example], stage: str) -> list[Lead | None]:
        chosen, task = self.chosen, self.chosen.wording.task
        if not self.ranks:
            read = (task.read(text or "").label for text in self.written(queries, stage))
            return [None if label is None else Lead(task.labels.index(label), None, 0.0) for label in read]
        offsets = chosen.way.offsets if chosen.row.reading == "calibrated" else None
        return [
            Lead.of(np.subtract(answer.label_logprobs, offsets[category_of(task, query)] if offsets else 0))
            if answer
            else None
            for query, answer in zip(queries, self._answers(queries, stage), strict=True)
        ]


@dataclass(frozen=True)
class ByEmbeddings:
    chosen: Chosen
    rows: Sequence[Example]  # to learn from

    def fitting(self, queries: Sequence[Example]) -> list[Example]:
        return list(queries)

    @cached_property
    def _classifiers(self) -> dict[str, Classifier]:
        task, known = self.chosen.task, self.chosen.retriever.embed([row.text for row in self.rows])
        categories, answers = (
            np.array([category_of(task, x) for x in self.rows]),
            [x.answers[0] for x in self.rows],
        )
        return {
            name: fit(known[categories == name], np.array(answers, object)[categories == name].tolist())
            for name in set(categories.tolist())
        }

    def leads(self, queries: Sequence[Example], stage: str) -> list[Lead | None]:
        task, vectors = (
            self.chosen.task,
            self.chosen.retriever.embed_queries([query.text for query in queries]),
        )
        classifiers = (self._classifiers.get(category_of(task, query)) for query in queries)
        return [
            Lead.of(classifier.logprobs(vector[None], task.labels)[0]) if classifier else None
            for classifier, vector in zip(classifiers, vectors, strict=True)
        ]
