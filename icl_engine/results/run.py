"""The results of `amplify` and `decompose`. `layout.py` arranges them as results.json has them."""

import platform
from collections.abc import Sequence
from importlib.metadata import distributions, version
from itertools import islice
from typing import Annotated, Any, Literal, Self, TypedDict

from pydantic import Field, model_validator

import icl_engine
from icl_engine.choices import ReadingName
from icl_engine.records import Record
from icl_engine.results.inputs import Inputs
from icl_engine.results.layout import as_stored
from icl_engine.results.row import AMPLIFY_ROWS, WITHOUT_A_MODEL, Row, row_name
from icl_engine.revisions import model_label
from icl_engine.scoring.combination import Combination
from icl_engine.scoring.label_errors import Conflict, LabelScore
from icl_engine.scoring.scorers import SCORERS, Kind
from icl_engine.scoring.scorers.base import Metric, Scorer
from icl_engine.scoring.summary import Gain

FORMAT_VERSION = 1
# Besides torch and transformers, these tokenise, retrieve, fit or score, and so can change an experiment's results.
RUN_LIBRARIES = (
    "tokenizers", "jinja2", "numpy", "scipy", "scikit-learn", "sentence-transformers",
    "faiss-cpu", "bm25s", "sacrebleu", "rouge-score",
)  # fmt: skip


class Usage(Record):
    prompt_tokens: int
    completion_tokens: int


class TaskRecord(Record):
    name: str
    kind: Kind
    metric: Metric
    labels: list[str]
    instruction: str

    @property
    def scorer(self) -> type[Scorer]:
        return SCORERS[self.kind]


class CellRecord(Record):
    p: float
    alpha: float
    accuracy: float | None


class GridRecord(Record):
    search: str
    loss_bound: float
    trials: int
    rechecked: int | None = None  # the trials that were computed again in float32; None without screening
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


class MixingRecord(Record):
    """I2CL's coefficients, by layer and then for attention and the FFN."""

    steps: int
    strengths: list[tuple[float, float]]  # of the demonstrations' mean output
    scales: list[tuple[float, float]]  # of the sublayer's own output


class VectorRecord(Record):
    category: str
    layer: int | None  # None under I2CL, which has a vector in every sublayer
    mode: str
    norm: float
    train_rows: int
    layers: list[LayerScore]  # on the training rows
    mixing: MixingRecord | None = None
    heads: list[tuple[int, int]] | None = None  # each as layer and head, the strongest first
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
    """The errors of one condition in one reading."""

    condition: str
    reading: ReadingName
    macro_f1: float
    labels: list[LabelScore]
    mistakes: list[Mistake]  # the most confident

    @property
    def name(self) -> str:
        return row_name(self.condition, self.reading)

    @property
    def never_predicted(self) -> list[str]:
        return [score.label for score in self.labels if score.n and not score.predicted]


class Coverage(Record):
    """What `predict` gives the test rows under one least confidence."""

    min_confidence: float
    answered: float  # the share of the rows
    accuracy: float  # of those


class HeldOut(Record):
    """The scores on training rows that the conditions had not learned from, by which `predict` picks its default."""

    rows: int
    metric: Literal["accuracy", "macro_f1"]
    scores: dict[str, float]  # by the name of the row
    best: str
    coverage: list[Coverage] = Field(default_factory=list)  # of the best, on a task with labels


class VersusEarlier(Gain):
    """The gain of a run's best row over that of the run that it was trained from, on the test rows that they share."""

    run: str
    row: str  # of the earlier run, as is the accuracy
    accuracy: float
    corrected_rows: int  # that the table had


class Stamp(TypedDict):
    format_version: int
    versions: dict[str, str]


def stamp(libraries: Sequence[str] = ()) -> Stamp:
    """Return the versions that every file of results opens with, and those of any of `libraries` that are installed."""
    versions = {"icl-engine": icl_engine.__version__, "python": platform.python_version()}
    versions |= {package: version(package) for package in ("torch", "transformers")}
    versions |= {name: found.version for name in libraries for found in islice(distributions(name=name), 1)}
    return Stamp(format_version=FORMAT_VERSION, versions=versions)


class Stamped(Record):
    format_version: int
    kind: str
    versions: dict[str, str]
    config: dict[str, Any]  # the options, by keyword
    notes: list[str]


class Stored(Stamped):
    """Results that have a results.json."""

    file: dict[str, Any] | None = Field(None, exclude=True, repr=False)  # as it was read, if it was

    def as_json(self) -> dict[str, Any]:
        return self.file or as_stored(super().as_json())


class RunResults(Stored):
    kind: Literal["amplify", "decompose"]
    model: str
    revision: str | None = None  # of a model on the Hub, if one was asked for
    commit: str | None = None  # of a model on the Hub
    backend: str
    inputs: Inputs | None = None
    task: TaskRecord
    majority: float | None
    max_new_tokens: int | None = None
    repeated_rows: int | None = None  # training rows that repeat a test text
    conflicts: list[Conflict] = Field(default_factory=list)  # texts under more than one label
    rare_labels: list[str] = Field(default_factory=list)  # among the task's training rows
    errors: list[Errors] = Field(default_factory=list)  # on a task with labels
    rows: Annotated[
        list[Row], Field(min_length=1)
    ]  # a baseline comes before the rows that are measured from it
    asked: list[str]  # the names of the rows that the options asked for

    # The next fields are those of `decompose`.
    usage: Usage | None = None
    placement_trial: PlacementTrial | None = None

    # The next fields are those of `amplify`, which finds either masks or vectors.
    method: str = ""
    masks: list[MaskRecord] = Field(default_factory=list)
    vectors: list[VectorRecord] = Field(default_factory=list)
    prompt_tokens_saved: float | None = None
    train_is_auto: bool = False  # `config` has the number of rows that this came to
    combination: Combination | None = None
    held_out: HeldOut | None = None
    versus_earlier: VersusEarlier | None = None

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        names = {row.name for row in self.rows}
        if not names >= {row.baseline_name for row in self.rows}:
            raise ValueError("a row's baseline is missing")
        if not all(isinstance(self.config.get(key) or {}, dict) for key in ("template", "label_words")):
            raise ValueError("its config has no templates or label words by name")
        if any((mask.p is None) != (mask.alpha is None) for mask in self.masks):
            raise ValueError("a mask has only one of p and alpha")
        if not self.is_amplify:
            return self
        if not names >= set(AMPLIFY_ROWS):
            raise ValueError("one of the four rows is missing")
        if any(row.gain is None for row in self.rows) or not self.row("amplified").versus_random:
            raise ValueError("a row lacks its gain")
        if not (self.masks or self.vectors):
            raise ValueError("it has no mask and no vector")
        if any(x.layer not in {each.layer for each in x.layers} for x in self.vectors if not x.mixing):
            raise ValueError("a vector's layer has no score")
        if not isinstance(self.config.get("shots"), int):
            raise ValueError("its config lacks the shots")
        if (strongest := self.row("amplified").versus_baseline) and strongest.name not in names:
            raise ValueError("its strongest baseline has no row")
        if self.held_out and not (names >= self.held_out.scores.keys() >= {self.held_out.best}):
            raise ValueError("a held-out score has no row")
        return self

    @property
    def is_amplify(self) -> bool:
        return self.kind == "amplify"

    @property
    def model_label(self) -> str:
        return model_label(self.model, self.revision)

    def row(self, name: str) -> Row:
        return next(row for row in self.rows if row.name == name)

    @property
    def best_row(self) -> Row:
        """The row of `amplify` that did best on held-out training rows, or the mask where none were held out."""
        return self.row(self.held_out.best if self.held_out else "amplified")

    def as_predicted(self, row: Row) -> Row:
        """Return the row that scores what `predict` does under this one's name: it ranks the labels, if the run did."""
        return next((x for x in self.rows if x.name == row_name(row.name, "ranked")), row)

    def readings_of(self, row: Row) -> list[Row]:
        """Return the rows of the same condition in every reading."""
        return [each for each in self.rows if each.condition == row.condition]

    @property
    def main_rows(self) -> list[Row]:
        """The rows that tables list. `amplify` lists the free reading, and shows the others beside it."""
        return [row for row in self.rows if row.reading == "free" or not self.is_amplify]

    @property
    def model_rows(self) -> list[Row]:
        """The main rows that a language model answered."""
        return [row for row in self.main_rows if row.condition not in WITHOUT_A_MODEL]

    @property
    def placement(self) -> str | None:
        given = self.config.get("placement")
        return ", ".join(map(str, given)) if isinstance(given, list) else given

    @property
    def mask_names(self) -> list[str]:
        """The categories of the masks that were found, or the names of those that were given."""
        return [x.category for x in self.masks] or list(dict.fromkeys(x.mask for x in self.rows if x.mask))

    @property
    def measured_from(self) -> str:
        """What every gain is over, in words."""
        first, baselines = self.rows[0], {row.measured_from for row in self.rows}
        return f"{first.setting} in the same form" if len(baselines) > 1 else first.condition

    @property
    def subject(self) -> str:
        """The word for what `amplify` found."""
        return "vector" if self.vectors else "mask"
