"""Scoring a task whose answer is a short text, by exact match."""

import numpy as np

from icl_engine.scoring.parsing.mentions import contains_answer
from icl_engine.scoring.scorers.base import Gold, Judgement, Scorer


class OpenScorer(Scorer):
    def _judge(self, example: Gold, response: str, strict: bool) -> Judgement:
        score = super()._judge(example, response, strict).score
        return Judgement(score, (score, contains_answer(response, example.answers)))

    def further_figures(self, counts: np.ndarray) -> dict[str, float]:
        return {"contains": float(counts[1])}
