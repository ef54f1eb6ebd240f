"""A study's figures: for each task with its seeds averaged, over the tasks, and a paper's."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import Any

from icl_engine.analysis.decomposition import FACTORS
from icl_engine.analysis.summary import summarise
from icl_engine.studies.amplification import ROWS, Amplification
from icl_engine.studies.results import Results
from icl_engine.studies.study_file import Paper

Row = dict[str, Any]


def amplify_rows(finished: Iterable[tuple[Amplification, Results]]) -> list[Row]:
    """Of one model and task."""
    responses: dict[str, dict[int, list[str]]] = defaultdict(dict)  # by condition and seed
    about: dict[str, Row] = {}
    for run, results in finished:
        method, shots = run.options.method, run.options.shots
        names = ("zero-shot", f"few-shot k={shots}", f"{method} k={shots}", f"{method} k={shots} control")
        for role, name in zip(ROWS, names, strict=True):
            responses[name][run.options.seed] = [
                r["response"] for r in results.responses if r["condition"] == role
            ]
            about[name] = {
                "row": role,
                "method": method if role in ("amplified", "random") else None,
                "shots": 0 if role == "zero-shot" else shots,
            }

    def summary(name: str, baseline: str) -> Row:
        after, before = (list(responses[each].values()) for each in (name, baseline))
        return summarise(run.task, run.test, after, before, strict=True)

    rows = []
    for name, described in about.items():
        row = {"experiment": "amplify", "kind": run.task.kind, "condition": name, **described}
        row |= {"seeds": list(responses[name]), **summary(name, "zero-shot"), "versus_random": None}
        if row["row"] == "amplified":
            versus = summary(name, f"{name} control")
            row["versus_random"] = {key: versus[key] for key in ("gain", "gain_interval")}
        rows.append(row)
    return _with_gap_closed(rows)


def _with_gap_closed(rows: list[Row]) -> list[Row]:
    """A mask's gain as a share of few-shot's, where few-shot has one."""
    gaps = {row["shots"]: row["gain"] for row in rows if row["row"] == "few-shot"}
    for row in rows:
        defined = row["method"] and gaps[row["shots"]] > 1e-12
        row["gap_closed"] = row["gain"] / gaps[row["shots"]] if defined else None
    return rows


def decompose_rows(results: Results) -> list[Row]:
    rows = {row["condition"]: row for row in (results["baseline"], *results["results"])}
    return [{"experiment": "decompose", "kind": results["task"]["kind"], **row} for row in rows.values()]


def summary_rows(rows: Sequence[Row]) -> list[Row]:
    """Means over tasks, each counting alike. Tasks with different metrics are never averaged together."""
    groups: dict[tuple[str, str, str], dict[str, list[Row]]] = defaultdict(lambda: defaultdict(list))
    for row in rows:
        if row["gain"] is not None:  # else every response is missing
            groups[row["model"], row["experiment"], row["metric"]][row["condition"]].append(row)
    summary = []
    for (_, experiment, _), conditions in groups.items():
        means = [_mean_row(members) for members in conditions.values()]
        summary += _with_gap_closed(means) if experiment == "amplify" else means
    return summary


def _mean_row(rows: Sequence[Row]) -> Row:
    shared = ("model", "experiment", "metric", "condition", "row", "method", "shots", "uses_gold_label")
    mean = {key: rows[0][key] for key in shared if key in rows[0]}
    mean |= {"tasks": [row["task"] for row in rows], "n": sum(row["n"] for row in rows)}
    mean["factor_tasks"] = [row["task"] for row in rows if row["format"] is not None]
    for key in ("accuracy", "gain", *FACTORS, "indistinguishable", "isif", "new_isif"):
        values = [row[key] for row in rows if row[key] is not None]
        mean[key] = fmean(values) if values else None
    moved = [row["transitions"] for row in rows if row["transitions"]]
    mean["transitions"] = {key: fmean(each[key] for each in moved) for key in moved[0]} if moved else None
    for key, limits in (("accuracy", "interval"), ("gain", "gain_interval")):
        # Tasks are independent samples, so the distances to their limits add in quadrature.
        mean[limits] = [
            mean[key] + sign * math.hypot(*(row[limits][side] - row[key] for row in rows)) / len(rows)
            for side, sign in enumerate((-1, 1))
        ]
    if mean["experiment"] == "amplify":
        mean["total_diff"] = math.fsum(row["gain"] for row in rows)
        mean["total_diff_interval"] = [limit * len(rows) for limit in mean["gain_interval"]]
    return mean


def paper_figures(paper: Paper | None) -> Row | None:
    if not paper:
        return None
    figures = [
        {"source": table.source, "measure": table.measure, "model": model, "condition": condition}
        | {"column": column, "value": round(value / 100, 8)}
        for table in paper.tables
        for model, conditions in table.percent.items()
        for condition, values in conditions.items()
        for column, value in zip(table.columns, values, strict=True)
        if value is not None
    ]
    return {"title": paper.title, "note": paper.note, "figures": figures}
