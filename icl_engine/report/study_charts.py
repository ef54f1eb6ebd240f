"""A study's sweep over the number of demonstrations."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial

from matplotlib.axes import Axes

from icl_engine.report.canvas import PALETTE, Chart, chart, legend
from icl_engine.report.figures import METRIC_NAMES, grouped
from icl_engine.results.study import AmplifyTaskRow, DecomposeMean, StudyResults

Point = AmplifyTaskRow | DecomposeMean


def shot_charts(data: StudyResults) -> Iterator[Chart]:
    """As the papers draw it: masks for each task, and demonstrations over all tasks."""
    rows: list[Point] = [x for x in data.results if isinstance(x, AmplifyTaskRow) and x.row != "random"]
    rows += [x for x in data.summary if isinstance(x, DecomposeMean)]
    for (task, metric), members in grouped(rows, lambda row: (_subject(row), row.metric)).items():
        series = grouped((row for row in members if row.shots), lambda row: (_without_shots(row), row.model))
        if lines := {key: line for key, line in series.items() if len(line) > 1}:
            title = f"By the number of demonstrations, with 95% intervals: {task}."
            yield chart(
                f"shots-{task}-{metric}", title, (3.6, 2.2), partial(_draw, lines, METRIC_NAMES[metric])
            )


def _subject(row: Point) -> str:
    return row.task if isinstance(row, AmplifyTaskRow) else "the mean over tasks"


def _without_shots(row: Point) -> str:
    return row.marked_name.replace(f" {row.shots}-shot", "").replace(f" k={row.shots}", "")


def _draw(lines: Mapping[tuple[str, str], Sequence[Point]], metric: str, axes: Axes) -> None:
    several, entries = len({model for _, model in lines}) > 1, {}
    for number, ((name, model), rows) in enumerate(lines.items()):
        rows = sorted(rows, key=lambda row: row.shots)
        shots, colour = [row.shots for row in rows], PALETTE[number % len(PALETTE)]
        low, high = ([100 * row.interval[side] for row in rows] for side in (0, 1))
        axes.fill_between(shots, low, high, color=colour, alpha=0.12, lw=0)
        values, marker = [100 * row.accuracy for row in rows], "os^Dv"[number // len(PALETTE) % 5]
        (line,) = axes.plot(shots, values, marker=marker, color=colour, ms=4)
        entries[f"{name}, {model}" if several else name] = line
        axes.set_xticks(shots)
    axes.set(xlabel="Demonstrations", ylabel=f"{metric} (%)")
    legend(axes, entries, 1 if several else 2)
