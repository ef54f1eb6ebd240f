"""Scoring a task whose answer is a set of labels."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import islice, permutations

import numpy as np

from icl_engine.errors import TaskError
from icl_engine.scoring.label_errors import NO_LABEL, LabelScore, Outcome
from icl_engine.scoring.parsing.label_sets import SetReader
from icl_engine.scoring.parsing.labels import ISIF, OOS, Reader, Reading
from icl_engine.scoring.parsing.thinking import without_thinking
from icl_engine.scoring.scorers.base import Gold, Judgement
from icl_engine.scoring.scorers.labels import LabelScorer

_MOST_ORDERS = 120  # all those of five labels


class MultiLabelScorer(LabelScorer):
    """Marks a response right if it gives exactly the gold set, which an example holds as one text."""

    ranks, answers_are_sets = False, True
    label_request = "Answer with all of these labels that apply, and no others"

    @cached_property
    def _sets(self) -> SetReader:
        return SetReader(self.reader)

    @staticmethod
    def default_instruction(labels: Sequence[str], answer_name: str) -> str:
        sets = SetReader(Reader(labels))
        return f"List all the labels that apply to the input, or say {sets.empty}. Choose from: {sets.write(labels)}."

    def _set_in(self, answer: str) -> frozenset[str]:
        category, labels = self._sets.read(answer, strict=True)
        if category != ISIF:
            raise TaskError(f"the answer {answer!r} is no set of the task's labels: {', '.join(self.labels)}")
        return labels

    def gold_answers(self, given: Sequence[str]) -> tuple[str, ...]:
        return (self._sets.write(frozenset().union(*map(self._set_in, given))),)

    def labels_of(self, example: Gold) -> Sequence[str]:
        return sorted(self._set_in(example.answers[0]), key=self.labels.index)

    def exact_answers(self, example: Gold) -> tuple[str, ...]:
        orders = islice(permutations(self.labels_of(example)), _MOST_ORDERS)
        return tuple(self._sets.separator.join(order) or self._sets.empty for order in orders)

    def answers_to_fit(self, examples: Iterable[Gold]) -> Iterable[str]:
        return (example.answers[0] for example in examples)

    def read(self, response: str, strict: bool = False) -> Reading:
        category, labels = self._sets.read(without_thinking(response), strict)
        return Reading(category, None if category == OOS else self._sets.write(labels))

    def prediction(self, response: str) -> str | None:
        return self.read(response).label

    def _judge(self, example: Gold, response: str, strict: bool) -> Judgement:
        gold, (category, labels) = self._set_in(example.answers[0]), self._sets.read(response, strict)
        predicted = labels if category == ISIF else frozenset()
        score = float(category == ISIF and labels == gold)
        by_label = (label in each for each in (predicted & gold, predicted, gold) for label in self.labels)
        return Judgement(
            score, (score, *by_label), category, None if category == OOS else self._sets.write(labels)
        )

    def further_figures(self, counts: np.ndarray) -> dict[str, float]:
        right, predicted, gold = counts[1:].reshape(3, -1)
        if not (occurs := predicted + gold > 0).any():
            # With nothing to find, "none" is right.
            return dict.fromkeys(("micro_f1", "macro_f1"), float(counts[0]))
        return {
            "micro_f1": float(2 * right.sum() / (predicted + gold).sum()),
            "macro_f1": float((2 * right[occurs] / (predicted + gold)[occurs]).mean()),
        }

    def label_scores(self, outcomes: Sequence[Outcome]) -> list[LabelScore]:
        sets = [[self._sets.read(text).labels for text in outcome] for outcome in outcomes]

        def score(label: str) -> LabelScore:
            found = [label in predicted for gold, predicted in sets if label in gold]
            count = sum(label in predicted for _, predicted in sets)
            return LabelScore.of(label, count, {label: sum(found), NO_LABEL: found.count(False)})

        return list(map(score, self.labels))
