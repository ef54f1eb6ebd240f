"""Results for pandas and for notebooks."""

from collections.abc import Sequence
from html import escape
from typing import TYPE_CHECKING, Any

from icl_engine.choices import AMPLIFY_READINGS
from icl_engine.report.figures import FACTOR_NAMES, TRANSITIONS
from icl_engine.report.findings.run import finding
from icl_engine.report.tables.run import facts, notes, summary_tables
from icl_engine.report.templates import render
from icl_engine.report.terminal import results_text
from icl_engine.results.folder import AnyResults
from icl_engine.results.row import Row, in_chosen_reading
from icl_engine.results.study import StudyResults

if TYPE_CHECKING:
    import pandas

_INTERVALS = {"interval", "gain_interval", "factor_intervals", "versus_random", "versus_baseline"}
_INTERVALS |= {"vote_interval", "versus_vote"}
_BY_PASS = {"seeds", "seed_accuracies", "order_accuracies"}
_NO_COLUMN = {
    *_INTERVALS,
    *_BY_PASS,
    "transitions",
    "flow",
    "groups",
    "training_accuracy",
    "has_sampled_pool",
}
_DESIGN = {"setting", "demos", "shots", "style", "placement", "template", "label_words", "mask"}
_NAMING = {"model", "task", "experiment", "condition", "reading", "n", "method", *_DESIGN}
_ONLY_DECOMPOSE = {*_DESIGN, "orders", "uses_gold_label", "is_approximate"}
_ONLY_AMPLIFY = {"labels_used", "gap_closed", "row", "method"}
_NOT_POOLED = {"labels_used", "prompt_tokens", "completion_tokens"}  # over a study's seeds of amplify


def results_frame(data: AnyResults) -> "pandas.DataFrame":
    """Make a row for each condition, the baseline first. Figures are fractions, and NaN where they do not apply."""
    import pandas

    return pandas.DataFrame(
        _flat_row(_columns(data, row), row, data.readings_of(row)) for row in data.main_rows
    )


def runs_frame(data: AnyResults) -> "pandas.DataFrame":
    """Make a row for each condition, reading, seed and order."""
    import pandas

    return pandas.DataFrame(
        {key: value for key, value in _columns(data, row).items() if key in _NAMING} | score._asdict()
        for row in data.rows
        for score in row.pass_scores
    )


def _columns(data: AnyResults, row: Row) -> dict[str, Any]:
    """Return the row's single values, without those that only another experiment has."""
    others = _NO_COLUMN | (_ONLY_AMPLIFY if row.setting else _ONLY_DECOMPOSE)
    if not isinstance(data, StudyResults):
        about = {"model": data.model_label, "task": data.task.name}
        return about | row.model_dump(exclude=others | {"gap_closed"})
    where = row.model_dump(include={"model", "task", "experiment", "kind"})
    return where | row.model_dump(exclude=others if row.setting else others - {"shots"} | _NOT_POOLED)


def _flat_row(flat: dict[str, Any], row: Row, readings: Sequence[Row]) -> dict[str, Any]:
    """Add the intervals and the figures that lie within others, with the same columns for every kind of task."""
    intervals = {"accuracy": row.interval, "gain": row.gain_interval}
    intervals |= {key: (row.factor_intervals or {}).get(key) for key in FACTOR_NAMES}
    lead = row.versus_vote
    flat["versus_vote"] = lead.gain if lead else None
    intervals |= {"vote": row.vote_interval, "versus_vote": lead.gain_interval if lead else None}
    if not row.setting:  # a row of amplify has its other readings beside it
        for reading in AMPLIFY_READINGS[1:]:
            read = next((each for each in readings if each.reading == reading), None)
            flat[reading], intervals[reading] = (read.accuracy, read.interval) if read else (None, None)
        versus, is_chosen = row.versus_baseline, row.training_accuracy is not None
        flat["chosen_reading"] = in_chosen_reading(readings).reading if is_chosen else None
        flat["strongest_baseline"] = versus.name if versus else None
        flat["versus_baseline"] = versus.gain if versus else None
        intervals["versus_baseline"] = versus.gain_interval if versus else None
    for key, limits in intervals.items():
        flat[f"{key}_low"], flat[f"{key}_high"] = limits or (None, None)
    flat |= {key: (row.transitions or {}).get(key) for key in TRANSITIONS}
    return {key: float("nan") if value is None else value for key, value in flat.items()}


def notebook_html(data: AnyResults) -> str:
    if isinstance(data, StudyResults):
        return f"<pre>{escape(results_text(data))}</pre>"
    return render(
        "notebook.html",
        finding=finding(data),
        tables=summary_tables(data),
        facts=facts(data),
        notes=notes(data),
    )
