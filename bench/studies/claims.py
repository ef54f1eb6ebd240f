"""Each claim of the two papers, as a difference that recorded runs can test."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from statistics import fmean
from typing import Literal

import numpy as np
from estimates import (
    GENERATION_TASKS,
    ICL,
    NINE_TASKS,
    SPAN_TASKS,
    SUPERNI_TASKS,
    THREE_TASKS,
    ZERO_SHOT,
    Answers,
    Estimate,
    Measure,
    difference_in_size,
    mean_difference,
    mean_of_numbers,
)

from icl_engine.experiments.study.averages import paper_record
from icl_engine.experiments.study.file import builtin_studies, read_study
from icl_engine.results.study import PaperFigure

SMALL = 0.05  # the most that counts as little or no difference
DI, DI_ICL = "di", "di+icl random 5-shot"
WRONG_LABELS, RETRIEVED, SAME_CLASS, OTHER_CLASSES = (
    f"{x} 5-shot" for x in ("wrong-labels random", "icl retrieval", "icl homo-random", "icl hetero-random")
)
PASSIVE, FORMAL = f"{ICL} passive", f"{ICL} formal"
PaperLookup = Callable[[str, str], float]  # gives a paper's figure for a measure and a condition


@dataclass(frozen=True)
class Claim:
    text: str
    expects: Literal["above 0", "below 0", "at most small", "small"]
    tasks: Sequence[str]
    ours: Measure
    papers: Callable[[PaperLookup], float] | None = None
    estimate: Callable[[Sequence[np.ndarray]], Estimate] = mean_difference  # from `ours` on each task

    @property
    def papers_figure(self) -> float | None:
        """The paper's own figure: the mean over its models, each on those of the claim's tasks that it has."""

        def printed(measure: str, condition: str) -> float:
            figures = [x for x in _figures() if (x.measure, x.condition) == (measure, condition)]
            # Two tables may print one figure.
            values = {(x.model, x.column): x.value for x in figures if x.column in self.tasks}
            models = {model for model, _ in values}
            return fmean(fmean(x for (name, _), x in values.items() if name == model) for model in models)

        return self.papers(printed) if self.papers else None

    def verdict(self, estimate: Estimate) -> str:
        (low, high), expected = estimate.interval, self.papers_figure or 0
        if self.expects == "below 0":
            low, high, expected = -high, -low, -expected
        if self.expects == "small":
            holds, fails = low > -SMALL and high < SMALL, low > SMALL or high < -SMALL
        elif self.expects == "at most small":
            holds, fails = high < SMALL, low > SMALL
        else:
            holds, fails = low > 0, high < max(0, expected / 2)
        return "holds" if holds else "fails" if fails else "undecided"


@cache
def _figures() -> list[PaperFigure]:
    papers = (read_study(name).paper for name in builtin_studies())
    return [figure for paper in papers if paper for figure in paper_record(paper).figures]


def _space_and_format_minus_discrimination(answers: Answers, row: str) -> np.ndarray:
    return answers.gain(row) - 2 * answers.factor("discrimination", row)


def _factor_claim(text: str, factor: str, expects: Literal["above 0", "at most small"] = "above 0") -> Claim:
    return Claim(text, expects, NINE_TASKS, lambda x: x.factor(factor, ICL), lambda paper: paper(factor, ICL))


def _against_random_demonstrations(
    text: str, expects: Literal["above 0", "below 0", "small"], measure: str, row: str
) -> Claim:
    def ours(answers: Answers, condition: str) -> np.ndarray:
        return answers.new_isif(condition) if measure == "new_isif" else answers.factor(measure, condition)

    return Claim(
        text,
        expects,
        THREE_TASKS,
        lambda x: ours(x, row) - ours(x, ICL),
        lambda paper: paper(measure, row) - paper(measure, ICL),
    )


def _span_claim(text: str, factor: str) -> Claim:
    return Claim(
        text,
        "above 0",
        SPAN_TASKS,
        lambda x: np.stack([x.span_factor(name, ICL) for name in (factor, "format")]),
        estimate=difference_in_size,
    )


def _mask_claim(text: str, row: str, over: str, papers_row: str, papers_over: str) -> Claim:
    return Claim(
        text,
        "above 0",
        SUPERNI_TASKS,
        lambda x: x.gain(row, over),
        lambda paper: paper("accuracy", papers_row) - paper("accuracy", papers_over),
        partial(mean_difference, from_one_draw=over.endswith("control")),
    )


DECOMPOSITION = (
    Claim(
        "Demonstrations raise accuracy",
        "above 0",
        NINE_TASKS,
        lambda x: x.gain(ICL),
        lambda paper: paper("gain", ICL),
    ),
    _factor_claim("They buy label space", "label_space"),
    _factor_claim("They buy format", "format"),
    _factor_claim("They buy little discrimination", "discrimination", "at most small"),
    Claim(
        "The same, by the gain in ranked reading",
        "at most small",
        NINE_TASKS,
        lambda x: x.gain(f"{ICL}, ranked", f"{ZERO_SHOT}, ranked"),
    ),
    Claim(
        "Label space and format together exceed discrimination",
        "above 0",
        NINE_TASKS,
        lambda x: _space_and_format_minus_discrimination(x, ICL),
        lambda paper: paper("label_space", ICL) + paper("format", ICL) - paper("discrimination", ICL),
    ),
    Claim(
        "They score about what a detailed instruction does",
        "small",
        THREE_TASKS,
        lambda x: x.gain(ICL, DI),
        lambda paper: paper("accuracy", ICL) - paper("accuracy", DI),
    ),
    Claim(
        "They add little to that instruction",
        "at most small",
        THREE_TASKS,
        lambda x: x.gain(DI_ICL, DI),
        lambda paper: paper("accuracy", DI_ICL) - paper("accuracy", DI),
    ),
    _against_random_demonstrations("Wrong labels leave new ISIF as it is", "small", "new_isif", WRONG_LABELS),
    _against_random_demonstrations(
        "Wrong labels lower discrimination", "below 0", "discrimination", WRONG_LABELS
    ),
    Claim(
        "Retrieval raises accuracy",
        "above 0",
        THREE_TASKS,
        lambda x: x.gain(RETRIEVED, ICL),
        lambda paper: paper("gain", RETRIEVED) - paper("gain", ICL),
    ),
    _against_random_demonstrations("Retrieval raises discrimination", "above 0", "discrimination", RETRIEVED),
    _against_random_demonstrations("Retrieval leaves new ISIF as it is", "small", "new_isif", RETRIEVED),
    _against_random_demonstrations(
        "Demonstrations of one class lower new ISIF", "below 0", "new_isif", SAME_CLASS
    ),
    Claim(
        "Demonstrations of other classes lower accuracy",
        "below 0",
        THREE_TASKS,
        lambda x: x.gain(OTHER_CLASSES, ICL),
        lambda paper: paper("gain", OTHER_CLASSES) - paper("gain", ICL),
    ),
    Claim(
        "15 shots add little to 5", "at most small", THREE_TASKS, lambda x: x.gain("icl random 15-shot", ICL)
    ),
    _span_claim("In span tasks, format is smaller than label space", "label_space"),
    _span_claim("In span tasks, format is smaller than discrimination", "discrimination"),
    Claim(
        "Responses copy the demonstrations' style: more are passive",
        "above 0",
        GENERATION_TASKS,
        lambda x: x.numbers[PASSIVE, "passive"] - x.numbers[ICL, "passive"],
    ),
    Claim(
        "The same: formal demonstrations lower the score",
        "below 0",
        GENERATION_TASKS,
        lambda x: x.numbers[FORMAL, "score"] - x.numbers[ICL, "score"],
        lambda paper: paper("accuracy", FORMAL) - paper("accuracy", ICL),
        mean_of_numbers,
    ),
)
_FINAL_WORD, _RANDOM = "final-word k=5", "random-fixed k=5"
AMPLIFICATION = (
    _mask_claim("`final-word` beats zero-shot", "final-word", ZERO_SHOT, _FINAL_WORD, ZERO_SHOT),
    _mask_claim("The same, with `abs-sum` and `up`", "final-word-variant", ZERO_SHOT, _FINAL_WORD, ZERO_SHOT),
    _mask_claim(
        "`final-word` beats random neurons", "final-word", "final-word control", _FINAL_WORD, _RANDOM
    ),
    _mask_claim(
        "The same, with `abs-sum` and `up`",
        "final-word-variant",
        "final-word-variant control",
        _FINAL_WORD,
        _RANDOM,
    ),
    Claim(
        "Its label space and format exceed its discrimination",
        "above 0",
        SUPERNI_TASKS[:2],  # the third has no labels
        lambda x: _space_and_format_minus_discrimination(x, "final-word"),
    ),
    _mask_claim("It beats `cgvst`", "final-word", "cgvst", _FINAL_WORD, "cgvst k=5"),
    _mask_claim("`cgvst` beats zero-shot", "cgvst", ZERO_SHOT, "cgvst k=5", ZERO_SHOT),
    _mask_claim("`lape` beats zero-shot", "lape", ZERO_SHOT, "lape k=5", ZERO_SHOT),
    Claim(
        "A mask from 9 shots is little better than one from 1",
        "at most small",
        SUPERNI_TASKS,
        lambda x: x.gain("final-word k=9", "final-word k=1"),
    ),
)
