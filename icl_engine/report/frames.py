"""Results for pandas and for notebooks."""

from collections.abc import Sequence
from html import escape
from typing import TYPE_CHECKING, Any

from icl_engine.choices import READINGS
from icl_engine.report.figures import FACTOR_NAMES, TRANSITIONS
from icl_engine.report.finding import finding
from icl_engine.report.tables import facts, notes, summary_tables
from icl_engine.report.templates import render
from icl_engine.report.terminal import results_text
from icl_engine.results.folder import AnyResults
from icl_engine.results.run import AmplifyResults, DecomposeRow, ReadRow, Rivalry, Row, RunScore
from icl_engine.results.study import StudyResults

if TYPE_CHECKING:
    import pandas

_NOT_ONE_VALUE = {
    *("interval", "gain_interval", "factor_intervals", "transitions", "flow", "groups"),
    *(
        "seeds",
        "seed_accuracies",
        "order_accuracies",
        "versus_random",
        "versus_baseline",
        "readings",
        "training_accuracy",
    ),
}
_NAMING = {
    *(
        "model",
        "task",
        "experiment",
        "condition",
        "reading",
        "n",
        "method",
        "setting",
        "demos",
        "shots",
        "style",
    ),
    *("placement", "template", "label_words", "mask"),
}


def results_frame(data: AnyResults) -> "pandas.DataFrame":
    """One row for each condition, the baseline first. Figures are fractions, and NaN where they do not apply."""
    import pandas

    if isinstance(data, StudyResults):
        return pandas.DataFrame(_flat_row(row, getattr(row, "versus_baseline", None)) for row in data.results)
    rivalries = {"amplified": data.versus_baseline} if isinstance(data, AmplifyResults) else {}
    return pandas.DataFrame(
        {"model": data.model, "task": data.task.name} | _flat_row(row, rivalries.get(row.condition))
        for row in data.conditions
    )


def runs_frame(data: AnyResults) -> "pandas.DataFrame":
    """One row for each condition, reading, seed and order. In `amplify`, `seed` counts the seeds or draws from 0."""
    import pandas

    lines = []
    where = {} if isinstance(data, StudyResults) else {"model": data.model, "task": data.task.name}
    wholes: Sequence[Row] = data.results if isinstance(data, StudyResults) else data.conditions
    for row in (each for x in wholes for each in (x.each_reading if isinstance(x, ReadRow) else [x])):
        named = where | {key: value for key, value in row if key in _NAMING}
        scores = [RunScore(number, 0, score) for number, score in enumerate(row.seed_accuracies or ())]
        lines += [named | x._asdict() for x in (row.run_scores if isinstance(row, DecomposeRow) else scores)]
    return pandas.DataFrame(lines)


def _flat_row(row: Row, rivalry: Rivalry | None) -> dict[str, Any]:
    """One value in each column, and the same columns for every kind of task."""
    flat = row.model_dump(exclude=_NOT_ONE_VALUE)
    intervals = {"accuracy": row.interval, "gain": row.gain_interval}
    intervals |= {key: (row.factor_intervals or {}).get(key) for key in FACTOR_NAMES}
    if isinstance(row, ReadRow):
        for reading in READINGS[1:]:
            read = (row.readings or {}).get(reading)
            flat[reading], intervals[reading] = (read.accuracy, read.interval) if read else (None, None)
        flat["chosen_reading"] = row.chosen_reading if row.training_accuracy else None
        flat["strongest_baseline"], flat["versus_baseline"] = (
            (rivalry.name, rivalry.gain) if rivalry else (None, None)
        )
        intervals["versus_baseline"] = rivalry.gain_interval if rivalry else None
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
