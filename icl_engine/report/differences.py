"""Several runs side by side, paired wherever they answered the same examples."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from icl_engine.analysis.intervals import difference_interval
from icl_engine.report.figures import condition_name, leading_row, metric_name, percent, rows_of
from icl_engine.report.runs import Run
from icl_engine.report.tables import Table


def side_by_side(runs: Sequence[Run]) -> Table:
    cells = [
        {condition_name(row): percent(row["accuracy"], row["interval"]) for row in rows_of(run.data)}
        for run in runs
    ]
    conditions = dict.fromkeys(condition for each in cells for condition in each)
    rows = [
        ["Task", *(run.data["task"]["name"] for run in runs)],
        ["Model", *(run.data["model"] for run in runs)],
        ["Metric", *(metric_name(run.data) for run in runs)],
        *([condition, *(each.get(condition, percent(None)) for each in cells)] for condition in conditions),
    ]
    return Table("Each run's scores (%), with 95% intervals", ["", *(run.name for run in runs)], rows)


def paired_differences(runs: Sequence[Run]) -> list[dict[str, Any]]:
    """Each later run against the first that it can be paired with, or else the reason why there is none."""
    found = []
    for index, run in enumerate(runs[1:], 1):
        first = min(runs[:index], key=lambda x: (_obstacle(x, run) is not None, x.test_set != run.test_set))
        obstacle = _obstacle(first, run)
        found.append(
            {
                "run": run.name,
                "against": first.name,
                "measure": _measure(run),
                "not_paired": obstacle,
                "differences": [] if obstacle else [_difference(first, run, *x) for x in _pairs(first, run)],
            }
        )
    return found


def _obstacle(first: Run, second: Run) -> str | None:
    if first.test_set != second.test_set:
        return "they were not tested on the same examples"
    if any(first.data["task"][key] != second.data["task"][key] for key in ("kind", "metric")):
        return "their tasks are scored differently"
    if first.data["kind"] != second.data["kind"] and first.data["task"]["kind"] == "labels":
        return "amplify counts only exact matches, and decompose finds the label anywhere in a response"
    return None


def _measure(run: Run) -> str:
    """F1 and BLEU of a whole test set are no means of the examples' scores, which are all that is stored."""
    name = metric_name(run.data)
    return (
        f"the mean of each example's own {name}" if run.data["task"]["metric"] in ("f1", "bleu-2") else name
    )


def _pairs(first: Run, second: Run) -> list[tuple[str, str]]:
    """The conditions that both have, and the two that their findings are about."""
    shared = [(name, name) for name in second.responses if name in first.responses]
    leading = leading_row(first.data)["condition"], leading_row(second.data)["condition"]
    return shared if leading[0] in second.responses and leading[1] in first.responses else [*shared, leading]


def _difference(first: Run, second: Run, against: str, condition: str) -> dict[str, Any]:
    changes = _scores(second, condition) - _scores(first, against)
    changes = changes[~np.isnan(changes)]
    return {
        "condition": condition,
        "against": against,
        "n": len(changes),
        "difference": float(changes.mean()) if len(changes) else None,
        "interval": list(difference_interval(changes)) if len(changes) else None,
    }


def _scores(run: Run, condition: str) -> np.ndarray:
    """Each example's mean over seeds; NaN where a response is missing."""
    scores = [[response.score for response in each] for each in run.responses[condition].values()]
    return np.array(scores, float).mean(axis=0)[run.order]
