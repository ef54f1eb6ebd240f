"""recipe.json: what it takes to ask a run's model about new texts, with no other file of the task."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeInt, model_validator

from icl_engine.model.config import Site
from icl_engine.records import Record
from icl_engine.results.run import TaskRecord
from icl_engine.scoring.combination import Combination
from icl_engine.scoring.confidence import Calibration

RECIPE_VERSION = 1
Rows = list[NonNegativeInt]  # indices into the recipe's `rows`
Words = dict[str, list[str]]  # by label


class WholeTask(TaskRecord):
    """All that a `Task` holds but its examples."""

    categories: dict[str, str] = Field(default_factory=dict)
    formats: Words = Field(default_factory=dict)
    synonyms: Words = Field(default_factory=dict)
    replies: Words = Field(default_factory=dict)
    input_names: list[str] = Field(default_factory=lambda: ["Text"], min_length=1)
    input_columns: list[str] = Field(default_factory=list)
    answer_name: str = "Label"
    answer_columns: list[str] = Field(default_factory=list)


class StoredExample(Record):
    text: str
    answers: Annotated[list[str], Field(min_length=1)]
    group: str


class StoredVector(Record):
    """A `Patch`."""

    layer: NonNegativeInt
    mode: Literal["replace", "add", "scale"]
    vector: list[float] | float
    site: Site = "residual"
    at: Literal["last", "all"] = "last"
    fingerprint: str  # of the model's weights


class StoredRewrite(Record):
    style: str
    original: str
    rewrite: str


class ModelSignature(Record):
    """The parts of a local model that decide its answers, so that a later change can be named."""

    weights: str  # their fingerprint
    config: dict[str, Any]  # config.json
    tokenizer: str  # a digest, as is the next
    chat_template: str
    end_tokens: list[int]


class Witness(Record):
    """A request to a remote model with its answer. Sent again, it shows whether the server has the same weights."""

    prompt: str | list[dict[str, str]]
    decoding: dict[str, Any] | None  # None where the prompt was echoed
    text: str | None = None
    # Of the likeliest tokens at the response's first places, or of the echo's last tokens.
    logprobs: dict[str, float] = Field(default_factory=dict)


class StoredCondition(Record):
    """A `Condition` as the recipe holds it, with the numbers of training rows in place of the rows."""

    lists_labels: bool = False
    shown: dict[str, Rows] = Field(default_factory=dict)  # the demonstrations, by category
    pool: Rows = Field(default_factory=list)  # the rows that demonstrations are retrieved from
    shots: int = 0  # how many are retrieved
    choice: str = "retrieval"  # how they are retrieved
    fitted: Rows = Field(default_factory=list)  # the rows that the condition learned from
    placement: str | None = None  # by default the run's
    template: str | None = None
    label_words: list[str] | None = None  # one for each label
    mask: str | None = None  # the name of one that `compare` was given
    offsets: dict[str, list[float]] | None = None  # calibrated reading's, by category and label
    favour: dict[str, list[float]] = Field(default_factory=dict)  # of a mask's rare labels, likewise
    combination: Combination | None = None  # the weights of `combined`

    @property
    def retrieves_by_embedding(self) -> bool:
        return bool(self.shots) and self.choice != "bm25"

    @property
    def rows(self) -> list[int]:
        return [*self.pool, *self.fitted, *(row for rows in self.shown.values() for row in rows)]


class Recipe(Record):
    format_version: int
    task: WholeTask
    categories: Annotated[list[str], Field(min_length=1)]  # that the run has covered
    end_of_answer: str
    model_folder: str | None = None  # where a local model lay
    model: ModelSignature | None = None  # of a local model
    witnesses: list[Witness] = Field(default_factory=list)  # of a remote one
    encoder: list[float] | None = None  # its embedding of a fixed text, if a condition uses the encoder
    ways: dict[str, StoredCondition]  # by the condition's name
    vectors: dict[str, StoredVector | list[StoredVector]] = Field(default_factory=dict)  # by category
    held_out: Rows  # what confidence is calibrated on
    calibrations: dict[str, Calibration] = Field(default_factory=dict)  # by the name of the row
    rewrites: list[StoredRewrite] = Field(default_factory=list)  # of the answers that the run showed
    rows: list[StoredExample]

    @model_validator(mode="after")
    def _has_its_rows(self) -> Self:
        used = [*self.held_out, *(row for condition in self.ways.values() for row in condition.rows)]
        if max(used, default=-1) >= len(self.rows):
            raise ValueError("a row is missing")
        if any(
            x.combination and len(x.combination.favour) != len(self.task.labels) for x in self.ways.values()
        ):
            raise ValueError("a combination does not cover the labels")
        if "embeddings" not in self.ways and any(x.familiarity_slope for x in self.calibrations.values()):
            raise ValueError("the rows of embeddings are missing")
        return self
