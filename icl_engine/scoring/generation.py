"""ROUGE-L and BLEU-2, as fractions."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
import regex

from icl_engine.scoring.parsing.words import spaced


def rouge_l(response: str, references: Sequence[str]) -> float:
    """The F-measure against the closest reference."""
    return float(_rouge().score_multi(references, response)["rougeL"].fmeasure)


def bleu_counts(response: str, references: Sequence[str]) -> tuple[float, ...]:
    """Matched and total unigrams and bigrams, then both lengths: what a corpus's BLEU-2 sums."""
    score = _bleu().corpus_score([spaced(response)], [[spaced(reference)] for reference in references])
    return (*score.counts, *score.totals, score.sys_len, score.ref_len)


def bleu_2(counts: Sequence[float] | np.ndarray) -> float:
    """BLEU-2 from `bleu_counts`, or from their sum or mean over a corpus."""
    whole = [round(count * 1e12) for count in counts]  # sacrebleu wants integers, and only ratios matter
    score = _bleu().compute_bleu(whole[:2], whole[2:4], *whole[4:], effective_order=True, max_ngram_order=2)
    return min(1.0, float(score.score) / 100)


class _Words:
    """On ASCII this is rouge-score's own tokenizer, which drops every other letter."""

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
