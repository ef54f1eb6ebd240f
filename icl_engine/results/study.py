"""The results of a study, and the counts of a dry run."""

from collections.abc import Sequence
from typing import Annotated, Literal

from pydantic import Field

from icl_engine.choices import ReadingName
from icl_engine.records import Record
from icl_engine.results.run import DecomposeRow, Named, ReadRow, Rivalry, Stamped
from icl_engine.scoring.intervals import Interval
from icl_engine.scoring.summary import Gain

Measure = Literal[
    "accuracy", "gain", "label_space", "format", "discrimination", "isif", "new_isif", "r2r", "w2w", "w2r", "r2w"
]  # fmt: skip


class Where(Record):
    model: str
    task: str
    experiment: str
    kind: str  # of the task


class AmplifyTaskRow(ReadRow, Where):
    """With its seeds averaged."""

    experiment: Literal["amplify"]
    interval: Interval
    row: str  # which of `amplify`'s
    method: str | None
    shots: int
    seeds: list[int]
    versus_random: Gain | None
    versus_baseline: Rivalry | None = None
    gap_closed: float | None


class DecomposeTaskRow(DecomposeRow, Where):
    experiment: Literal["decompose"]


TaskRow = AmplifyTaskRow | DecomposeTaskRow


class MeanRow(Named):
    """Over tasks, each counting alike."""

    model: str
    experiment: str
    metric: str
    shots: int
    tasks: list[str]
    n: int
    factor_tasks: list[str]
    accuracy: float
    interval: Interval
    gain: float
    gain_interval: Interval
    label_space: float | None
    format: float | None
    discrimination: float | None
    indistinguishable: float | None
    isif: float | None
    new_isif: float | None
    transitions: dict[str, float] | None


class Level(Record):
    accuracy: float
    interval: Interval


class AmplifyMean(MeanRow):
    experiment: Literal["amplify"]
    row: str
    method: str | None
    total_diff: float
    total_diff_interval: Interval
    gap_closed: float | None
    readings: dict[ReadingName, Level] | None = None  # over the tasks with labels


class DecomposeMean(MeanRow):
    experiment: Literal["decompose"]
    uses_gold_label: bool

    @property
    def is_probe(self) -> bool:
        return self.uses_gold_label


class ListedRun(Record):
    model: str
    task: str
    about: str
    folder: str
    notes: list[str]
    placement: str | None = None


class Skipped(Record):
    task: str
    reason: str


class PaperFigure(Record):
    source: str
    measure: Measure
    model: str
    condition: str
    column: str  # a task, or "mean" or "total"
    value: float


class PaperRecord(Record):
    title: str
    note: str
    figures: list[PaperFigure]


class OfAStudy(Stamped):
    kind: Literal["study"]
    name: str | None
    about: str
    skipped: list[Skipped]


class StudyResults(OfAStudy):
    runs: list[ListedRun]
    results: list[Annotated[TaskRow, Field(discriminator="experiment")]]
    summary: list[Annotated[AmplifyMean | DecomposeMean, Field(discriminator="experiment")]]
    paper: PaperRecord | None


class Counts(Record):
    runs: int
    prompts: int
    prompt_tokens: int
    new_tokens: int
    training_prompts: int
    training_tokens: int
    grid_trials: int

    @staticmethod
    def sum_of(parts: Sequence["Counts"]) -> "Counts":
        return Counts(**{key: sum(getattr(part, key) for part in parts) for key in Counts.model_fields})


class TaskCounts(Counts):
    model: str
    api_base: str | None
    task: str


class DryRun(OfAStudy):
    dry_run: Literal[True]
    counts: list[TaskCounts]
    total: Counts
