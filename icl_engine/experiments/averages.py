"""A study's figures: for each task with its seeds averaged, over the tasks, and a paper's."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import NamedTuple, TypeVar

from icl_engine.analysis.control import gain_over_control
from icl_engine.analysis.intervals import Interval
from icl_engine.analysis.summary import Runs
from icl_engine.experiments.amplification import Amplification
from icl_engine.experiments.results import Results
from icl_engine.experiments.study_file import Paper
from icl_engine.results.run import AmplifyResults, AmplifyRow, DecomposeResults
from icl_engine.results.study import (
    AmplifyMean,
    AmplifyTaskRow,
    DecomposeMean,
    DecomposeTaskRow,
    MeanRow,
    PaperFigure,
    PaperRecord,
    TaskRow,
)

Masked = TypeVar("Masked", AmplifyTaskRow, AmplifyMean)


@dataclass(frozen=True)
class _Condition:
    """A row of `amplify`, as a study tells it from those of its other runs."""

    row: str
    method: str | None
    shots: int

    @classmethod
    def of(cls, run: Amplification, row: str) -> "_Condition":
        masked = row in ("amplified", "random")
        return cls(row, run.method.name if masked else None, 0 if row == "zero-shot" else run.options.shots)

    @property
    def name(self) -> str:
        if self.row == "zero-shot":
            return self.row
        name = f"{self.method or self.row} k={self.shots}"
        return f"{name} control" if self.row == "random" else name


class _Answered(NamedTuple):
    row: AmplifyRow
    draws: Runs  # one, but for the control


def amplify_rows(model: str, finished: Iterable[tuple[Amplification, Results]]) -> list[AmplifyTaskRow]:
    """Of one model and task."""
    by_seed: dict[_Condition, dict[int, _Answered]] = defaultdict(dict)
    for run, results in finished:
        assert isinstance(results.record, AmplifyResults)
        for row in results.record.rows:
            said = [each.response for each in results.response_records if each.condition == row.condition]
            draws = [said[start : start + len(run.test)] for start in range(0, len(said), len(run.test))]
            by_seed[_Condition.of(run, row.condition)][run.options.seed] = _Answered(row, draws)

    def responses(condition: _Condition) -> Runs:
        return [draw for answered in by_seed[condition].values() for draw in answered.draws]

    rows = []
    for condition, seeds in by_seed.items():
        summary = run.summary(condition.row, responses(condition), responses(_Condition.of(run, "zero-shot")))
        versus_random = None
        if condition.row == "amplified":
            control = replace(condition, row="random")
            versus_random = gain_over_control(run.task, run.test, responses(condition), responses(control))
        rows.append(
            AmplifyTaskRow(
                model=model,
                task=run.task.name,
                experiment="amplify",
                kind=run.task.kind,
                condition=condition.name,
                row=condition.row,
                method=condition.method,
                shots=condition.shots,
                seeds=list(seeds),
                **dict(summary),
                cut=sum(each.row.cut or 0 for each in seeds.values()),
                unfinished_thinking=sum(each.row.unfinished_thinking or 0 for each in seeds.values()),
                versus_random=versus_random,
                gap_closed=None,
            )
        )
    return _with_gap_closed(rows)


def _with_gap_closed(rows: list[Masked]) -> list[Masked]:
    """A mask's gain as a share of few-shot's, where few-shot has one."""
    gaps = {row.shots: row.gain for row in rows if row.row == "few-shot"}
    return [
        row.model_copy(update={"gap_closed": row.gain / gaps[row.shots]})
        if row.method and gaps[row.shots] > 1e-12
        else row
        for row in rows
    ]


def decompose_rows(model: str, results: DecomposeResults) -> list[DecomposeTaskRow]:
    task = results.task
    return [
        DecomposeTaskRow(model=model, task=task.name, experiment="decompose", kind=task.kind, **dict(row))
        for row in results.rows
    ]


def summary_rows(rows: Sequence[TaskRow]) -> list[AmplifyMean | DecomposeMean]:
    """Means over tasks, each counting alike. Tasks with different metrics are never averaged together."""
    groups: dict[tuple[str, str, str], dict[str, list[TaskRow]]] = defaultdict(lambda: defaultdict(list))
    for row in rows:
        if row.gain is not None:  # else every response is missing
            groups[row.model, row.experiment, row.metric][row.condition].append(row)
    summary: list[AmplifyMean | DecomposeMean] = []
    for conditions in groups.values():
        means = [_mean_of_its_kind(members) for members in conditions.values()]
        summary += _with_gap_closed([mean for mean in means if isinstance(mean, AmplifyMean)])
        summary += [mean for mean in means if isinstance(mean, DecomposeMean)]
    return summary


def _mean_of_its_kind(rows: Sequence[TaskRow]) -> AmplifyMean | DecomposeMean:
    first, mean = rows[0], _mean_row(rows)
    if isinstance(first, DecomposeTaskRow):
        return DecomposeMean(**dict(mean), uses_gold_label=first.uses_gold_label)
    low, high = mean.gain_interval
    return AmplifyMean(
        **dict(mean),
        row=first.row,
        method=first.method,
        total_diff=math.fsum(row.gain for row in rows if row.gain is not None),
        total_diff_interval=(low * len(rows), high * len(rows)),
        gap_closed=None,
    )


def _mean_row(rows: Sequence[TaskRow]) -> MeanRow:
    first, moved = rows[0], [row.transitions for row in rows if row.transitions]
    accuracy, interval = _mean_with_interval([(row.accuracy, row.interval) for row in rows])
    gain, gain_interval = _mean_with_interval([(row.gain, row.gain_interval) for row in rows])
    return MeanRow(
        model=first.model,
        experiment=first.experiment,
        metric=first.metric,
        condition=first.condition,
        shots=first.shots,
        tasks=[row.task for row in rows],
        n=sum(row.n for row in rows),
        factor_tasks=[row.task for row in rows if row.format is not None],
        accuracy=accuracy,
        interval=interval,
        gain=gain,
        gain_interval=gain_interval,
        label_space=_mean(row.label_space for row in rows),
        format=_mean(row.format for row in rows),
        discrimination=_mean(row.discrimination for row in rows),
        indistinguishable=_mean(row.indistinguishable for row in rows),
        isif=_mean(row.isif for row in rows),
        new_isif=_mean(row.new_isif for row in rows),
        transitions={key: fmean(each[key] for each in moved) for key in moved[0]} if moved else None,
    )


def _mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return fmean(known) if known else None


def _mean_with_interval(figures: Iterable[tuple[float | None, Interval | None]]) -> tuple[float, Interval]:
    """Tasks are independent samples, so the distances to their limits add in quadrature."""
    known = [(value, *limits) for value, limits in figures if value is not None and limits]
    mean = fmean(value for value, _, _ in known)
    below = math.hypot(*(value - low for value, low, _ in known)) / len(known)
    above = math.hypot(*(high - value for value, _, high in known)) / len(known)
    return mean, (mean - below, mean + above)


def paper_record(paper: Paper) -> PaperRecord:
    figures = [
        PaperFigure(
            source=table.source,
            measure=table.measure,
            model=model,
            condition=condition,
            column=column,
            value=round(value / 100, 8),
        )
        for table in paper.tables
        for model, conditions in table.percent.items()
        for condition, values in conditions.items()
        for column, value in zip(table.columns, values, strict=True)
        if value is not None
    ]
    return PaperRecord(title=paper.title, note=paper.note, figures=figures)
