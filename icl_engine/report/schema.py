"""What a report needs of results.json and responses.jsonl. Other keys are ignored."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, model_validator

Interval = Annotated[list[float], Field(min_length=2, max_length=2)]
Category = Literal["isif", "isoof", "oos", "ifoos", "oof"]


class _Part(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False, defer_build=True)


class Response(_Part):
    condition: str
    seed: int | None
    index: int
    text: str
    answers: list[str]
    group: str
    response: str | None
    score: float | None
    category: Category | None


class _Group(_Part):
    n: int
    accuracy: float | None
    gain: float | None


class _Row(_Part):
    condition: str
    n: int
    missing: int
    n_paired: int
    accuracy: float | None
    interval: Interval | None
    gain: float | None
    gain_interval: Interval | None
    label_space: float | None
    format: float | None
    discrimination: float | None
    indistinguishable: float | None
    factor_intervals: dict[str, Interval] | None
    isif: float | None
    new_isif: float | None
    contains: float | None
    transitions: dict[str, float] | None
    flow: dict[Category, dict[Category, float]] | None
    groups: dict[str, _Group] | None

    @model_validator(mode="after")
    def _figures_come_together(self) -> Self:
        factors = [self.label_space, self.format, self.discrimination, self.factor_intervals, self.flow]
        for together in ([self.accuracy, self.interval], [self.gain, self.gain_interval], factors):
            if 0 < together.count(None) < len(together):
                raise ValueError("a figure lacks its interval or its fellow factors")
        return self


class _AmplifyRow(_Row):
    labels_used: int
    accuracy: float
    gain: float


class _DecomposeRow(_Row):
    setting: str
    demos: str | None
    shots: int
    style: str
    seeds: list[int]
    uses_gold_label: bool


class _Task(_Part):
    name: str
    kind: Literal["labels", "open", "spans", "generation"]
    metric: Literal["accuracy", "f1", "rouge-l", "bleu-2"]
    labels: list[str]
    instruction: str


class _Cell(_Part):
    p: float
    alpha: float
    accuracy: float | None


class _Grid(_Part):
    search: str
    loss_bound: float
    cells: Annotated[list[_Cell], Field(min_length=1)]


class _Tuning(_Part):
    steps: int


class _Mask(_Part):
    category: str
    p: float | None
    alpha: float | None
    train_rows: int
    neurons: int
    amplified_by_layer: list[int]
    change_by_layer: list[float]
    grid: _Grid | None
    tuning: _Tuning | None


class _Gain(_Part):
    gain: float
    gain_interval: Interval


class _Shots(_Part):
    shots: int


class _Usage(_Part):
    prompt_tokens: int
    completion_tokens: int


class _Run(_Part):
    model: str
    backend: str
    task: _Task
    versions: dict[str, str]
    notes: list[str]
    majority: float | None = None


class _Amplify(_Run):
    kind: Literal["amplify"]
    config: _Shots
    method: str
    gap_closed: float | None
    versus_random: _Gain
    prompt_tokens_saved: float
    results: list[_AmplifyRow]
    masks: Annotated[list[_Mask], Field(min_length=1)]

    @model_validator(mode="after")
    def _has_its_rows(self) -> Self:
        if not {"zero-shot", "few-shot", "amplified", "random"} <= {row.condition for row in self.results}:
            raise ValueError("one of the four rows is missing")
        return self


class _Decompose(_Run):
    kind: Literal["decompose"]
    config: dict[str, Any]
    baseline: _DecomposeRow
    results: list[_DecomposeRow]
    usage: _Usage


class _Study(_Part):
    kind: Literal["study"]


RESULTS: TypeAdapter[Any] = TypeAdapter(
    Annotated[_Amplify | _Decompose | _Study, Field(discriminator="kind")]
)
