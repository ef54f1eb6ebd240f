"""Sweeps over the number of demonstrations: the score and the three factors, of runs and of a study."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from icl_engine.report.charts.canvas import FACTOR_COLOURS, INK, PALETTE, Chart, chart, legend
from icl_engine.report.figures import FACTOR_NAMES, METRIC_NAMES, capitalised, factor_unit, grouped
from icl_engine.report.runs import Run
from icl_engine.results.row import Row
from icl_engine.results.run import RunResults
from icl_engine.results.study import StudyResults, TaskRow
from icl_engine.scoring.intervals import Interval, mean_of_tasks

_SIZE = (3.6, 2.2)  # inches


class _Point(NamedTuple):
    shots: int
    value: float
    interval: Interval


Sweep = Mapping[int, Sequence[Row]]  # by shots: one row, or one for each task


def run_charts(runs: Sequence[Run]) -> list[Chart]:
    """Chart the sweeps. A line joins conditions that differ in shots alone, in one run or across several."""
    found: dict[tuple[str, int], dict[int, list[Row]]] = {}  # by name, and the first run that is alike
    designs = [_design(run) for run in runs]
    for run, design in zip(runs, designs, strict=True):
        for name, shots, row in _swept(run.data):
            if shots and row.interval:
                found.setdefault((name, designs.index(design)), {})[shots] = [row]
    found = {key: sweep for key, sweep in found.items() if len(sweep) > 1}
    are_alike = len({first for _, first in found}) == 1
    sweeps = {
        name if are_alike else f"{name}, as in {runs[first].name}": sweep
        for (name, first), sweep in found.items()
    }
    # Each line is drawn against the baseline of its own reading and form.
    measured_from = dict.fromkeys(row.baseline_name for sweep in sweeps.values() for (row,) in sweep.values())
    baselines = list(map(runs[0].data.row, measured_from)) if len(runs) == 1 else []
    return list(_charts(sweeps, "", baselines))


def _design(run: Run) -> tuple[object, ...]:
    """Return all that a run's figures depend on, besides what its conditions are named after."""
    named = ("settings", "demos", "shots", "styles", "reading", "baseline")
    config = {key: value for key, value in run.data.config.items() if key not in named}
    return run.data.model, run.data.task, config, run.test_set


def _swept(data: RunResults) -> list[tuple[str, int, Row]]:
    """List each row that a number of shots bears on, with its name without that number, and the number."""
    if data.is_amplify:
        return [(name, data.config["shots"], data.row(name)) for name in ("few-shot", "amplified")]
    return [(_without_shots(row, row.shots), row.shots, row) for row in data.model_rows]


def _without_shots(row: Row, shots: int) -> str:
    return row.marked_name.replace(f" {shots}-shot", "").replace(f" k={shots}", "")


def study_charts(data: StudyResults) -> Iterator[Chart]:
    """Chart a study as the papers do: masks for each task, and demonstrations over the tasks that all points have."""
    rows = [row for row in data.main_rows if row.shots and row.gain is not None and row.row != "random"]
    several = len({row.model for row in rows}) > 1
    for (subject, _), members in grouped(rows, lambda row: (_subject(row), row.metric)).items():
        lines = grouped(members, lambda x: _without_shots(x, x.shots) + (f", {x.model}" if several else ""))
        # A mean over other tasks would pass for an effect of the shots.
        points = [
            {row.task for row in point} for point in grouped(members, lambda x: (x.model, x.name)).values()
        ]
        shared = set.intersection(*points)
        sweeps = {
            name: grouped((x for x in line if x.task in shared), lambda x: x.shots)
            for name, line in lines.items()
        }
        yield from _charts({name: sweep for name, sweep in sweeps.items() if len(sweep) > 1}, subject)


def _subject(row: TaskRow) -> str:
    return row.task if row.experiment == "amplify" else "the mean over tasks"


def _charts(sweeps: Mapping[str, Sweep], subject: str, baselines: Sequence[Row] = ()) -> Iterator[Chart]:
    if sweeps:
        yield _score_chart(sweeps, subject, baselines)
    for name, sweep in sweeps.items():
        rows = [row for some in sweep.values() for row in some if row.factor_intervals]
        if rows and rows[0].reading == "free":  # under a ranking, all of a gain is discrimination
            yield _factor_chart(name, sweep, subject, rows[0])


def _score_chart(sweeps: Mapping[str, Sweep], subject: str, baselines: Sequence[Row]) -> Chart:
    rows = [row for sweep in sweeps.values() for some in sweep.values() for row in some]
    metric = " or ".join(dict.fromkeys(capitalised(METRIC_NAMES[row.metric]) for row in rows))
    lines = {
        name: [_Point(k, *mean_of_tasks((x.accuracy, x.interval) for x in some)) for k, some in sweep.items()]
        for name, sweep in sweeps.items()
    }

    def draw(axes: Axes) -> None:
        entries = _draw_lines(axes, lines, PALETTE, f"{metric} (%)")
        measured_from = [next(iter(sweep.values()))[0].baseline_name for sweep in sweeps.values()]
        for row in (row for row in baselines if row.accuracy is not None):
            colour = PALETTE[measured_from.index(row.name) % len(PALETTE)] if len(baselines) > 1 else INK
            entries[row.name] = axes.axhline(100 * (row.accuracy or 0), color=colour, ls=":", lw=1.2)
        legend(axes, entries, 2 if max(map(len, entries)) < 25 else 1)

    title = f"{metric} by the number of demonstrations, with 95% intervals{_on(subject)}."
    return chart(f"shots-{subject}-{metric}" if subject else "shots", title, _SIZE, draw)


def _factor_chart(name: str, sweep: Sweep, subject: str, first: Row) -> Chart:
    def points(key: str) -> Iterator[_Point]:
        for shots, rows in sweep.items():
            if figures := [(getattr(x, key), x.factor_intervals[key]) for x in rows if x.factor_intervals]:
                yield _Point(shots, *mean_of_tasks(figures))

    def draw(axes: Axes) -> None:
        lines = {factor: list(points(key)) for key, factor in FACTOR_NAMES.items()}
        axes.axhline(0, color=INK, lw=0.8)
        legend(axes, _draw_lines(axes, lines, FACTOR_COLOURS, capitalised(factor_unit(first.metric))), 3)

    title = f"The three factors of {name} by the number of demonstrations, with 95% intervals{_on(subject)}."
    return chart(f"shot-factors-{subject}-{name}", title, _SIZE, draw)


def _on(subject: str) -> str:
    return f": {subject}" if subject else ""


def _draw_lines(
    axes: Axes, lines: Mapping[str, Sequence[_Point]], colours: Sequence[str], unit: str
) -> dict[str, object]:
    entries: dict[str, object] = {}
    for number, (name, line) in enumerate(lines.items()):
        points, colour = sorted(line), colours[number % len(colours)]
        shots, marker = [point.shots for point in points], "os^Dv"[number % 5]
        low, high = ([100 * point.interval[side] for point in points] for side in (0, 1))
        axes.fill_between(shots, low, high, color=colour, alpha=0.12, lw=0)
        (entries[name],) = axes.plot(
            shots, [100 * x.value for x in points], marker=marker, color=colour, ms=4
        )
    axes.set(xlabel="Demonstrations in the prompt", ylabel=unit)
    axes.set_xticks(sorted({point.shots for line in lines.values() for point in line}))
    axes.yaxis.set_major_locator(MaxNLocator(5))
    return entries
