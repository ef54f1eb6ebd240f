"""A condition: everything that decides how a model is asked about an example, and how its answer is read."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import ClassVar

import numpy as np

from icl_engine.choices import MANY_LABELS, ReadingName
from icl_engine.evaluation.prompt_format import PromptFormat
from icl_engine.execution.session import Answer, Ask, Intervention, Offsets, Reuse
from icl_engine.runtime.sampling import Decoding
from icl_engine.scoring.confidence import Lead
from icl_engine.scoring.ranking import log_mean_probability
from icl_engine.tasks.demonstrations.plan import DemonstrationPlan
from icl_engine.tasks.demonstrations.selector import Selector
from icl_engine.tasks.parts import Turn
from icl_engine.tasks.prompts import Messages, labels_as_written
from icl_engine.tasks.task import Example, Task, category_of

NO_WRITING = Decoding(0)
CONTENT_FREE_INPUTS = ("N/A", "[MASK]", "")  # those of Zhao et al. 2021


@dataclass(frozen=True, eq=False)
class Condition:
    """One way of answering, under one seed and order. `recipes.py` saves it, and loads it for new texts."""

    name: str
    format: PromptFormat
    selector: Selector
    decoding: Decoding = NO_WRITING
    usual_limit: int | None = (
        None  # the task's token limit, where that of `decoding` is raised for long answers
    )
    readings: tuple[ReadingName, ...] = ("free",)
    strict: bool = False  # whether only an exact match is right
    interventions: Mapping[str, Intervention | None] = field(default_factory=dict)  # by category
    mask_name: str | None = None  # of a mask that `compare` was given
    fitted: Sequence[Example] = ()  # the rows that the mask, the classifier or the selected set learned from
    offsets: Mapping[str, list[float]] | None = (
        None  # what calibrated reading takes off each label, by category
    )
    # What is added to each label's log-probability, in the categories that have a rare label.
    favour: Mapping[str, list[float]] = field(default_factory=dict)
    chooses_reading: bool = False  # whether every reading is scored on the training rows too
    keeps_labels: bool = False  # whether every label is scored to its end, however many there are
    seed: int | None = None  # as responses.jsonl records it
    order: int | None = None

    uses_model: ClassVar[bool] = True

    @property
    def task(self) -> Task:
        """The task as the model sees it, in this condition's template and label words."""
        return self.format.wording.task

    @property
    def ranks(self) -> bool:
        """Whether any reading needs the likelihoods of the labels after the query."""
        return not set(self.readings) <= {"free", "channel"}

    @property
    def asks_labels(self) -> bool:
        """Whether a request asks for the likelihoods of the labels."""
        return self.ranks

    @property
    def drops_labels(self) -> bool:
        """Whether unlikely labels are dropped. A few labels cost less in one pass than in a round for each token."""
        return self.asks_labels and len(self.task.labels) >= MANY_LABELS

    def rankings(self, category: str) -> tuple[Offsets, ...]:
        """Return the offsets of each reading that ranks. Until calibration has its offsets, it needs every label."""
        lacks_offsets = "contextual" in self.readings or ("calibrated" in self.readings and not self.offsets)
        if self.keeps_labels or not self.drops_labels or lacks_offsets:
            return ()
        ranked = [(0.0,) * len(self.task.labels)] if "ranked" in self.readings else []
        calibrated = [tuple(self.offsets[category])] if self.offsets and "calibrated" in self.readings else []
        return (*ranked, *calibrated)

    def turns(self, queries: Sequence[Example]) -> Iterator[list[Turn]]:
        """Yield each query's prompt in the pieces that it is joined from."""
        return self.format.turns(self.selector.plan(queries))

    def asks(self, queries: Sequence[Example], split: str | None, writes: bool = True) -> Iterator[Ask]:
        """Make the requests for each query in turn. Errors name a query by its `split`, or without one by its place.

        A query has `asks_per_query` requests: its own, those with a content-free input, and those of the channel.
        """
        decoding = self.decoding if writes and "free" in self.readings else NO_WRITING
        labels = labels_as_written(self.task) if self.asks_labels else ()
        plan, (own, content_free, channel) = self.selector.plan(queries), self._request_counts
        direct = zip(self.format.prompts(plan), self.format.reuses(plan), strict=True)
        blanks = [self._with_input(plan, text) for text in CONTENT_FREE_INPUTS[:content_free]]
        label_first = self._label_first(plan)
        for index, (query, (prompt, reuse)) in enumerate(zip(queries, direct, strict=True)):
            name, category = query.place or repr(query.text[:40]), category_of(self.task, query)
            if split:
                name = ", ".join(filter(None, [f"{split} example {index} ({query.text[:40]!r})", self.name]))
            intervention, rankings = self.interventions.get(category), self.rankings(category)
            if own:
                yield Ask(name, prompt, decoding, intervention, self.usual_limit, labels, rankings, reuse)
            for prompts in blanks:
                yield Ask(name, next(prompts), NO_WRITING, intervention, labels=labels, reuse=reuse)
            for turned, its_reuse, text in islice(label_first, channel):
                yield Ask(name, turned, NO_WRITING, intervention, reuse=its_reuse, continuation=text)

    @property
    def _request_counts(self) -> tuple[int, int, int]:
        """How many of a query's requests hold the query itself, a content-free input, and a label first."""
        return (
            int(self.readings != ("channel",)),
            len(CONTENT_FREE_INPUTS) if "contextual" in self.readings else 0,
            len(self.task.labels) if "channel" in self.readings else 0,
        )

    @property
    def asks_per_query(self) -> int:
        return sum(self._request_counts) if self.uses_model else 0

    def _with_input(self, plan: DemonstrationPlan, text: str) -> Iterator[Messages | str]:
        """Yield each query's prompt, with the query's own demonstrations and `text` in the query's place."""
        blank = Example(self.format.as_every_input(text), ())
        return self.format.prompts(replace(plan, queries=[blank] * len(plan.queries)))

    def _label_first(self, plan: DemonstrationPlan) -> Iterator[tuple[Messages | str, Reuse | None, str]]:
        """Yield, for each query and label, the prompt that ends in that label and the query's text to follow it."""
        format, turned = self.format.label_first(plan)
        texts = (query.answers[0] for query in turned.queries)
        yield from zip(format.prompts(turned), format.reuses(turned), texts, strict=True)

    def read(self, queries: Sequence[Example], given: Iterator[Answer]) -> list[Answer]:
        """Take the answers to `asks(queries)` from `given`, and return one for each query, without what follows it."""
        answers = []
        for query in queries:
            own, content_free, channel = (tuple(islice(given, count)) for count in self._request_counts)
            answer = (
                self.format.trimmed(own[0], bool(self.decoding.stop)) if own else Answer("", "length", 0, 0)
            )
            answers.append(replace(self._favoured(query, answer), content_free=content_free, channel=channel))
        return answers

    def _favoured(self, query: Example, answer: Answer) -> Answer:
        if not answer.label_logprobs or not (favour := self.favour.get(category_of(self.task, query))):
            return answer
        return replace(answer, label_logprobs=np.add(answer.label_logprobs, favour).tolist())

    def lead(self, query: Example, answer: Answer) -> Lead:
        """Return the two best labels, in the condition's first reading."""
        return Lead.of(self.label_scores(query, answer, self.readings[0]))

    def label_scores(self, query: Example, answer: Answer, reading: ReadingName) -> np.ndarray:
        """Return each label's log-probability in a reading other than the free one, but for a constant."""
        if reading == "channel":
            return np.array([each.label_logprobs[0] for each in answer.channel])
        if reading == "contextual":
            return answer.label_logprobs - log_mean_probability(
                [x.label_logprobs for x in answer.content_free]
            )
        offsets = (
            self.offsets[category_of(self.task, query)] if reading == "calibrated" and self.offsets else 0
        )
        return np.subtract(answer.label_logprobs, offsets)
