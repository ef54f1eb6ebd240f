"""The options of the decomposition experiment, and the conditions that they expand to."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import product

from icl_engine.arguments import check_choice, check_count
from icl_engine.errors import ArgumentError
from icl_engine.files import PathLike
from icl_engine.runtime.sampling import Decoding
from icl_engine.studies.rewrites import STYLES
from icl_engine.tasks.demonstrations import CHOICES
from icl_engine.tasks.prompts import PLACEMENTS
from icl_engine.tasks.retrieval import DEFAULT_ENCODER

SETTINGS = ("zero-shot", "di", "icl", "di+icl", "wrong-labels")
ORIGINAL = "original"
SEED_COUNT = 5


@dataclass(frozen=True)
class Condition:
    setting: str
    demos: str | None = None
    shots: int = 0
    style: str = ORIGINAL

    @property
    def name(self) -> str:
        shown = f" {self.demos} {self.shots}-shot" if self.demos else ""
        return self.setting + shown + ("" if self.style == ORIGINAL else f" {self.style}")

    @property
    def is_random(self) -> bool:
        return self.setting == "wrong-labels" or str(self.demos).endswith("random")

    @property
    def uses_gold_label(self) -> bool:
        return str(self.demos).startswith(("homo", "hetero"))


ZERO_SHOT = Condition("zero-shot")


@dataclass(frozen=True)
class CompareOptions:
    """Where a list is taken, so is one value."""

    settings: Sequence[str] = ("zero-shot", "icl")
    demos: Sequence[str] = ("random",)
    shots: Sequence[int] = (5,)
    seeds: Sequence[int] = ()  # by default five, from `seed` on
    styles: Sequence[str] = (ORIGINAL,)
    test: int | None = None
    train: int | None = None  # rows that demonstrations are drawn from
    seed: int = 0  # samples the rows
    encoder: str = DEFAULT_ENCODER
    placement: str | None = None  # "system", or "plain" for a completions API
    max_new_tokens: int | None = None  # by default the task's
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    rewrites: PathLike | None = None  # by default rewrites.yaml in the run folder

    def __post_init__(self) -> None:
        check_count("seed", self.seed, 0)
        if self.seeds != 0 and not self.seeds:
            object.__setattr__(self, "seeds", range(self.seed, self.seed + SEED_COUNT))
        choices = {"settings": SETTINGS, "demos": CHOICES, "styles": (ORIGINAL, *STYLES)}
        for name in (*choices, "shots", "seeds"):
            given = getattr(self, name)
            values = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
            if not values:
                raise ArgumentError(f"{name} is empty")
            for value in values:
                check_choice(name, value, choices[name]) if name in choices else check_count(name, value, 0)
            object.__setattr__(self, name, tuple(dict.fromkeys(values)))
        check_choice("placement", self.placement or "system", PLACEMENTS)
        for name in ("test", "train", "max_new_tokens"):
            if getattr(self, name) is not None:
                check_count(name, getattr(self, name))
        self.decoding(1, 0)

    def decoding(self, task_limit: int, seed: int) -> Decoding:
        return Decoding(self.max_new_tokens or task_limit, self.temperature, self.top_k, self.top_p, seed)

    @property
    def conditions(self) -> list[Condition]:
        shown = list(product(self.demos, self.shots, self.styles))
        return [
            Condition(setting, *choice)
            for setting in self.settings
            for choice in ([()] if setting in ("zero-shot", "di") else shown)
        ]

    def seeds_of(self, condition: Condition) -> Sequence[int]:
        """One run serves where nothing is random."""
        return self.seeds if condition.is_random or self.temperature else self.seeds[:1]
