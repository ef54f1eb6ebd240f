"""The options of both experiments. Nothing heavy is imported, since `--help` reads them."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeAlias

from icl_engine import choices
from icl_engine.arguments import check_count
from icl_engine.choices import MANY_LABELS
from icl_engine.errors import ArgumentError
from icl_engine.files import PathLike
from icl_engine.methods.catalog import METHOD_OPTIONS, METHODS, Axes, Labels, Method, methods_taking
from icl_engine.options import AUTO, Option, check_options, listed, options_of

if TYPE_CHECKING:
    from numpy.typing import NDArray
    from torch import Tensor

    from icl_engine.runtime.interventions.mask import Mask


class RowCount(NamedTuple):
    least: int
    a_label: int

    def __str__(self) -> str:
        return f"{self.least}, or {self.a_label} for each label if that is more"


Scores: TypeAlias = "Tensor | NDArray[Any]"
Demos: TypeAlias = str | Callable[..., Iterable[Any]]
Words: TypeAlias = str | Sequence[str] | Mapping[str, str]
SEED_COUNT = 5
AUTO_ROWS, QUICK_AUTO_ROWS = RowCount(48, 2), RowCount(240, 20)
TAUGHT_A_LABEL, DISTILLED_INPUTS = 20, 96
LEAST_HEADS, ONE_HEAD_IN = 10, 50
I2CL_PASSES = 100
_CONDITIONS, _DECODING, _STYLES = "conditions", "decoding", "styles, for generation tasks"
_condition = partial(Option, group=_CONDITIONS)
_TOKEN_LIMIT = Option(
    None, "the longest response", int, unset="the task's, or what its longest answer needs", group=_DECODING
)
_ENCODER = Option(choices.DEFAULT_ENCODER, "the sentence-transformers model for retrieval", metavar="MODEL")


def _in_order(readings: str | Sequence[str]) -> tuple[choices.ReadingName, ...]:
    return tuple(reading for reading in choices.READINGS if reading in listed(readings))


def _for_methods(option: str, about: str) -> str:
    return f"for {' and '.join(methods_taking(option))}, {about}"


@dataclass(frozen=True, kw_only=True)
class AmplifyOptions:
    method: "str | Scores | Callable[..., Scores]" = Option(
        "tuned", "how the mask or vector is found", choices=METHODS, custom=Method, swept_as="methods"
    ).field()
    search: str | None = Option(
        None, "for a method with a grid", choices=choices.SEARCHES, unset="exact"
    ).field()
    screen: bool | None = Option(
        None,
        "run a search's trials in int8, and again in float32 near a tie",
        bool,
        unset="in a race on a CPU",
    ).field()
    shots: int = Option(5, "demonstrations in a few-shot prompt", int, metavar="K", swept_as="shots").field()
    train: int | Literal["auto"] | None = Option(
        AUTO,
        "training rows for each category",
        int,
        least=2,
        rows=True,
        unset=f"for tuned {QUICK_AUTO_ROWS}; for the others {AUTO_ROWS}",
    ).field()
    unlabelled: int | Literal["auto"] | None = Option(
        AUTO,
        _for_methods("unlabelled", "further training rows whose inputs alone are read"),
        int,
        least=0,
        rows=True,
        unset=f"for tuned with a given --train, {TAUGHT_A_LABEL} a label from {MANY_LABELS} labels on; "
        f"for distilled {DISTILLED_INPUTS}",
    ).field()
    test: int | None = Option(200, "test rows", int, rows=True).field()
    seed: int = Option(0, "for samples and demonstrations", int, least=0, swept_as="seeds").field()
    statistic: str = Option(
        "variance", _for_methods("statistic", "what is taken over prompts"), choices=choices.STATISTICS
    ).field()
    weight: str = Option("gate", _for_methods("weight", "whose gradient"), choices=choices.WEIGHTS).field()
    ps: float | Sequence[float] | None = Option(
        None, "the grid's shares of neurons", float, several=True, unset="the method's"
    ).field()
    alphas: float | Sequence[float] | None = Option(
        None, "the grid's gains", float, several=True, unset="the method's"
    ).field()
    layers: int | Sequence[int] | None = Option(
        None,
        "the layers whose neurons the grid ranks, or at which a vector is tried",
        int,
        several=True,
        least=0,
        unset="all",
    ).field()
    heads: int | None = Option(
        None,
        _for_methods("heads", "how many make the vector"),
        int,
        unset=f"{LEAST_HEADS}, or one in {ONE_HEAD_IN} if that is more",
    ).field()
    passes: int | None = Option(
        None,
        _for_methods("passes", "how often it learns from each demonstration"),
        int,
        unset=str(I2CL_PASSES),
    ).field()
    placement: str | None = Option(
        None,
        "the form of the prompt",
        choices=choices.PLACEMENTS,
        unset="turns, or plain for a model with no chat template",
    ).field()
    max_new_tokens: int | None = _TOKEN_LIMIT.field()
    reading: str | Sequence[str] = Option(
        choices.AMPLIFY_READINGS,
        "of a task with labels, where free is always among them",
        several=True,
        choices=choices.AMPLIFY_READINGS,
    ).field()
    encoder: str = _ENCODER.field()

    def __post_init__(self) -> None:
        if not isinstance(self.method, str | Method | None):
            from icl_engine.methods.scores import own_method

            object.__setattr__(self, "method", own_method(self.method))
        check_options(self)
        for name, option in options_of(self).items():
            # A search that does not apply is ignored, with a warning.
            if (
                name in METHOD_OPTIONS
                and name not in ("search", "screen")
                and getattr(self, name) != option.default
            ):
                self.chosen_method.check_takes(name)
        if self.shots < (least := self.chosen_method.least_shots):
            raise ArgumentError(f"{self.chosen_method.name} needs {least} shots or more, not {self.shots}")
        if self.grid:
            from icl_engine.methods.search.grid import grid_cells

            grid_cells(*self.grid)

    @classmethod
    def recorded(cls, config: Mapping[str, Any]) -> "AmplifyOptions":
        """Return the options that a run's `config` records."""
        return cls(**{name: config[name] for name in options_of(cls) if name in config})

    @property
    def chosen_method(self) -> Method:
        return self.method if isinstance(self.method, Method) else METHODS[str(self.method)]

    @property
    def each_layer(self) -> tuple[int, ...] | None:
        return None if self.layers is None else listed(self.layers)

    @property
    def each_reading(self) -> tuple[choices.ReadingName, ...]:
        return _in_order(["free", *listed(self.reading)])

    def training_rows(self, labels: int, least: int = 0) -> int | None:
        """Return how many rows to train on, or None for all. `least` applies unless a number was given."""
        usual = QUICK_AUTO_ROWS if self.chosen_method.is_quick else AUTO_ROWS
        return max(least, usual.least, usual.a_label * labels) if self.train == AUTO else self.train

    @property
    def i2cl_passes(self) -> int:
        return self.passes or I2CL_PASSES

    def top_heads(self, head_count: int) -> int:
        if self.heads and self.heads > head_count:
            raise ArgumentError(f"heads is {self.heads}, and the model has {head_count} in all")
        return self.heads or min(head_count, max(LEAST_HEADS, head_count // ONE_HEAD_IN))

    def unlabelled_rows(self, labels: int) -> int | None:
        method = self.chosen_method
        if "unlabelled" not in method.options:
            return 0
        if self.unlabelled != AUTO:
            return self.unlabelled
        if method.labels is Labels.DEMONSTRATIONS:
            return DISTILLED_INPUTS if 0 < labels < MANY_LABELS else 0
        return TAUGHT_A_LABEL * labels if labels >= MANY_LABELS and self.train != AUTO else 0

    @property
    def grid(self) -> Axes | None:
        if not (own := self.chosen_method.grid):
            return None
        return Axes(
            own.ps if self.ps is None else listed(self.ps),
            own.alphas if self.alphas is None else listed(self.alphas),
        )


@dataclass(frozen=True, kw_only=True)
class CompareOptions:
    settings: str | Sequence[str] = _condition(
        ("zero-shot", "icl"), "what a prompt holds", several=True, choices=choices.SETTINGS
    ).field()
    demos: "Demos | Sequence[Demos]" = _condition(
        ("random",), "how demonstrations are chosen", several=True, choices=choices.DEMOS, custom=Callable
    ).field()
    shots: int | Sequence[int] = _condition(
        (5,), "demonstrations in a prompt", int, several=True, least=0
    ).field()
    seeds: int | Sequence[int] | None = _condition(
        None,
        "averaged wherever a choice is random",
        int,
        several=True,
        least=0,
        unset=f"{SEED_COUNT}, from the seed on",
    ).field()
    orders: int = _condition(1, "orders in which the same demonstrations are shown", int).field()
    template: str | Sequence[str] | Mapping[str, str] | None = _condition(
        None,
        r"the wording of an example, such as 'Review: {input}\nSentiment: {answer}'; there may be several",
        structured=True,
        repeated=True,
        unset="original, the task's",
        metavar="TEXT",
    ).field()
    label_words: Words | Sequence[Words] | None = _condition(
        None,
        "a word for each label, such as foo,bar; or flipped; there may be several sets",
        structured=True,
        repeated=True,
        unset="original, the task's",
        metavar="A,B,...",
    ).field()
    masks: "Mapping[str, Mask | PathLike] | Sequence[Mask | PathLike] | None" = _condition(
        None,
        "mask files or run folders, each as PATH or NAME=PATH; every condition is also run under each",
        several=True,
        structured=True,
    ).field()
    styles: str | Sequence[str] = Option(
        (choices.ORIGINAL,),
        "of the demonstrations' answers",
        several=True,
        choices=(choices.ORIGINAL, *choices.STYLES),
        group=_STYLES,
    ).field()
    test: int | None = _condition(None, "test rows", int, rows=True, unset="all").field()
    train: int | None = _condition(
        None, "rows to draw demonstrations from", int, rows=True, unset="all"
    ).field()
    seed: int = Option(0, "for samples of rows, and the first of the default seeds", int, least=0).field()
    encoder: str = replace(_ENCODER, group=_CONDITIONS).field()
    reading: str | Sequence[str] = _condition(
        ("free",), "how an answer is had from the model", several=True, choices=choices.READINGS
    ).field()
    baseline: str = _condition(
        "zero-shot", "the condition that gains and factors are measured from", metavar="CONDITION"
    ).field()
    placement: str | Sequence[str] | None = _condition(
        None,
        "the form of the prompt",
        several=True,
        choices=choices.PLACEMENTS,
        unset="system; turns with masks, or if they win a trial on training rows; plain for a base model",
    ).field()
    max_new_tokens: int | None = _TOKEN_LIMIT.field()
    temperature: float = Option(0.0, "0 is greedy", float, metavar="T", group=_DECODING).field()
    top_k: int = Option(
        0, "sample from the K likeliest tokens; 0 is all", int, least=0, metavar="K", group=_DECODING
    ).field()
    top_p: float = Option(
        1.0, "sample from the likeliest tokens that add up to P", float, metavar="P", group=_DECODING
    ).field()
    rewrites: PathLike | None = Option(
        None, "the editable rewrites", metavar="FILE", unset="rewrites.yaml in the run folder", group=_STYLES
    ).field()

    def __post_init__(self) -> None:
        check_count("seed", self.seed, 0)
        seeds = () if self.seeds is None else listed(self.seeds)
        object.__setattr__(self, "seeds", seeds or range(self.seed, self.seed + SEED_COUNT))
        check_options(self)
        from icl_engine.runtime.sampling import Decoding

        Decoding(temperature=self.temperature, top_p=self.top_p)

    @property
    def each_seed(self) -> tuple[int, ...]:
        assert self.seeds is not None
        return listed(self.seeds)

    @property
    def each_placement(self) -> tuple[str, ...]:
        return () if self.placement is None else listed(self.placement)

    @property
    def each_reading(self) -> tuple[choices.ReadingName, ...]:
        return _in_order(self.reading)
