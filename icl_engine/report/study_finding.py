"""A study's finding in words. It claims a difference only where the 95% interval excludes 0."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from icl_engine.report.figures import METRIC_NAMES, counted, grouped, in_words, verdict
from icl_engine.report.finding import READ_BY, largest_factor
from icl_engine.report.study_tables import basis, rows_of
from icl_engine.results.study import AmplifyMean, AmplifyTaskRow, MeanRow, StudyResults, TaskRow
from icl_engine.scoring.intervals import mean_of_tasks
from icl_engine.scoring.summary import Gain


class StudyFinding(NamedTuple):
    headline: str
    paragraphs: list[list[str]]  # by model, experiment and metric


def study_finding(data: StudyResults) -> StudyFinding:
    groups = grouped(data.summary, lambda row: (row.model, row.experiment, row.metric))
    contests = [rivals for means in groups.values() if (rivals := _contenders(means))]
    if not contests:
        return StudyFinding("No condition could be compared with a baseline.", [])
    paragraphs = [list(_sentences(data, rivals)) for rivals in contests]
    if len(paragraphs) == 1:
        return StudyFinding(paragraphs[0][0], [paragraphs[0][1:]])
    clear = sum(verdict(rivals[0].gain_interval) == "higher" for rivals in contests)
    baselines = " or ".join(dict.fromkeys(rivals[0].measured_from for rivals in contests))
    models = {rivals[0].model for rivals in contests}
    share = f"{clear or 'none'} of the {len(contests)}"
    where = f"on {share} models" if len(models) == len(contests) else f"in {share} comparisons below"
    headline = f"The best condition clearly beats {baselines} {where}."
    return StudyFinding(headline, paragraphs)


def _contenders(means: Sequence[MeanRow]) -> list[MeanRow]:
    """The masks, or the first reading's conditions, by falling gain. One that reads gold labels is a last resort."""
    if isinstance(means[0], AmplifyMean):
        rows = [row for row in means if isinstance(row, AmplifyMean) and row.row == "amplified"]
        return sorted(rows, key=lambda row: -row.gain)
    compared = [row for row in means if not row.is_baseline and row.reading == means[0].reading]
    return sorted([row for row in compared if not row.is_probe] or compared, key=lambda row: -row.gain)


def _sentences(data: StudyResults, contenders: Sequence[MeanRow]) -> Iterator[str]:
    best = contenders[0]
    rows, change = rows_of(data, best), verdict(best.gain_interval)
    verb = {"higher": "raised", "lower": "lowered", "not clear": "made no clear difference to"}[change]
    read = "" if best.reading == "free" else f", {READ_BY[best.reading]},"
    yield f"On {best.model}, {best.condition}{read} {verb} mean {METRIC_NAMES[best.metric]}."
    yield (
        f"The change from {best.measured_from} is {in_words(best.gain, best.gain_interval)}, "
        f"over {basis(rows, 'gain')}."
    )
    if change == "higher" and all(row.kind == "labels" for row in rows):
        factors = {
            key: mean_of_tasks((getattr(x, key), (x.factor_intervals or {})[key]) for x in rows)
            for key in rows[0].factor_intervals or ()
        }
        yield from largest_factor(factors)
    yield from _standing(rows)
    if len(contenders) > 1:
        yield f"It is the highest of {len(contenders)} conditions, which tends to flatter its gain."
    if best.is_probe:
        yield "It reads each query's gold label, so it is a probe and not a method."


def _standing(rows: Sequence[TaskRow]) -> Iterator[str]:
    masks = [row for row in rows if isinstance(row, AmplifyTaskRow)]
    rivalries: dict[str, list[Gain]] = {
        "its random control": [row.versus_random for row in masks if row.versus_random],
        "the strongest baseline": [row.versus_baseline for row in masks if row.versus_baseline],
    }
    for rival, gains in rivalries.items():
        if verdicts := [verdict(gain.gain_interval) for gain in gains]:
            yield (
                f"It clearly beats {rival} on {verdicts.count('higher')} of {counted(len(verdicts), 'task')}, "
                f"and clearly loses on {verdicts.count('lower')}."
            )
