"""The results of a study, and the counts of a dry run."""

from collections.abc import Sequence
from operator import attrgetter
from typing import Literal, Self

from pydantic import model_validator

from icl_engine.choices import ReadingName
from icl_engine.records import Record
from icl_engine.results.row import Named, Row
from icl_engine.results.run import Stamped, Stored
from icl_engine.scoring.intervals import Interval
from icl_engine.scoring.scorers import Kind
from icl_engine.scoring.scorers.base import Metric
from icl_engine.scoring.summary import Gain

Experiment = Literal["amplify", "decompose"]
Measure = Literal[
    "accuracy", "gain", "label_space", "format", "discrimination", "isif", "new_isif", "r2r", "w2w", "w2r", "r2w"
]  # fmt: skip


class TaskRow(Row):
    """A row of one model and task, with its seeds averaged."""

    model: str
    task: str
    experiment: Experiment
    kind: Kind  # of the task
    majority: float | None = None  # the accuracy of always giving the commonest answer
    row: str | None = None  # what `amplify` calls the condition, such as "amplified" for "tuned k=5"
    method: str | None = None


class Level(Record):
    accuracy: float
    interval: Interval


class MeanRow(Named, Gain):
    """The mean of a condition's rows over tasks, each task counting alike."""

    model: str
    experiment: Experiment
    metric: Metric
    shots: int
    tasks: list[str]
    n: int
    factor_tasks: list[str]
    accuracy: float
    interval: Interval
    label_space: float | None
    format: float | None
    discrimination: float | None
    indistinguishable: float | None
    isif: float | None
    new_isif: float | None
    transitions: dict[str, float] | None
    # As in `Row`. They are set only where every one of the tasks has a vote.
    vote: float | None = None
    vote_interval: Interval | None = None
    versus_vote: Gain | None = None

    # The next fields are those of `amplify`.
    row: str | None = None
    method: str | None = None
    total_diff: float | None = None
    total_diff_interval: Interval | None = None
    gap_closed: float | None = None
    readings: dict[ReadingName, Level] | None = None  # over the tasks with labels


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


class StudyResults(OfAStudy, Stored):
    runs: list[ListedRun]
    rows: list[TaskRow]
    summary: list[MeanRow]
    paper: PaperRecord | None

    @model_validator(mode="after")
    def _has_its_rows(self) -> Self:
        for mean in self.summary:
            if not mean.tasks or [x.task for x in self.rows_of(mean) if x.gain is not None] != mean.tasks:
                raise ValueError(f"the mean of {mean.name!r} lacks the row of a task")
        return self

    @property
    def main_rows(self) -> list[TaskRow]:
        """The rows that means are taken of. Those of `amplify` are in the free reading."""
        return [row for row in self.rows if row.reading == "free" or row.experiment == "decompose"]

    def rows_of(self, mean: MeanRow) -> list[TaskRow]:
        """Return the tasks' rows that a mean was taken of."""
        wanted = mean.model, mean.experiment, mean.name
        return [x for x in self.rows if (x.model, x.experiment, x.name) == wanted and x.task in mean.tasks]

    def readings_of(self, row: Row) -> list[TaskRow]:
        """Return the rows of the same model, task and condition in every reading."""
        key = attrgetter("model", "task", "experiment", "condition")
        return [each for each in self.rows if key(each) == key(row)]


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
