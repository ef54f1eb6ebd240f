"""Charts of a study's means over tasks: each condition's score, and its three factors."""

from collections.abc import Iterator, Sequence

from matplotlib.axes import Axes

from icl_engine.report.charts.canvas import BLUE, FAINT, INK, MUTED, Chart, chart, name_rows
from icl_engine.report.charts.conditions import BAR, WIDTH, levels, stacked_factors
from icl_engine.report.figures import METRIC_NAMES, counted, grouped
from icl_engine.results.study import MeanRow, StudyResults


def mean_charts(data: StudyResults) -> Iterator[Chart]:
    """Yield the charts of each model and experiment. Bars stand together only if they are means over the same tasks."""
    groups = grouped(data.summary, lambda x: (x.model, x.experiment, x.metric, tuple(x.tasks)))
    for (model, experiment, metric, tasks), rows in groups.items():
        name = f"{experiment} {model.rpartition('/')[2]}"
        yield _score_chart(f"mean {name}", rows, f" on {model}, over {counted(len(tasks), 'task')}")
        split = [row for row in rows if not row.is_baseline and row.factor_tasks]
        for (own, baseline), alike in grouped(
            split, lambda x: (len(x.factor_tasks), x.measured_from)
        ).items():
            of = f" on {model}, as means over {counted(own, 'task')}"
            yield stacked_factors(f"factors {name}", alike, metric == "f1", baseline, of)


def _score_chart(name: str, rows: Sequence[MeanRow], of: str) -> Chart:
    places, metric = range(len(rows)), f"Mean {METRIC_NAMES[rows[0].metric]}"

    def draw(axes: Axes) -> None:
        values, errors = levels(rows)
        colours = [MUTED if row.is_baseline or row.row == "random" else BLUE for row in rows]
        axes.barh(
            places, values, 0.72, color=colours, xerr=errors, ecolor=INK, capsize=2.5, error_kw={"lw": 1}
        )
        name_rows(axes, places, [row.marked_name for row in rows])
        axes.grid(axis="x", color=FAINT)
        axes.set(ylim=(len(rows) - 0.4, -0.6), xlabel=f"{metric} (%)", axisbelow=True)
        axes.set_xlim(left=0)
        axes.tick_params(axis="y", length=0)

    return chart(name, f"{metric}{of}, with its 95% interval.", (WIDTH, BAR * (len(rows) + 0.2)), draw)
