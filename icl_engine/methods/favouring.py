"""Undoing a tuned mask's bias against rare labels.

A mask soon knows the few rows of a rare label by heart, however they are weighed. It still scores that label higher
on new texts that have it than on others, but seldom high enough to win.
"""

from dataclasses import replace

import numpy as np

from icl_engine.choices import MANY_LABELS
from icl_engine.evaluation.condition import Condition
from icl_engine.execution.session import Session
from icl_engine.scoring.confidence import MOST_HELD_OUT
from icl_engine.scoring.rarity import label_weights
from icl_engine.tasks.demonstrations.selector import Selector
from icl_engine.tasks.sampling import take
from icl_engine.tasks.task import by_category

TAKEN_SHARE = 0.015  # of the common labels' training rows, which the rare labels together may win
_JUST_BELOW = 0.01


def favoured(session: Session, condition: Condition) -> Condition:
    """Give a mask's condition the most favour for each rare label under which it wins only a few of the other rows."""
    task, favour = condition.task, {}
    # Of many labels, the unlikely ones have no exact score.
    if not task.scorer.ranks or len(task.labels) >= MANY_LABELS:
        return condition
    plain = Condition(
        condition.name,
        condition.format,
        Selector(task),
        readings=("ranked",),
        interventions=condition.interventions,
    )
    for category, rows in by_category(task, condition.fitted).items():
        rare = [label for label, weight in label_weights(x.answers[0] for x in rows).items() if weight > 1]
        if not rare:
            continue
        common = take([row for row in rows if row.answers[0] not in rare], MOST_HELD_OUT, 0)
        answers = session.answer(plain.asks(common, "training"), "Favouring rare labels")
        scores, is_rare = np.array([each.label_logprobs for each in answers]), np.isin(task.labels, rare)
        behind = np.sort(scores[:, ~is_rare].max(axis=1, keepdims=True) - scores, axis=0)  # [rows, labels]
        most = behind[int(TAKEN_SHARE * len(common) / len(rare))] - _JUST_BELOW
        favour[category] = (most.clip(min=0) * is_rare).round(3).tolist()
    return replace(condition, favour=favour)
