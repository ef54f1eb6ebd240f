"""Answers to training rows that a condition has not learned from, and the confidence that is calibrated on them."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from icl_engine.choices import ReadingName
from icl_engine.evaluation.baselines import Embeddings
from icl_engine.evaluation.condition import Condition
from icl_engine.scoring.confidence import LEAST_HELD_OUT, MOST_HELD_OUT, Calibration, Lead
from icl_engine.tasks.sampling import shuffled
from icl_engine.tasks.task import Example, Task, by_category, category_of, text_key

FOLDS = 3
# Gives a mask's condition as it would be had it learned from those rows alone, or None if it cannot be found again.
Refit = Callable[[Condition, Sequence[Example]], Condition | None]


class Fold(NamedTuple):
    condition: Condition
    rows: list[Example]
    is_unseen: bool  # whether the rows are new to the condition


def held_out_rows(
    task: Task, categories: Sequence[str], learned: Iterable[Example], seed: int
) -> list[Example]:
    """Draw training rows that are not among the `learned` ones. Where those are few, the learned ones follow."""
    used_texts = set(map(text_key, learned))
    drawn = (task.train[index] for index in shuffled(len(task.train), seed, "confidence"))
    spare: dict[str, Example] = {}
    used: dict[str, Example] = {}
    for example in drawn:
        if category_of(task, example) in categories:
            (used if text_key(example) in used_texts else spare).setdefault(text_key(example), example)
        if len(spare) == MOST_HELD_OUT:
            break
    return [*spare.values(), *(used.values() if len(spare) < LEAST_HELD_OUT else ())][:MOST_HELD_OUT]


def folds_of(condition: Condition, rows: Sequence[Example], refit: Refit) -> Iterator[Fold]:
    """Divide the rows among conditions that have not learned from them.

    The condition itself takes those that are new to it. For the others it is made again, each time without a third
    of any label's rows at most.
    """

    def labels_of(row: Example) -> tuple[str, ...]:
        return row.answers if condition.task.scorer.ranks else ()

    learned = set(map(text_key, condition.fitted))
    if unseen := [x for x in rows if text_key(x) not in learned]:
        yield Fold(condition, unseen, True)
    seen = sorted((x for x in rows if text_key(x) in learned), key=lambda x: x.answers)
    in_all = Counter(map(labels_of, condition.fitted))
    shares = [count / max(count, in_all[labels]) for labels, count in Counter(map(labels_of, seen)).items()]
    count = min(len(seen), math.ceil(FOLDS * max(shares, default=0)))
    for fold in (seen[start::count] for start in range(count)):
        left_out = set(map(text_key, fold))
        rest = [x for x in condition.fitted if text_key(x) not in left_out]
        if condition.uses_model:
            without = refit(condition, rest)
        else:
            is_whole = by_category(condition.task, rest).keys() >= by_category(condition.task, fold).keys()
            without = replace(condition, fitted=rest) if is_whole else None
        yield Fold(without or condition, fold, without is not None)


def answering(condition: Condition, reading: ReadingName) -> Condition:
    """Return a condition as it answers new texts: on a task with labels it ranks them, even under the free reading."""
    if condition.task.scorer.ranks and reading == "free":
        reading = "ranked"
    return replace(condition, readings=(reading,))


def fit_calibration(
    task: Task, rows: Sequence[Example], leads: Sequence[Lead], classifier: Embeddings | None, is_unseen: bool
) -> Calibration:
    """Calibrate confidence on the answers to held-out rows. With a `classifier`, it also rests on their familiarity."""
    right = [task.labels[lead.best] in row.answers for lead, row in zip(leads, rows, strict=True)]
    familiarity = classifier.held_out_familiarity(rows) if classifier else None
    return Calibration.fit([lead.margin for lead in leads], right, is_unseen, familiarity)


def confidences_of(
    calibration: Calibration, queries: Sequence[Example], leads: Sequence[Lead], classifier: Embeddings | None
) -> list[float]:
    """Return the confidence in the answer to each new text, to the digits that `predict` gives."""
    familiarities = [0.0] * len(queries)
    if calibration.familiarity_slope and queries:
        assert classifier
        familiarities = classifier.familiarities(queries)
    return [round(calibration.confidence(x.margin, y), 4) for x, y in zip(leads, familiarities, strict=True)]
