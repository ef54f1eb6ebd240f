"""One scorer for each kind of task. Once a task is loaded, code asks its scorer what suits that kind."""

from typing import Literal

from icl_engine.scoring.scorers.base import Scorer
from icl_engine.scoring.scorers.generation import GenerationScorer
from icl_engine.scoring.scorers.labels import LabelScorer
from icl_engine.scoring.scorers.multi_label import MultiLabelScorer
from icl_engine.scoring.scorers.open_answers import OpenScorer
from icl_engine.scoring.scorers.spans import SpanScorer

Kind = Literal["labels", "multi-label", "open", "spans", "generation"]
SCORERS: dict[str, type[Scorer]] = {
    "labels": LabelScorer,
    "multi-label": MultiLabelScorer,
    "open": OpenScorer,
    "spans": SpanScorer,
    "generation": GenerationScorer,
}
