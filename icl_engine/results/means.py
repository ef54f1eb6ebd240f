"""A study's means over its tasks."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import Any

from icl_engine.results.row import gap_closed
from icl_engine.results.study import Level, MeanRow, TaskRow
from icl_engine.scoring.intervals import mean_of_tasks
from icl_engine.scoring.scorers import SCORERS
from icl_engine.scoring.summary import Gain

_AVERAGED = ("label_space", "format", "discrimination", "indistinguishable", "isif", "new_isif")
_ALIKE = {"model", "experiment", "metric", "condition", "reading", "measured_from", "shots"}


def means_over_tasks(rows: Sequence[TaskRow]) -> list[MeanRow]:
    """Average each condition over the tasks that have its gain. Tasks with different metrics are kept apart."""
    groups: dict[tuple[str, str, str], dict[str, list[TaskRow]]] = defaultdict(lambda: defaultdict(list))
    for row in rows:
        if row.gain is not None:  # else every response is missing
            name = row.condition if row.experiment == "amplify" else row.name
            groups[row.model, row.experiment, row.metric][name].append(row)
    summary = []
    for conditions in groups.values():
        means = list(map(_mean_row, conditions.values()))
        few_shot = {mean.shots: mean for mean in means if mean.row == "few-shot"}
        summary += [
            x.model_copy(update={"gap_closed": gap_closed(x.gain, few_shot[x.shots])}) if x.method else x
            for x in means
        ]
    return summary


def _mean_row(each_reading: Sequence[TaskRow]) -> MeanRow:
    first = each_reading[0]
    rows = [row for row in each_reading if row.reading == first.reading]
    moved = [row.transitions for row in rows if row.transitions]
    gain, (low, high) = mean_of_tasks((row.gain, row.gain_interval) for row in rows)
    own: dict[str, Any] = {"uses_gold_label": first.uses_gold_label}
    own |= first.model_dump(include={"is_approximate"}, exclude_unset=True)
    if first.experiment == "amplify":
        with_labels = [row for row in each_reading if SCORERS[row.kind].ranks]
        readings = {x.reading: _level(y for y in with_labels if y.reading == x.reading) for x in with_labels}
        own = {"row": first.row, "method": first.method, "gap_closed": None, "readings": readings or None}
        own["total_diff"] = math.fsum(row.gain or 0 for row in rows)
        own["total_diff_interval"] = low * len(rows), high * len(rows)
    return MeanRow(
        **first.model_dump(include=_ALIKE),
        tasks=[row.task for row in rows],
        n=sum(row.n for row in rows),
        factor_tasks=[row.task for row in rows if row.format is not None],
        **dict(_level(rows)),
        gain=gain,
        gain_interval=(low, high),
        **{name: _mean(getattr(row, name) for row in rows) for name in _AVERAGED},
        transitions={key: fmean(each[key] for each in moved) for key in moved[0]} if moved else None,
        **own,
        **_mean_vote(rows),
    )


def _mean_vote(rows: Sequence[TaskRow]) -> dict[str, Any]:
    if len(gains := [row.versus_vote for row in rows if row.versus_vote]) < len(rows):
        return {}
    vote, limits = mean_of_tasks((row.vote, row.vote_interval) for row in rows)
    gain, gain_limits = mean_of_tasks((each.gain, each.gain_interval) for each in gains)
    return {"vote": vote, "vote_interval": limits, "versus_vote": Gain(gain=gain, gain_interval=gain_limits)}


def _level(rows: Iterable[TaskRow]) -> Level:
    accuracy, interval = mean_of_tasks((row.accuracy, row.interval) for row in rows)
    return Level(accuracy=accuracy, interval=interval)


def _mean(values: Iterable[float | None]) -> Any:
    known = [value for value in values if value is not None]
    return fmean(known) if known else None
