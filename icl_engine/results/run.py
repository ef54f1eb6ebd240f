"""The results of `amplify` and `decompose`: what results.json and responses.jsonl hold."""

import platform
from dataclasses import dataclass
from importlib.metadata import version
from typing import Annotated, Any, Literal, Self, TypedDict

from pydantic import ConfigDict, Field, model_validator, with_config

import icl_engine
from icl_engine.analysis.reading import Category
from icl_engine.analysis.summary import Gain, Summary
from icl_engine.records import Record

FORMAT_VERSION = 1
AMPLIFY_ROWS = ("zero-shot", "few-shot", "amplified", "random")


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


class Usage(Record):
    prompt_tokens: int
    completion_tokens: int


class Named(Record):
    condition: str

    @property
    def is_probe(self) -> bool:
        """Whether it reads each query's gold label."""
        return False

    @property
    def marked_name(self) -> str:
        return f"{self.condition}*" if self.is_probe else self.condition


class Row(Summary, Named):
    """One condition's figures."""

    cut: int | None = None  # responses that the token limit ended
    unfinished_thinking: int | None = None

    @property
    def runs(self) -> int:
        """How many responses each example has."""
        return len(self.seed_accuracies) if self.seed_accuracies else 1


class AmplifyRow(Usage, Row):
    labels_used: int
    accuracy: float
    gain: float


class DecomposeRow(Usage, Row):
    setting: str
    demos: str | None
    shots: int
    style: str
    seeds: list[int]
    uses_gold_label: bool

    @property
    def is_probe(self) -> bool:
        return self.uses_gold_label

    @property
    def runs(self) -> int:
        return len(self.seeds)


class TaskRecord(Record):
    name: str
    kind: Literal["labels", "open", "spans", "generation"]
    metric: Literal["accuracy", "f1", "rouge-l", "bleu-2"]
    labels: list[str]
    instruction: str


class CellRecord(Record):
    p: float
    alpha: float
    accuracy: float | None


class GridRecord(Record):
    search: str
    loss_bound: float
    trials: int
    cells: Annotated[list[CellRecord], Field(min_length=1)]


class TuningRecord(Record):
    steps: int
    held_out_losses: list[float]


class MaskRecord(Record):
    category: str
    file: str
    p: float | None
    alpha: float | None
    train_rows: int
    neurons: int
    amplified_by_layer: list[int]
    change_by_layer: list[float]
    grid: GridRecord | None
    tuning: TuningRecord | None


class PlacementTrial(Gain):
    """The task's metric under each placement, on training rows. The gain is that of `turns`."""

    rows: int
    system: float
    turns: float


class Stamp(TypedDict):
    format_version: int
    versions: dict[str, str]


def stamp() -> Stamp:
    """What every file of results opens with."""
    versions = {"icl-engine": icl_engine.__version__, "python": platform.python_version()}
    versions |= {package: version(package) for package in ("torch", "transformers")}
    return Stamp(format_version=FORMAT_VERSION, versions=versions)


class Stamped(Record):
    format_version: int
    kind: str
    versions: dict[str, str]
    config: dict[str, Any]  # the options, by keyword
    notes: list[str]


class _OfOneTask(Stamped):
    model: str
    backend: str
    task: TaskRecord
    majority: float | None
    max_new_tokens: int | None = None
    repeated_rows: int | None = None  # training rows that repeat a test text


class AmplifyResults(_OfOneTask):
    kind: Literal["amplify"]
    method: str
    p: float | None
    alpha: float | None
    accuracy: dict[str, float]
    gap_closed: float | None
    versus_random: Gain
    prompt_tokens_saved: float
    results: list[AmplifyRow]
    masks: Annotated[list[MaskRecord], Field(min_length=1)]

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        if not set(AMPLIFY_ROWS) <= {row.condition for row in self.results}:
            raise ValueError("one of the four rows is missing")
        if not isinstance(self.config.get("shots"), int):
            raise ValueError("its config lacks the shots")
        return self

    @property
    def placement(self) -> str:
        return self.config.get("placement", "turns")

    @property
    def shots(self) -> int:
        return self.config["shots"]

    @property
    def rows(self) -> list[AmplifyRow]:
        return self.results

    def row(self, condition: str) -> AmplifyRow:
        return next(row for row in self.results if row.condition == condition)


class DecomposeResults(_OfOneTask):
    kind: Literal["decompose"]
    baseline: DecomposeRow
    results: list[DecomposeRow]
    usage: Usage
    placement_trial: PlacementTrial | None = None

    @property
    def placement(self) -> str | None:
        return self.config.get("placement")

    @property
    def rows(self) -> list[DecomposeRow]:
        """Zero-shot comes first, asked for or not, since every gain is measured from it."""
        return [self.baseline, *(row for row in self.results if row.condition != self.baseline.condition)]


RunResults = AmplifyResults | DecomposeResults
