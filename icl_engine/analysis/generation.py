"""ROUGE-L and BLEU-2, as fractions."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np


def rouge_l(response: str, references: Sequence[str]) -> float:
    """The F-measure against the closest reference."""
    return float(_rouge().score_multi(references, response)["rougeL"].fmeasure)


def bleu_counts(response: str, references: Sequence[str]) -> tuple[float, ...]:
    """Matched and total unigrams and bigrams, then both lengths: what a corpus's BLEU-2 sums."""
    score = _bleu().corpus_score([response], [[reference] for reference in references])
    return (*score.counts, *score.totals, score.sys_len, score.ref_len)


def bleu_2(counts: Sequence[float] | np.ndarray) -> float:
    """BLEU-2 from `bleu_counts`, or from their sum or mean over a corpus."""
    whole = [round(count * 1e12) for count in counts]  # sacrebleu wants integers, and only ratios matter
    score = _bleu().compute_bleu(whole[:2], whole[2:4], *whole[4:], max_ngram_order=2)
    return min(1.0, float(score.score) / 100)


@cache
def _rouge() -> Any:
    from rouge_score.rouge_scorer import RougeScorer
    from rouge_score.tokenizers import DefaultTokenizer

    # Left to choose a tokenizer, the scorer logs that, which installs a handler on the root logger.
    return RougeScorer(["rougeL"], tokenizer=DefaultTokenizer())


@cache
def _bleu() -> Any:
    from sacrebleu.metrics import BLEU

    return BLEU(max_ngram_order=2, smooth_method="none")
