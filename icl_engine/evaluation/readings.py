"""From a condition's answers to its responses in each reading."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from statistics import fmean
from typing import NamedTuple

import numpy as np

from icl_engine.choices import ReadingName
from icl_engine.execution.session import Answer
from icl_engine.results.run import Ranking, Response
from icl_engine.scoring.ranking import calibrated, mean_logprobs, probabilities
from icl_engine.scoring.summary import Runs, judge
from icl_engine.tasks.prompts import labels_as_written
from icl_engine.tasks.sampling import take
from icl_engine.tasks.task import Example, Task, category_of


def rows_of_each_category(
    task: Task, pool: Sequence[Example], test: Sequence[Example], count: int, seed: int
) -> list[Example]:
    """Up to `count` for each category that is tested. No label has a say."""
    categories = sorted({category_of(task, example) for example in test})
    return [
        row
        for name in categories
        for row in take([x for x in pool if category_of(task, x) == name], count, seed)
    ]


@dataclass(frozen=True)
class Readings:
    """How the answers of one experiment are read."""

    task: Task
    names: tuple[ReadingName, ...]
    strict: bool
    reference_rows: Sequence[Example] = ()  # the training inputs that calibrate

    @property
    def labels(self) -> tuple[str, ...]:
        """Whose likelihoods have to be asked for."""
        return () if self.names == ("free",) else labels_as_written(self.task)

    def responses(
        self,
        condition: str,
        seed: int | None,
        examples: Sequence[Example],
        answers: Sequence[Answer],
        reference: Sequence[Answer] = (),
    ) -> list[Response]:
        """`reference` holds the same condition's answers to the reference rows."""
        found = [
            self._written(condition, seed, index, *pair)
            for index, pair in enumerate(zip(examples, answers, strict=True))
        ]
        logprobs = np.array([answer.label_logprobs for answer in answers])
        if "ranked" in self.names:
            found = [
                replace(x, ranked=ranking)
                for x, ranking in zip(found, self._rankings(examples, logprobs), strict=True)
            ]
        if "calibrated" in self.names:
            own, theirs = (
                [category_of(self.task, x) for x in rows] for rows in (examples, self.reference_rows)
            )
            logprobs = calibrated(logprobs, own, [answer.label_logprobs for answer in reference], theirs)
            found = [
                replace(x, calibrated=ranking)
                for x, ranking in zip(found, self._rankings(examples, logprobs), strict=True)
            ]
        return found

    def _written(
        self, condition: str, seed: int | None, index: int, example: Example, answer: Answer
    ) -> Response:
        text = answer.text if "free" in self.names else None
        judged = judge(self.task, example, text, self.strict)
        return Response(
            condition=condition,
            seed=seed,
            index=index,
            text=example.text,
            answers=list(example.answers),
            group=example.group,
            response=text,
            finish_reason=answer.finish_reason if "free" in self.names else "not_asked",
            score=judged.score,
            category=judged.category,
            label=judged.label,
            went_on=True if answer.finish_reason == "length" and answer.went_on else None,
        )

    def _rankings(self, examples: Sequence[Example], logprobs: np.ndarray) -> list[Ranking]:
        labels, rankings = self.task.labels, []
        for example, shares in zip(examples, probabilities(logprobs), strict=True):
            label = labels[shares.argmax()]
            rankings.append(
                Ranking(
                    label, float(label in example.answers), dict(zip(labels, shares.tolist(), strict=True))
                )
            )
        return rankings

    def offsets(self, reference: Sequence[Answer]) -> dict[str, list[float]] | None:
        """What calibrated reading takes off each label, by category."""
        if "calibrated" not in self.names:
            return None
        categories = [category_of(self.task, x) for x in self.reference_rows]
        return mean_logprobs([answer.label_logprobs for answer in reference], categories)

    def training_accuracy(self, reference: Sequence[Answer]) -> dict[ReadingName, float]:
        responses = self.responses("", None, self.reference_rows, reference, reference)
        return {name: fmean(each.read_as(name).score or 0 for each in responses) for name in self.names}


class Answered(NamedTuple):
    """One condition's answers under one seed."""

    test: Sequence[Answer]
    reference: Sequence[Answer]

    @classmethod
    def taken(cls, answers: Iterator[Answer], test: Sequence[Example], readings: Readings) -> "Answered":
        return cls(list(islice(answers, len(test))), list(islice(answers, len(readings.reference_rows))))


def runs_of(responses: Iterable[Response], condition: str, reading: ReadingName = "free") -> Runs:
    """A condition's answers, [runs][examples]."""
    runs = defaultdict(list)
    for response in responses:
        if response.condition == condition:
            runs[response.run].append(response.read_as(reading).response)
    return list(runs.values())
