"""A study's sweep over the number of demonstrations."""

from collections.abc import Iterator
from functools import partial

from matplotlib.axes import Axes

from icl_engine.report.canvas import PALETTE, Chart, chart, legend
from icl_engine.report.figures import METRIC_NAMES, Data, Row, condition_name
from icl_engine.report.study_tables import grouped


def shot_charts(data: Data) -> Iterator[Chart]:
    """As the papers draw it: masks for each task, and demonstrations over all tasks."""
    masked = [row for row in data["results"] if row["experiment"] == "amplify" and row["row"] != "random"]
    means = [
        row | {"task": "the mean over tasks"} for row in data["summary"] if row["experiment"] != "amplify"
    ]
    for (task, metric), rows in grouped(masked + means, "task", "metric").items():
        named = (row | {"line": _without_shots(row)} for row in rows if row["shots"])
        lines = {key: line for key, line in grouped(named, "line", "model").items() if len(line) > 1}
        if lines:
            title = f"By the number of demonstrations, with 95% intervals: {task}."
            yield chart(
                f"shots-{task}-{metric}", title, (3.6, 2.2), partial(_draw, lines, METRIC_NAMES[metric])
            )


def _without_shots(row: Row) -> str:
    return condition_name(row).replace(f" {row['shots']}-shot", "").replace(f" k={row['shots']}", "")


def _draw(lines: dict[tuple, list[Row]], metric: str, axes: Axes) -> None:
    several, entries = len({model for _, model in lines}) > 1, {}
    for number, ((name, model), rows) in enumerate(lines.items()):
        rows = sorted(rows, key=lambda row: row["shots"])
        shots, colour = [row["shots"] for row in rows], PALETTE[number % len(PALETTE)]
        low, high = ([100 * row["interval"][side] for row in rows] for side in (0, 1))
        axes.fill_between(shots, low, high, color=colour, alpha=0.12, lw=0)
        values, marker = [100 * row["accuracy"] for row in rows], "os^Dv"[number // len(PALETTE) % 5]
        (entries[name + f", {model}" * several],) = axes.plot(
            shots, values, marker=marker, color=colour, ms=4
        )
        axes.set_xticks(shots)
    axes.set(xlabel="Demonstrations", ylabel=f"{metric} (%)")
    legend(axes, entries, 1 if several else 2)
