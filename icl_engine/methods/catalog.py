"""The methods of finding a mask or a vector. Flags, study files, `neuron_scores` and the page all read these."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from pkgutil import resolve_name
from typing import Any, NamedTuple

from icl_engine.errors import ArgumentError


class Axes(NamedTuple):
    ps: Sequence[float]
    alphas: Sequence[float]


class Prompts(Enum):
    """The prompts of training rows that a method reads."""

    NONE = auto()
    ZERO_SHOT = auto()
    FEW_SHOT = auto()
    REDRAWN = auto()  # few-shot prompts, each with demonstrations of its own


class Labels(Enum):
    """The training rows whose answers a method reads."""

    NONE = auto()
    DEMONSTRATIONS = auto()  # only the k demonstrations of a few-shot prompt
    OF_EACH_LABEL = auto()  # k training rows of each label
    ROWS = auto()  # every training row, and any demonstrations in its prompts


@dataclass(frozen=True)
class Method:
    """A way to find a mask or a vector. A built-in `function` is named "module:name", so this table imports no torch.

    With a grid, `function(runner, inputs)` gives scores. With none, `function(session, training)` finds the result.
    """

    name: str
    about: str
    function: str | Callable[..., Any]
    grid: Axes | None = None
    own_options: tuple[str, ...] = ()
    prompts: Prompts = Prompts.ZERO_SHOT
    labels: Labels = Labels.ROWS
    contrasts_tasks: bool = False  # in a study, it also reads the other tasks' prompts
    least_shots: int = 1
    is_quick: bool = (
        False  # whether it can afford more rows by default, and to be cross-validated on any table
    )

    @property
    def options(self) -> tuple[str, ...]:
        """The options of `amplify` that this method takes and some others do not."""
        return (*GRID_OPTIONS, *self.own_options) if self.grid else self.own_options

    def check_takes(self, option: str) -> None:
        if option in self.options:
            return
        if option in GRID_OPTIONS:
            raise ArgumentError(f"{self.name} has no grid, so it takes no {option}")
        raise ArgumentError(
            f"{option} is an option of {' and '.join(methods_taking(option))}, not of {self.name}"
        )

    def load(self) -> Callable[..., Any]:
        return resolve_name(self.function) if isinstance(self.function, str) else self.function


GRID_OPTIONS = ("search", "screen", "ps", "alphas", "layers")
PAPER_GRID = Axes(tuple(step / 20 for step in range(1, 11)), tuple(step / 10 for step in range(11, 26)))

_BUILT_IN = (
    Method(
        "tuned",
        "The mask is trained on labelled rows, while the model's weights stay frozen.",
        "icl_engine.methods.teaching:tuned",
        own_options=("unlabelled",),
        is_quick=True,
    ),
    Method(
        "distilled",
        "The mask is trained to copy the model's own few-shot answers.",
        "icl_engine.methods.teaching:distilled",
        own_options=("unlabelled",),
        labels=Labels.DEMONSTRATIONS,
    ),
    Method(
        "attribution",
        "Amplifies the neurons that most raise the likelihood of the right answers.",
        "icl_engine.methods.scores:attribution",
        # Signed scores all push one way, so small gains go far.
        Axes((0.01, 0.02, 0.05, 0.1, 0.2, 0.35, 0.5), (1.02, 1.05, 1.08, 1.11, 1.15, 1.2, 1.3, 1.5)),
    ),
    Method(
        "final-word",
        "Amplifies the neurons whose gradients vary most at the end of few-shot prompts.",
        "icl_engine.methods.scores:final_word",
        PAPER_GRID,
        own_options=("statistic", "weight"),
        prompts=Prompts.FEW_SHOT,
    ),
    Method(
        "cgvst",
        "Amplifies the neurons whose gradients vary most on the chat template's tokens.",
        "icl_engine.methods.scores:cgvst",
        PAPER_GRID,
        own_options=("statistic", "weight"),
        prompts=Prompts.REDRAWN,  # shared demonstrations would leave exactly final-word's variance
    ),
    Method(
        "lape",
        "Amplifies the neurons that are active on this task's prompts and little on others.",
        "icl_engine.methods.scores:lape",
        PAPER_GRID,
        prompts=Prompts.FEW_SHOT,
        contrasts_tasks=True,
    ),
    Method(
        "random",
        "Amplifies neurons drawn at random.",
        "icl_engine.methods.scores:random",
        PAPER_GRID,
        prompts=Prompts.NONE,
    ),
    Method(
        "task-vector",
        "The mean residual at the end of few-shot prompts replaces the zero-shot prompt's, at one layer.",
        "icl_engine.methods.vectors:task_vector",
        own_options=("layers",),
        prompts=Prompts.FEW_SHOT,
    ),
    Method(
        "function-vector",
        "What the heads that best carry the task write on few-shot prompts is added to the residual, at one layer.",
        "icl_engine.methods.vectors:function_vector",
        own_options=("layers", "heads"),
        prompts=Prompts.REDRAWN,
        least_shots=2,  # it shuffles the demonstrations' answers
    ),
    Method(
        "i2cl",
        "The demonstrations' mean output of each sublayer is mixed into that sublayer, with trained strengths.",
        "icl_engine.methods.i2cl:i2cl",
        own_options=("passes",),
        labels=Labels.OF_EACH_LABEL,
    ),
    Method(
        "random-fixed",
        "Amplifies neurons drawn at random.",
        "icl_engine.methods.finders:random_fixed",
        prompts=Prompts.NONE,
        labels=Labels.NONE,
    ),
)
METHODS = {method.name: method for method in _BUILT_IN}
METHOD_OPTIONS = tuple(dict.fromkeys(name for method in _BUILT_IN for name in method.options))


def methods_taking(option: str) -> list[str]:
    return [name for name, method in METHODS.items() if option in method.options]
