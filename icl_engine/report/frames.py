"""Results for pandas and for notebooks."""

from collections.abc import Sequence
from html import escape
from typing import TYPE_CHECKING, Any

from icl_engine.choices import READINGS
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

_NOT_ONE_VALUE = {"interval", "gain_interval", "factor_intervals", "transitions", "flow", "groups", "seeds"}
_NOT_ONE_VALUE |= {
    "seed_accuracies",
    "order_accuracies",
    "versus_random",
    "versus_baseline",
    "training_accuracy",
}
_DESIGN = {"setting", "demos", "shots", "style", "placement", "template", "label_words", "mask"}
_NAMING = {"model", "task", "experiment", "condition", "reading", "n", "method", *_DESIGN}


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
    others = (
        {"labels_used", "gap_closed", "row", "method"}
        if row.setting
        else {*_DESIGN, "orders", "uses_gold_label"}
    )
    if not isinstance(data, StudyResults):
        own = row.model_dump(exclude=_NOT_ONE_VALUE | others | {"gap_closed"})
        return {"model": data.model, "task": data.task.name} | own
    others = (
        others if row.setting else others - {"shots"} | {"labels_used", "prompt_tokens", "completion_tokens"}
    )
    where = row.model_dump(include={"model", "task", "experiment", "kind"})
    return where | row.model_dump(exclude=_NOT_ONE_VALUE | others)


def _flat_row(flat: dict[str, Any], row: Row, readings: Sequence[Row]) -> dict[str, Any]:
    """Add the intervals and the figures that lie within others, with the same columns for every kind of task."""
    intervals = {"accuracy": row.interval, "gain": row.gain_interval}
    intervals |= {key: (row.factor_intervals or {}).get(key) for key in FACTOR_NAMES}
    if not row.setting:  # a row of amplify has its other readings beside it
        for reading in READINGS[1:]:
            read = next((each for each in readings if each.reading == reading), None)
            flat[reading], intervals[reading] = (read.accuracy, read.interval) if read else (None, None)
        flat["chosen_reading"] = (
            None if row.training_accuracy is None else in_chosen_reading(readings).reading
        )
        versus = row.versus_baseline
        flat["strongest_baseline"], flat["versus_baseline"] = (
            (versus.name, versus.gain) if versus else (None, None)
        )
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
