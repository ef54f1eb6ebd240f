"""What `amplify` settles on held-out training rows: the weights of `combined`, the best row, and its confidence."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from statistics import fmean
from typing import NamedTuple

import numpy as np

from icl_engine.choices import MANY_LABELS, ReadingName
from icl_engine.errors import PromptError
from icl_engine.evaluation.baselines import Embeddings
from icl_engine.evaluation.combined import Combined
from icl_engine.evaluation.condition import Condition
from icl_engine.evaluation.evaluate import Pass, judge
from icl_engine.evaluation.held_out import Refit, answering, confidences_of, fit_calibration, folds_of
from icl_engine.execution.session import Answer, Ask, Session, fits
from icl_engine.results.row import row_name
from icl_engine.results.run import Coverage, HeldOut
from icl_engine.scoring.combination import Combination
from icl_engine.scoring.confidence import MOST_HELD_OUT, Calibration
from icl_engine.scoring.label_errors import macro_f1
from icl_engine.scoring.rarity import LEAST_WEIGHED, label_weights
from icl_engine.scoring.scorers import LabelScorer
from icl_engine.tasks.sampling import take
from icl_engine.tasks.task import Example, Task, text_key

# The conditions that `predict` may use by default. A tie goes to the first.
CANDIDATES = ("combined", "amplified", "embeddings", "retrieval", "few-shot", "zero-shot")
_SIDES = ("amplified", "embeddings")  # of `combined`
_LEARNING = ("combined", *_SIDES)
_STAGE = "Answering held-out training rows"
_EARLY_ROWS, _HOPELESS = 32, 0.3  # a prompt that is so far behind after so many rows answers no more
_THRESHOLDS = [step / 100 for step in range(100)]
RowKey = tuple[str, ReadingName]  # a condition's name and a reading


class Unseen(NamedTuple):
    """A condition's answers to training rows."""

    answers: list[Answer]
    is_unseen: bool  # false if it had learned from some of the rows, and could not be made again without them


class Validated(NamedTuple):
    record: HeldOut
    calibrations: dict[str, Calibration]  # by the name of the row


@dataclass(frozen=True)
class Validation:
    session: Session
    rows: Sequence[Example]  # all the held-out rows, which calibrate confidence
    compared: int  # how many of them every condition answers
    refit: Refit
    budget: Sequence[Example] = ()  # if there are any, the only rows that `combined` may be weighed on
    # The mask's condition as it is found again, by the rows that it learns from.
    _refitted: dict[tuple[Example, ...], Condition | None] = field(default_factory=dict)

    def asks(self, conditions: Sequence[Condition]) -> Iterator[tuple[Condition, Ask]]:
        """Yield the requests for the held-out rows, but for those that depend on how the conditions do."""
        for each in conditions:
            if each.name in CANDIDATES:
                in_all = self.rows if each.task.scorer.ranks else self.rows[: self.compared]
                rows = in_all if each.name in _LEARNING else self.rows[:_EARLY_ROWS]
                yield from ((each, ask) for ask in answering(each, "free").asks(rows, "training"))

    def fitting(self, conditions: Sequence[Condition]) -> "Validation":
        """Leave out the rows that are too long for the prompt of any condition."""
        asks = [
            answering(x, "free").asks(self.rows, None)
            for x in conditions
            if x.name in CANDIDATES and x.uses_model
        ]
        each_row = zip(self.rows, *asks, strict=True)
        if not (rows := [row for row, *own in each_row if all(fits(self.session, x) for x in own)]):
            raise PromptError(
                "no held-out training row fits the model's context with its demonstrations: lower --shots"
            )
        return replace(self, rows=rows)

    def _answers(self, condition: Condition, rows: Sequence[Example]) -> list[Answer]:
        return condition.read(rows, iter(self.session.answer(condition.asks(rows, "training"), _STAGE)))

    def _refit_once(self, condition: Condition, rows: Sequence[Example]) -> Condition | None:
        if (key := tuple(rows)) not in self._refitted:
            self._refitted[key] = self.refit(condition, rows)
        return self._refitted[key]

    def _unseen(self, condition: Condition, rows: Sequence[Example], reading: ReadingName = "free") -> Unseen:
        found: dict[Example, Answer] = {}
        # Sorted, the same rows fall into the same folds, whose masks are found once.
        folds = list(folds_of(condition, sorted(rows, key=lambda row: row.text), self._refit_once))
        for fold in folds:
            found |= zip(fold.rows, self._answers(answering(fold.condition, reading), fold.rows), strict=True)
        return Unseen([found[row] for row in rows], all(fold.is_unseen for fold in folds))

    @property
    def weighing_rows(self) -> Sequence[Example]:
        """The rows that the weights of `combined` are fitted to."""
        if not self.budget:
            return self.rows
        allowed = set(map(text_key, self.budget))
        # Where the held-out rows are cross-validated anyway, the same folds serve.
        return [row for row in self.rows if text_key(row) in allowed] or take(self.budget, MOST_HELD_OUT, 0)

    def with_weights(self, conditions: Sequence[Condition]) -> list[Condition]:
        """Fit the weights of `combined`, if it is a condition, to answers that its two sides give to unseen rows."""
        named, rows = {each.name: each for each in conditions}, self.weighing_rows
        if not isinstance(combined := named.get("combined"), Combined):
            return list(conditions)
        of_mask, of_embeddings = (
            [answer.label_logprobs for answer in self._unseen(named[side], rows).answers] for side in _SIDES
        )
        labels, weights = combined.task.labels, label_weights(row.answers[0] for row in combined.fitted)
        gold = [labels.index(row.answers[0]) for row in rows]
        fitted = Combination.fit(of_mask, of_embeddings, gold, [weights.get(label, 1) for label in labels])
        return [replace(combined, combination=fitted) if each is combined else each for each in conditions]

    def _row_answers(
        self, conditions: Mapping[str, Condition], row: RowKey, rows: Sequence[Example]
    ) -> Unseen:
        name, reading = row
        if not isinstance(condition := conditions[name], Combined):
            return self._unseen(condition, rows, reading)
        mask, classifier = (self._unseen(conditions[side], rows, reading) for side in _SIDES)
        return Unseen(
            condition.joined(mask.answers, classifier.answers), mask.is_unseen and classifier.is_unseen
        )

    def _scores(self, conditions: Mapping[str, Condition], is_uneven: bool) -> dict[RowKey, float]:
        """Score each row on the same held-out rows, but for those that are hopeless or have seen some of them."""
        compared, scores = self.rows[: self.compared], {}
        early, to_beat = compared[:_EARLY_ROWS], 0.0  # the best score on those rows so far
        for name, condition in conditions.items():
            for reading in _readings(condition):
                score = partial(_score, condition, reading, is_uneven)
                answered = partial(self._row_answers, conditions, (name, reading))
                if name not in _LEARNING and score(early, answered(early).answers) < to_beat - _HOPELESS:
                    continue
                answers, is_unseen = answered(compared)
                if is_unseen:
                    scores[name, reading] = score(compared, answers)
                    to_beat = max(to_beat, score(early, answers[: len(early)]))
        return scores

    def validate(self, passes: Mapping[str, Pass], is_uneven: bool) -> Validated:
        """Score each condition on the held-out rows, and calibrate the best one's confidence and the trained ones'.

        `passes` gives the conditions with their calibration offsets. Their test answers serve the coverage alone.
        """
        conditions = {name: passes[name].condition for name in CANDIDATES if name in passes}
        scores = self._scores(conditions, is_uneven)
        best = max(scores, key=lambda row: round(scores[row], 9))
        record = HeldOut(
            rows=min(self.compared, len(self.rows)),
            metric="macro_f1" if is_uneven else "accuracy",
            scores={row_name(*row): score for row, score in scores.items()},
            best=row_name(*best),
        )
        if not conditions["amplified"].task.scorer.ranks:
            return Validated(record, {})
        classifier, calibrations = conditions.get("embeddings"), {}
        assert isinstance(classifier, Embeddings | None)
        trained: list[RowKey] = [(name, "free") for name in _LEARNING if name in conditions]
        for name, reading in dict.fromkeys([best, *trained]):
            answers, is_unseen = self._row_answers(conditions, (name, reading), self.rows)
            condition = answering(conditions[name], reading)
            leads = list(map(condition.lead, self.rows, answers))
            # A mask that is not the best does without the encoder.
            familiar = classifier if (name, reading) == best or name != "amplified" else None
            calibrations[row_name(name, reading)] = fit_calibration(
                condition.task, self.rows, leads, familiar, is_unseen
            )
        coverage = self._coverage(passes[best[0]], best[1], calibrations[record.best], classifier)
        return Validated(record.model_copy(update={"coverage": coverage}), calibrations)

    def _coverage(
        self, tested: Pass, reading: ReadingName, calibration: Calibration, classifier: Embeddings | None
    ) -> list[Coverage]:
        """Return what `predict` would answer of the test rows at each least confidence."""
        condition, rows, answers = answering(tested.condition, reading), tested.examples, tested.answers
        if not answers[0].label_logprobs:
            answers = self._answers(condition, rows)
        leads = list(map(condition.lead, rows, answers))
        confidences = np.array(confidences_of(calibration, rows, leads, classifier))
        right = np.array(
            [condition.task.labels[x.best] in row.answers for x, row in zip(leads, rows, strict=True)]
        )
        kept = {least: right[confidences >= least] for least in _THRESHOLDS}
        return [
            Coverage(min_confidence=least, answered=len(own) / len(rows), accuracy=float(own.mean()))
            for least, own in kept.items()
            if len(own)
        ]


def lack_a_rare_label(task: Task, rows: Sequence[Example], trained_on: Sequence[Example]) -> bool:
    """Tell whether training took so many of a rare label's rows that the others cannot show how well it is learned.

    One label among many does not count for enough to be worth cross-validation.
    """
    if not task.scorer.ranks or len(task.labels) >= MANY_LABELS:
        return False
    counts, weights = Counter(x.answers[0] for x in rows), label_weights(x.answers[0] for x in trained_on)
    return any(weight > 1 and counts[label] < LEAST_WEIGHED for label, weight in weights.items())


def _readings(condition: Condition) -> list[ReadingName]:
    """List the readings in which `predict` may use a condition. Under the free one's name it ranks the labels."""
    return ["calibrated", "free"] if condition.chooses_reading and condition.offsets else ["free"]


def _score(
    condition: Condition,
    reading: ReadingName,
    is_uneven: bool,
    rows: Sequence[Example],
    answers: Sequence[Answer],
) -> float:
    condition, scorer = answering(condition, reading), condition.task.scorer
    (judged,) = judge(condition, rows, answers).judgements.values()
    if is_uneven and isinstance(scorer, LabelScorer):
        outcomes = [scorer.outcome(row, each) for row, each in zip(rows, judged, strict=True) if each]
        return macro_f1([label for label in scorer.label_scores(outcomes) if label.n])
    return fmean(each.score if each else 0 for each in judged)
