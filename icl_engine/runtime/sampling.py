"""Choosing tokens. The noise depends on the seed, the prompt and the position, never on the batch."""

import hashlib
import math
from dataclasses import dataclass, fields
from numbers import Real

from icl_engine.arguments import check_count
from icl_engine.errors import ArgumentError
from icl_engine.model.backends.draws import Sampling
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

    @property
    def sampling(self) -> Sampling:
        return Sampling(max(self.temperature, 1e-30), self.top_k, self.top_p)

    def noise_offset(self, tokens: Indices) -> int:
        """Return the counter at which this prompt's own random numbers start."""
        return int.from_bytes(hashlib.blake2b(b"%d " % self.seed + tokens.tobytes(), digest_size=7).digest())
