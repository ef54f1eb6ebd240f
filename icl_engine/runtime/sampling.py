"""Choosing tokens. The noise depends on the seed, the prompt and the position, never on the batch."""

import hashlib
import math
from dataclasses import dataclass, fields
from numbers import Real

import torch
from torch import Tensor

from icl_engine.arguments import check_count
from icl_engine.errors import ArgumentError
from icl_engine.model.step import Indices


@dataclass(frozen=True)
class Decoding:
    max_new_tokens: int = 20
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    seed: int = 0
    stop: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        check_count("max_new_tokens", self.max_new_tokens, 0)
        check_count("top_k", self.top_k, 0)
        check_count("seed", self.seed, 0)
        if not (isinstance(self.temperature, Real) and 0 <= self.temperature < math.inf):
            raise ArgumentError(f"temperature must be 0 or more, not {self.temperature!r}")
        if not (isinstance(self.top_p, Real) and 0 < self.top_p <= 1):
            raise ArgumentError(f"top_p must be above 0 and at most 1, not {self.top_p!r}")
        for field in fields(self):  # NumPy's numbers become Python's
            object.__setattr__(self, field.name, type(field.default)(getattr(self, field.name)))

    def stream(self, tokens: Indices) -> int:
        """The start of this prompt's own random numbers."""
        return int.from_bytes(hashlib.blake2b(b"%d " % self.seed + tokens.tobytes(), digest_size=7).digest())


def _mix(counters: Tensor) -> Tensor:
    """SplitMix64, in wrapping signed arithmetic."""
    x = counters * (0x9E3779B97F4A7C15 - 2**64)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        x = (x ^ ((x >> shift) & (2 ** (64 - shift) - 1))) * (factor - 2**64)
    return x


def sample(logits: Tensor, decoding: Decoding, streams: Tensor, step: int) -> Tensor:
    """Temperature, top-k and top-p in transformers' order, then the Gumbel-max draw."""
    vocab, (highest, likeliest) = logits.shape[1], logits.max(-1)
    scores = (logits - highest[:, None]) / max(decoding.temperature, 1e-30)
    tokens = torch.arange(vocab, device=logits.device).expand_as(scores)
    if decoding.top_k or decoding.top_p < 1:
        scores, tokens = scores.topk(min(decoding.top_k or vocab, vocab))
    if decoding.top_p < 1:
        shares = scores.softmax(-1)
        scores = scores.masked_fill(shares.cumsum(-1) - shares >= decoding.top_p, -math.inf)
    bits = (_mix(streams[:, None] + step * vocab + tokens) >> 41) & (2**23 - 1)
    gumbel = -(-((bits + 0.5) / 2**23).log()).log()
    drawn = tokens.gather(1, (scores + gumbel).argmax(-1, keepdim=True))[:, 0]
    return drawn.where(highest.isfinite(), likeliest)  # as in greedy decoding, a NaN wins, and so is seen
