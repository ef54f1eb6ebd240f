"""A study's finding in words. It makes the checks of a run's finding, on the tasks that the conditions share."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from icl_engine.report.figures import METRIC_NAMES, counted, grouped, in_words, percent, verdict
from icl_engine.report.findings.run import (
    CHANGED,
    READ_BY,
    doubts,
    largest_factor,
    mean_gain,
    one_draw,
    standing,
)
from icl_engine.report.tables.study import basis
from icl_engine.results.study import MeanRow, StudyResults, TaskRow
from icl_engine.scoring.scorers import SCORERS
from icl_engine.scoring.summary import Gain

_MOST_NAMED = 3  # tasks


class StudyFinding(NamedTuple):
    headline: str
    paragraphs: list[list[str]]  # by model, experiment and metric


@dataclass(frozen=True)
class _Winner:
    """The condition with the highest mean gain, of one model, experiment and metric."""

    rows: Sequence[TaskRow]  # one for each task that all the contenders have
    all_rows: Sequence[TaskRow]
    contenders: int
    left_out: Sequence[str]  # the tasks that only some contenders have

    @property
    def gain(self) -> Gain:
        return mean_gain(row.as_gain() for row in self.rows)

    @property
    def over_strongest(self) -> Gain | None:
        gains = [row.versus_baseline for row in self.rows if row.versus_baseline]
        return mean_gain(gains) if gains else None

    @property
    def doubts(self) -> str:
        return doubts(self.rows, [row.majority for row in self.rows])

    @property
    def rivals(self) -> str:
        """All that the winner has to beat in order to count in the headline."""
        if self.rows[0].versus_random:
            return "its baselines and its random control"
        rated = any(row.majority is not None for row in self.rows)
        return self.rows[0].measured_from + " and the commonest answer" * rated

    @property
    def beats_rivals(self) -> bool:
        return self.gain.is_clear and (self.over_strongest or self.gain).is_clear and not self.doubts

    @property
    def falls(self) -> list[TaskRow]:
        """The tasks whose score clearly fell, the worst first, unless the mean fell too."""
        fallen = [row for row in self.all_rows if verdict(row.gain_interval) == "lower"]
        return (
            []
            if verdict(self.gain.gain_interval) == "lower"
            else sorted(fallen, key=lambda row: row.gain or 0)
        )


def study_finding(data: StudyResults) -> StudyFinding:
    groups = grouped(data.summary, lambda row: (row.model, row.experiment, row.metric))
    winners = [winner for means in groups.values() if (winner := _winner(data, means))]
    if not winners:
        return StudyFinding("No condition could be compared with a baseline.", [])
    paragraphs = [list(_sentences(winner)) for winner in winners]
    if len(paragraphs) == 1:
        return StudyFinding(paragraphs[0][0], [paragraphs[0][1:]])
    rivals, models = {x.rivals for x in winners}, {x.rows[0].model for x in winners}
    share = f"{sum(winner.beats_rivals for winner in winners) or 'none'} of the {len(winners)}"
    where = f"on {share} models" if len(models) == len(winners) else f"in {share} comparisons below"
    fallen = _listed(list(dict.fromkeys(row.task for winner in winners for row in winner.falls)))
    headline = (
        f"The best condition clearly beats {rivals.pop() if len(rivals) == 1 else 'its baselines'} {where}"
    )
    headline += f", and in at least one it lowered the score on {fallen}" if fallen else ""
    return StudyFinding(f"{headline}{one_draw(winner.rows[0] for winner in winners)}.", paragraphs)


def _winner(data: StudyResults, means: Sequence[MeanRow]) -> _Winner | None:
    """Rank the masks, or the first reading's conditions. One that reads gold labels is a last resort."""
    contenders = [
        x
        for x in means
        if x.row in ("amplified", None) and not x.is_baseline and x.reading == means[0].reading
    ]
    contenders = [x for x in contenders if not x.uses_gold_label] or contenders
    if not contenders:
        return None
    shared, ranked = set(max(contenders, key=lambda x: len(x.tasks)).tasks), []
    for mean in sorted(contenders, key=lambda x: -len(x.tasks)):
        if shared & set(mean.tasks):  # a condition with no task in common with the others cannot be ranked
            shared &= set(mean.tasks)
            ranked.append(data.rows_of(mean))
    left_out = list(dict.fromkeys(task for mean in contenders for task in mean.tasks if task not in shared))
    each = (_Winner([x for x in rows if x.task in shared], rows, len(ranked), left_out) for rows in ranked)
    return max(each, key=lambda winner: winner.gain.gain)


def _sentences(winner: _Winner) -> Iterator[str]:
    rows, gain, first = winner.rows, winner.gain, winner.rows[0]
    read = "" if first.reading == "free" else f", {READ_BY[first.reading]},"
    change = f"{CHANGED[verdict(gain.gain_interval)]} mean {METRIC_NAMES[first.metric]}"
    if winner.doubts:
        change += f", {'but' if gain.is_clear else 'and'} is {winner.doubts}"
    falls = _listed([f"{row.task} by {percent(-(row.gain or 0))} points" for row in winner.falls])
    ending = (f"; it lowered the score on {falls}" if falls else "") + one_draw([first])
    if versus := winner.over_strongest:
        against = standing(versus, "the strongest baseline on average")
        yield f"On {first.model}, {first.condition} {against}{ending}."
        yield f"It {change}."
    else:
        yield f"On {first.model}, {first.condition}{read} {change}{ending}."
    yield f"The change from {first.measured_from} is {in_words(gain)}, over {basis(rows, 'gain')}."
    if left_out := _listed(winner.left_out):
        yield f"That leaves out {left_out}, which not every condition has."
    if gain.is_clear and all(SCORERS[row.kind].classifies for row in rows):
        yield from largest_factor(rows)
    yield from _task_by_task(winner.all_rows)
    if winner.contenders > 1:
        yield f"It is the highest of {winner.contenders} conditions, which tends to flatter its gain."
    if first.uses_gold_label:
        yield "It reads each query's gold label, so it is a probe and not a method."
    if first.is_approximate:
        yield "It is an approximation of retrieval."


def _task_by_task(rows: Sequence[TaskRow]) -> Iterator[str]:
    rivals: dict[str, list[Gain]] = {
        "its random control": [row.versus_random for row in rows if row.versus_random],
        "the strongest baseline": [row.versus_baseline for row in rows if row.versus_baseline],
    }
    for rival, gains in rivals.items():
        if verdicts := [verdict(gain.gain_interval) for gain in gains]:
            yield (
                f"It clearly beats {rival} on {verdicts.count('higher')} of {counted(len(verdicts), 'task')}, "
                f"and clearly loses on {verdicts.count('lower')}."
            )
    trivial = [x.task for x in rows if x.majority is not None and x.interval and x.interval[0] <= x.majority]
    if trivial and len(rows) > 1:
        yield f"On {_listed(trivial)} it is not clearly better than always giving the commonest answer."


def _listed(names: Sequence[str]) -> str:
    more = [f"{len(names) - _MOST_NAMED} more"] if len(names) > _MOST_NAMED else []
    shown = [*names[:_MOST_NAMED], *more]
    return " and ".join(filter(None, [", ".join(shown[:-1]), *shown[-1:]]))
