"""Scoring a task whose answer is one label."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import cast

import numpy as np

from icl_engine.scoring.label_errors import NO_LABEL, LabelScore, Outcome
from icl_engine.scoring.parsing.labels import ISIF, ISOOF, OOS, Category
from icl_engine.scoring.scorers.base import Gold, Judgement, Judgements, Scorer

FACTORS = ("label_space", "format", "discrimination")


def factor_of(before: str | None, after: str | None) -> str:
    """Return the factor that is credited when an answer turns right or wrong between these two categories."""
    if OOS in (before, after):
        return "label_space"
    return "format" if ISOOF in (before, after) else "discrimination"


class LabelScorer(Scorer):
    categories = (ISIF, ISOOF, OOS)
    has_labels = classifies = ranks = True

    @staticmethod
    def default_instruction(labels: Sequence[str], answer_name: str) -> str:
        return f"Classify the input as one of: {', '.join(labels)}."

    def answers_to_fit(self, examples: Iterable[Gold]) -> Iterable[str]:
        return self.labels

    def _judge(self, example: Gold, response: str, strict: bool) -> Judgement:
        category, label = self.reader.read(response, strict)
        score = float(category == ISIF and label in example.answers)
        return Judgement(score, (score,), cast(Category, category), label)

    def factors(self, before: Judgements, after: Judgements) -> dict[str, np.ndarray]:
        turned = after.counts[..., 0] - before.counts[..., 0]
        credited = np.vectorize(factor_of, otypes=[object])(before.categories, after.categories)
        return {name: turned * (credited == name) for name in FACTORS}

    def outcome(self, example: Gold, judgement: Judgement) -> Outcome:
        """Pair a response's answer with the gold one. Of several accepted answers, one that was given counts."""
        predicted = judgement.label if judgement.category == ISIF and judgement.label else NO_LABEL
        return Outcome(predicted if judgement.score else example.answers[0], predicted)

    def label_scores(self, outcomes: Sequence[Outcome]) -> list[LabelScore]:
        pairs, predicted = Counter(outcomes), Counter(each.predicted for each in outcomes)
        return [
            LabelScore.of(
                label, predicted[label], {x: pairs[Outcome(label, x)] for x in (*self.labels, NO_LABEL)}
            )
            for label in self.labels
        ]
