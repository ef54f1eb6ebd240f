"""Scoring a task whose answer is free text, by ROUGE-L or BLEU-2."""

from collections.abc import Iterable
from functools import cache
from typing import Any

import numpy as np
import regex

from icl_engine.scoring.parsing.words import spaced
from icl_engine.scoring.scorers.base import Gold, Judgement, Scorer


class GenerationScorer(Scorer):
    metrics = ("rouge-l", "bleu-2")
    token_limit = 128
    takes_styles = True

    def answers_to_fit(self, examples: Iterable[Gold]) -> Iterable[str]:
        return ()  # a response need not give a reference text whole

    def _judge(self, example: Gold, response: str, strict: bool) -> Judgement:
        if self.metric != "bleu-2":
            score = float(_rouge().score_multi(example.answers, response)["rougeL"].fmeasure)
            return Judgement(score, (score,))
        bleu = _bleu().corpus_score([spaced(response)], [[spaced(each)] for each in example.answers])
        counts = (*bleu.counts, *bleu.totals, bleu.sys_len, bleu.ref_len)
        return Judgement(self.value(np.array(counts, float)), counts)

    def value(self, counts: np.ndarray) -> float:
        if self.metric != "bleu-2":
            return float(counts[0])
        whole = [round(count * 1e12) for count in counts]  # sacrebleu wants integers, and only ratios matter
        bleu = _bleu().compute_bleu(
            whole[:2], whole[2:4], *whole[4:], effective_order=True, max_ngram_order=2
        )
        return min(1.0, float(bleu.score) / 100)


class _Words:
    """Splits text into words in any script. rouge-score's own tokenizer drops every letter beyond ASCII."""

    def tokenize(self, text: str) -> list[str]:
        return regex.findall(r"[\p{L}\p{N}][\p{L}\p{N}\p{M}]*", spaced(text).lower())


@cache
def _rouge() -> Any:
    from rouge_score.rouge_scorer import RougeScorer

    return RougeScorer(["rougeL"], tokenizer=_Words())


@cache
def _bleu() -> Any:
    from sacrebleu.metrics import BLEU

    return BLEU(max_ngram_order=2, smooth_method="none")
