"""A study's figures: for each task with its seeds averaged, over the tasks, and a paper's."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import NamedTuple, TypeVar

from icl_engine.choices import ReadingName
from icl_engine.evaluation.judging import MASKED, WITHOUT_A_MODEL, Judge, ReadRuns, read_runs
from icl_engine.experiments.amplify.amplification import Amplification
from icl_engine.experiments.results import Results
from icl_engine.experiments.study.file import Paper
from icl_engine.results.run import AMPLIFY_ROWS, AmplifyResults, AmplifyRow, DecomposeResults
from icl_engine.results.study import (
    AmplifyMean,
    AmplifyTaskRow,
    DecomposeMean,
    DecomposeTaskRow,
    Level,
    MeanRow,
    PaperFigure,
    PaperRecord,
    TaskRow,
)
from icl_engine.scoring.control import gain_over_control
from icl_engine.scoring.intervals import mean_of_tasks

Masked = TypeVar("Masked", AmplifyTaskRow, AmplifyMean)


@dataclass(frozen=True)
class _Condition:
    """A row of `amplify`, as a study tells it from those of its other runs."""

    row: str
    method: str | None
    shots: int

    @classmethod
    def of(cls, run: Amplification, row: str) -> "_Condition":
        shots = 0 if row in ("zero-shot", *WITHOUT_A_MODEL) else run.options.shots
        return cls(row, run.method.name if row in MASKED else None, shots)

    @property
    def name(self) -> str:
        if not self.shots:
            return self.row
        name = f"{self.method or self.row} k={self.shots}"
        return f"{name} control" if self.row == "random" else name


class _Answered(NamedTuple):
    row: AmplifyRow
    runs: ReadRuns


def amplify_rows(model: str, finished: Iterable[tuple[Amplification, Results]]) -> list[AmplifyTaskRow]:
    """Of one model and task."""
    by_seed: dict[_Condition, dict[int, _Answered]] = defaultdict(dict)
    for run, results in finished:
        assert isinstance(results.record, AmplifyResults)
        for row in results.record.conditions:
            answered = _Answered(row, read_runs(results.response_records, row.condition))
            by_seed[_Condition.of(run, row.condition)][run.options.seed] = answered
    if not by_seed:
        return []
    judge, zero_shot = run.evaluation.judge, _Condition.of(run, "zero-shot")
    # Retrieval may have been left out under some seeds.
    by_seed = {
        condition: seeds for condition, seeds in by_seed.items() if len(seeds) == len(by_seed[zero_shot])
    }
    runs = {condition: _pooled(seeds) for condition, seeds in by_seed.items()}
    rows = {
        condition: _task_row(model, judge, condition, seeds, runs[condition], runs[zero_shot])
        for condition, seeds in by_seed.items()
    }
    for condition in (condition for condition in by_seed if condition.row == "amplified"):
        masked, control = runs[condition]["free"], runs[replace(condition, row="random")]["free"]
        rivals = [
            (rows[x], runs[x]) for x in by_seed if x.row not in MASKED and x.shots in (0, condition.shots)
        ]
        versus = {
            "versus_random": gain_over_control(judge.task, judge.test, masked, control),
            "versus_baseline": judge.rivalry(masked, rivals),
        }
        rows[condition] = rows[condition].model_copy(update=versus)
    return _with_gap_closed(sorted(rows.values(), key=lambda row: row.row not in AMPLIFY_ROWS))


def _pooled(seeds: Mapping[int, _Answered]) -> ReadRuns:
    readings = next(iter(seeds.values())).runs
    return {reading: [draw for each in seeds.values() for draw in each.runs[reading]] for reading in readings}


def _task_row(
    model: str,
    judge: Judge,
    condition: _Condition,
    seeds: Mapping[int, _Answered],
    runs: ReadRuns,
    zero_shot: ReadRuns,
) -> AmplifyTaskRow:
    rows = [each.row for each in seeds.values()]
    trained = [row.training_accuracy for row in rows if row.training_accuracy]
    return AmplifyTaskRow(
        model=model,
        task=judge.task.name,
        experiment="amplify",
        kind=judge.task.kind,
        condition=condition.name,
        row=condition.row,
        method=condition.method,
        shots=condition.shots,
        seeds=list(seeds),
        **dict(judge.summary(condition.row, runs["free"], zero_shot["free"])),
        cut=sum(row.cut or 0 for row in rows),
        unfinished_thinking=sum(row.unfinished_thinking or 0 for row in rows),
        readings=judge.readings(condition.row, runs, zero_shot),
        training_accuracy={name: fmean(each[name] for each in trained) for name in runs} if trained else None,
        versus_random=None,
        versus_baseline=None,
        gap_closed=None,
    )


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
            groups[row.model, row.experiment, row.metric][row.name].append(row)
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
        readings=_mean_readings(
            [row for row in rows if isinstance(row, AmplifyTaskRow) and row.kind == "labels"]
        ),
    )


def _mean_readings(rows: Sequence[AmplifyTaskRow]) -> dict[ReadingName, Level] | None:
    levels = {}
    for alike in zip(*(row.each_reading for row in rows), strict=True):
        accuracy, interval = mean_of_tasks([(row.accuracy, row.interval) for row in alike])
        levels[alike[0].reading] = Level(accuracy=accuracy, interval=interval)
    return levels or None


def _mean_row(rows: Sequence[TaskRow]) -> MeanRow:
    first, moved = rows[0], [row.transitions for row in rows if row.transitions]
    accuracy, interval = mean_of_tasks([(row.accuracy, row.interval) for row in rows])
    gain, gain_interval = mean_of_tasks([(row.gain, row.gain_interval) for row in rows])
    return MeanRow(
        model=first.model,
        experiment=first.experiment,
        metric=first.metric,
        condition=first.condition,
        reading=first.reading,
        measured_from=first.measured_from,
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
