"""Drawing a token from each row of logits, in plain PyTorch. The noise is a hash of the row's counter and the token."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

DRAW_BYTES = 256 * 2**20
# The temporaries of a draw: for each token of the vocabulary, and for each that top-k leaves a candidate.
_TOKEN_BYTES, _CANDIDATE_BYTES = 10, 54


class Sampling(NamedTuple):
    temperature: float  # above 0
    top_k: int = 0  # 0 for all
    top_p: float = 1.0


def _mix(counters: Tensor) -> Tensor:
    """Hash the counters with SplitMix64, in wrapping signed arithmetic."""
    x = counters * (0x9E3779B97F4A7C15 - 2**64)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        x = (x ^ ((x >> shift) & (2 ** (64 - shift) - 1))) * (factor - 2**64)
    return x


def draw(logits: Tensor, sampling: Sampling, counters: Tensor) -> Tensor:
    """Draw a token for each row, from so few rows at a time that the temporaries fit `DRAW_BYTES`.

    `counters` is int64 [rows].
    """
    vocab = logits.shape[1]
    row_bytes = _TOKEN_BYTES * vocab + _CANDIDATE_BYTES * min(sampling.top_k or vocab, vocab)
    rows = max(1, DRAW_BYTES // row_bytes)
    parts = zip(logits.split(rows), counters.split(rows), strict=True)
    return torch.cat([_draw_rows(some, sampling, own) for some, own in parts])


def _draw_rows(logits: Tensor, sampling: Sampling, counters: Tensor) -> Tensor:
    """Apply temperature, top-k and top-p in transformers' order, and then make the Gumbel-max draw."""
    vocab, (highest, likeliest) = logits.shape[1], logits.max(-1)
    scores = (logits - highest[:, None]) / sampling.temperature
    tokens = torch.arange(vocab, device=logits.device).expand_as(scores)
    if sampling.top_k or sampling.top_p < 1:
        scores, tokens = scores.topk(min(sampling.top_k or vocab, vocab))
    if sampling.top_p < 1:
        shares = scores.softmax(-1)
        scores = scores.masked_fill(shares.cumsum(-1) - shares >= sampling.top_p, -math.inf)
    bits = (_mix(counters[:, None] + tokens) >> 41) & (2**23 - 1)
    gumbel = -(-((bits + 0.5) / 2**23).log()).log()
    drawn = tokens.gather(1, (scores + gumbel).argmax(-1, keepdim=True))[:, 0]
    return drawn.where(highest.isfinite(), likeliest)  # as in greedy decoding, a NaN wins, and so is seen
