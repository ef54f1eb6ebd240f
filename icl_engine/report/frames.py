"""Results for pandas and for notebooks."""

from html import escape
from typing import TYPE_CHECKING, Any

from icl_engine.report.figures import FACTOR_NAMES, Data, Row, rows_of
from icl_engine.report.finding import finding
from icl_engine.report.tables import facts, notes, summary_tables
from icl_engine.report.templates import render

if TYPE_CHECKING:
    import pandas


def results_frame(data: Data) -> "pandas.DataFrame":
    """One row for each condition, zero-shot first. Figures are fractions, and NaN where they do not apply."""
    if data["kind"] == "study":
        from icl_engine.report.study import study_frame

        return study_frame(data)
    import pandas

    run = {"model": data["model"], "task": data["task"]["name"]}
    return pandas.DataFrame([run | flat_row(row) for row in rows_of(data)])


def flat_row(row: Row) -> dict[str, Any]:
    """One value in each column, and the same columns for every kind of task."""
    nested = ("interval", "gain_interval", "factor_intervals", "transitions", "flow", "groups")
    flat = {key: value for key, value in row.items() if key not in (*nested, "seeds", "seed_accuracies")}
    intervals = {"accuracy": row["interval"], "gain": row["gain_interval"]}
    intervals |= {key: (row["factor_intervals"] or {}).get(key) for key in FACTOR_NAMES}
    for key, limits in intervals.items():
        flat[f"{key}_low"], flat[f"{key}_high"] = limits or (None, None)
    flat |= {key: (row["transitions"] or {}).get(key) for key in ("r2r", "w2w", "w2r", "r2w")}
    return {key: float("nan") if value is None else value for key, value in flat.items()}


def notebook_html(data: Data) -> str:
    if data["kind"] == "study":
        from icl_engine.report.study import study_text

        return f"<pre>{escape(study_text(data))}</pre>"
    return render(
        "notebook.html",
        finding=finding(data),
        tables=summary_tables(data),
        facts=facts(data),
        notes=notes(data),
    )
