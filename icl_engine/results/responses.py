"""One line of responses.jsonl: a response to one example, and how it was judged."""

from dataclasses import asdict, dataclass, replace
from typing import Any

from pydantic import ConfigDict, with_config

from icl_engine.choices import READINGS, ReadingName
from icl_engine.scoring.parsing.labels import ISIF, Category


@with_config(ConfigDict(allow_inf_nan=False))
@dataclass(frozen=True, slots=True)
class Ranking:
    """The likeliest label, whether it is right, and the probability of every label."""

    label: str
    score: float
    probabilities: dict[str, float]


@with_config(ConfigDict(allow_inf_nan=False))
@dataclass(frozen=True, slots=True)
class Response:
    condition: str
    seed: int | None
    index: int
    text: str
    answers: list[str]
    group: str
    response: str | None
    finish_reason: str
    score: float | None
    category: Category | None
    label: str | None
    ranked: Ranking | None = None
    calibrated: Ranking | None = None
    contextual: Ranking | None = None
    channel: Ranking | None = None
    order: int | None = None  # of the demonstrations, where there are several
    went_on: bool | None = None  # the limit fell in a further example, so the answer itself is whole

    def as_json(self) -> dict[str, Any]:
        optional = (*READINGS, "order", "went_on")
        return {key: value for key, value in asdict(self).items() if value is not None or key not in optional}

    @property
    def draw(self) -> tuple[int | None, int | None]:
        """The seed and the order, which tell a condition's passes over the test rows apart."""
        return self.seed, self.order

    @property
    def is_cut(self) -> bool:
        return self.finish_reason == "length" and not self.went_on

    def has(self, reading: ReadingName) -> bool:
        return reading == "free" or getattr(self, reading) is not None

    def read_as(self, reading: ReadingName) -> "Response":
        """Return the response in a reading. Under a ranking, the likeliest label replaces what the model wrote."""
        if reading == "free":
            return self
        found: Ranking = getattr(self, reading)
        return replace(self, response=found.label, score=found.score, category=ISIF, label=found.label)
