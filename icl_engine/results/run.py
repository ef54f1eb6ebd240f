"""The results of `amplify` and `decompose`: what results.json and responses.jsonl hold."""

import platform
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from importlib.metadata import version
from typing import Annotated, Any, Literal, NamedTuple, Self, TypedDict

from pydantic import ConfigDict, Field, model_validator, with_config

import icl_engine
from icl_engine.choices import ORIGINAL, READINGS, ReadingName
from icl_engine.records import Record
from icl_engine.scoring.label_errors import Conflict, LabelScore
from icl_engine.scoring.parsing.labels import ISIF, Category
from icl_engine.scoring.summary import Gain, Summary

FORMAT_VERSION = 1
AMPLIFY_ROWS = ("zero-shot", "few-shot", "amplified", "random")


@with_config(ConfigDict(allow_inf_nan=False))
@dataclass(frozen=True, slots=True)
class Ranking:
    """An answer that was read by likelihood."""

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
    order: int | None = None  # of the demonstrations, where there are several
    went_on: bool | None = None  # the limit fell in a further example, so the answer itself is whole

    def as_json(self) -> dict[str, Any]:
        optional = (*READINGS, "order", "went_on")
        return {key: value for key, value in asdict(self).items() if value is not None or key not in optional}

    @property
    def run(self) -> tuple[int | None, int | None]:
        """Which of a condition's passes over the test rows it is from."""
        return self.seed, self.order

    @property
    def is_cut(self) -> bool:
        return self.finish_reason == "length" and not self.went_on

    def has(self, reading: ReadingName) -> bool:
        return reading == "free" or getattr(self, reading) is not None

    def read_as(self, reading: ReadingName) -> "Response":
        """With the likeliest label in the place of what the model wrote."""
        if reading == "free":
            return self
        found: Ranking = getattr(self, reading)
        return replace(self, response=found.label, score=found.score, category=ISIF, label=found.label)


class Usage(Record):
    prompt_tokens: int
    completion_tokens: int


def named(condition: str, reading: str) -> str:
    return condition if reading == "free" else f"{condition}, {reading}"


class Named(Record):
    condition: str
    reading: ReadingName = "free"
    measured_from: str = "zero-shot"  # the condition, in the same reading

    @property
    def name(self) -> str:
        return named(self.condition, self.reading)

    @property
    def is_baseline(self) -> bool:
        return self.condition == self.measured_from

    @property
    def is_probe(self) -> bool:
        """Whether it reads each query's gold label."""
        return False

    @property
    def marked_name(self) -> str:
        return named(f"{self.condition}*" if self.is_probe else self.condition, self.reading)


class RunScore(NamedTuple):
    seed: int
    order: int
    accuracy: float


class Row(Summary, Named):
    """One condition's figures."""

    cut: int | None = None  # responses that the token limit ended
    unfinished_thinking: int | None = None

    @property
    def runs(self) -> int:
        """How many responses each example has."""
        return len(self.seed_accuracies) if self.seed_accuracies else 1


class ReadRow(Row):
    """A row of `amplify`, which holds its other readings."""

    accuracy: float
    gain: float
    readings: dict[ReadingName, Summary] | None = None
    training_accuracy: dict[ReadingName, float] | None = None  # of a baseline, in each reading

    def read_as(self, reading: ReadingName) -> Self:
        if reading == "free":
            return self
        assert self.readings
        return self.model_copy(update={**dict(self.readings[reading]), "reading": reading, "readings": None})

    @property
    def each_reading(self) -> list[Self]:
        return [self, *map(self.read_as, self.readings or ())]

    @property
    def chosen_reading(self) -> ReadingName:
        """The best on training rows. A tie goes to the later, which is the kinder."""
        scores = self.training_accuracy or {}
        return max(reversed(scores), key=scores.__getitem__, default="free")


class AmplifyRow(Usage, ReadRow):
    labels_used: int


class Rivalry(Gain):
    """A mask, read freely, against the strongest baseline in that baseline's chosen reading."""

    condition: str
    reading: ReadingName
    accuracy: float  # the baseline's

    @property
    def name(self) -> str:
        return named(self.condition, self.reading)


class DecomposeRow(Usage, Row):
    setting: str
    demos: str | None
    shots: int
    style: str
    seeds: list[int]
    uses_gold_label: bool
    placement: str | None = None
    template: str = ORIGINAL  # by name, as are the next two
    label_words: str = ORIGINAL
    mask: str | None = None
    orders: int = 1
    order_accuracies: list[list[float]] | None = None  # by seed and order

    @property
    def widest_orders(self) -> list[float]:
        """Each order's score, under the seed where they differ most."""
        return max(
            self.order_accuracies or [[]], key=lambda scores: max(scores, default=0) - min(scores, default=0)
        )

    @property
    def run_scores(self) -> list[RunScore]:
        by_seed = self.order_accuracies or [[each] for each in self.seed_accuracies or ()]
        return [
            RunScore(seed, order, accuracy)
            for seed, own in zip(self.seeds, by_seed, strict=False)
            for order, accuracy in enumerate(own)
        ]

    @property
    def is_probe(self) -> bool:
        return self.uses_gold_label

    @property
    def runs(self) -> int:
        return len(self.seeds) * self.orders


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
    unlabelled_rows: int = 0  # whose inputs alone were read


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


class LayerScore(Record):
    layer: int
    accuracy: float
    logprob: float  # of the right answer, on average


class VectorRecord(Record):
    category: str
    layer: int
    mode: str
    norm: float
    train_rows: int
    layers: Annotated[list[LayerScore], Field(min_length=1)]  # on the training rows
    heads: list[tuple[int, int]] | None = (
        None  # the layer and head of those that make it, the strongest first
    )
    head_effects: list[list[float]] | None = None  # by layer and head


class PlacementTrial(Gain):
    """The task's metric under each placement, on training rows. The gain is that of `turns`."""

    rows: int
    system: float
    turns: float


class Mistake(Record):
    index: int  # among the test examples
    place: str  # the file and row
    text: str
    answer: str
    predicted: str
    probability: float | None  # of the predicted label among the labels, where they were ranked


class Errors(Record):
    """Of one condition in one reading."""

    condition: str
    reading: ReadingName
    macro_f1: float
    labels: list[LabelScore]
    mistakes: list[Mistake]  # the most confident

    @property
    def name(self) -> str:
        return named(self.condition, self.reading)

    @property
    def never_predicted(self) -> list[str]:
        return [score.label for score in self.labels if score.n and not score.predicted]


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
    conflicts: list[Conflict] = Field(default_factory=list)  # texts under more than one label
    errors: list[Errors] = Field(default_factory=list)  # on a task with labels


class AmplifyResults(_OfOneTask):
    kind: Literal["amplify"]
    method: str
    p: float | None
    alpha: float | None
    accuracy: dict[str, float]
    ranked: dict[str, float] | None = None
    calibrated: dict[str, float] | None = None
    baselines: dict[str, float] | None = None  # those with no language model
    versus_baseline: Rivalry | None = None
    gap_closed: float | None
    versus_random: Gain
    prompt_tokens_saved: float
    results: list[AmplifyRow]
    baseline_results: list[AmplifyRow] = Field(default_factory=list)
    masks: list[MaskRecord]
    vectors: list[VectorRecord] = Field(default_factory=list)  # in their place

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        if not set(AMPLIFY_ROWS) <= {row.condition for row in self.results}:
            raise ValueError("one of the four rows is missing")
        if not (self.masks or self.vectors):
            raise ValueError("it has no mask and no vector")
        if any(x.layer not in {each.layer for each in x.layers} for x in self.vectors):
            raise ValueError("a vector's layer has no score")
        if not isinstance(self.config.get("shots"), int):
            raise ValueError("its config lacks the shots")
        if self.versus_baseline and self.versus_baseline.name not in {row.name for row in self.every_row}:
            raise ValueError("its strongest baseline has no row")
        return self

    @property
    def placement(self) -> str:
        return self.config.get("placement", "turns")

    @property
    def mask_names(self) -> list[str]:
        return [mask.category for mask in self.masks]

    @property
    def measured_from(self) -> str:
        return "zero-shot"

    @property
    def subject(self) -> str:
        return "vector" if self.vectors else "mask"

    @property
    def shots(self) -> int:
        return self.config["shots"]

    @property
    def rows(self) -> list[AmplifyRow]:
        return self.results

    @property
    def conditions(self) -> Sequence[AmplifyRow]:
        """With the baselines that use no language model."""
        return [*self.results, *self.baseline_results]

    @property
    def every_row(self) -> Sequence[AmplifyRow]:
        """One for each condition and reading."""
        return [each for row in self.conditions for each in row.each_reading]

    def row(self, condition: str) -> AmplifyRow:
        return next(row for row in self.conditions if row.condition == condition)


class DecomposeResults(_OfOneTask):
    kind: Literal["decompose"]
    baseline: DecomposeRow  # in the first reading
    baseline_readings: list[DecomposeRow] = Field(default_factory=list)  # in the others
    other_baselines: list[DecomposeRow] = Field(default_factory=list)  # of other placements and wordings
    results: list[DecomposeRow]
    usage: Usage
    placement_trial: PlacementTrial | None = None

    @property
    def placement(self) -> str | None:
        given = self.config.get("placement")
        return ", ".join(map(str, given)) if isinstance(given, list) else given

    @property
    def rows(self) -> list[DecomposeRow]:
        """Each baseline comes before the rows that are measured from it, asked for or not."""
        rows = []
        for baseline in (self.baseline, *self.baseline_readings, *self.other_baselines):
            measured = (x for x in self.results if named(x.measured_from, x.reading) == baseline.name)
            rows += [baseline, *(row for row in measured if not row.is_baseline)]
        return sorted(rows, key=lambda row: READINGS.index(row.reading))

    @property
    def conditions(self) -> Sequence[DecomposeRow]:
        return self.rows

    @property
    def every_row(self) -> Sequence[DecomposeRow]:
        return self.rows

    @property
    def mask_names(self) -> list[str]:
        return list(dict.fromkeys(row.mask for row in self.results if row.mask))

    @property
    def measured_from(self) -> str:
        """What every gain is over."""
        return (
            f"{self.baseline.setting} in the same form" if self.other_baselines else self.baseline.condition
        )


RunResults = AmplifyResults | DecomposeResults
