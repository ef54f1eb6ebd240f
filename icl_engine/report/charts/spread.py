"""How far a condition's score moves with the order of its demonstrations, the seed and the template."""

import numpy as np
from matplotlib.axes import Axes

from icl_engine.report.charts.canvas import INK, PALETTE, Chart, chart, legend, name_rows
from icl_engine.report.figures import metric_name
from icl_engine.results.run import RunResults

_MOST_NAMED = len(PALETTE)  # seeds


def spread_chart(data: RunResults) -> list[Chart]:
    if data.is_amplify or all(row.passes == 1 for row in data.model_rows):
        return []
    rows = [row for row in data.model_rows if row.pass_scores]
    seeds = list(dict.fromkeys(seed for row in rows for seed in row.seeds))

    def draw(axes: Axes) -> None:
        entries: dict[str, object] = {}
        for number, (seed, shift) in enumerate(
            zip(seeds, np.linspace(-0.3, 0.3, len(seeds) + 2)[1:], strict=False)
        ):
            dots = [
                (100 * x.accuracy, at + shift)
                for at, row in enumerate(rows)
                for x in row.pass_scores
                if x.seed == seed
            ]
            colour = PALETTE[number] if len(seeds) <= _MOST_NAMED else PALETTE[0]
            name = f"Seed {seed}" if 1 < len(seeds) <= _MOST_NAMED else "One run"
            (entries[name],) = axes.plot(*np.reshape(dots, (-1, 2)).T, "o", color=colour, ms=4.5, alpha=0.7)
        means = [100 * (row.accuracy or 0) for row in rows]
        (entries["Mean"],) = axes.plot(means, range(len(rows)), "|", color=INK, ms=16, mew=1.5)
        name_rows(axes, range(len(rows)), [row.marked_name for row in rows])
        axes.set(ylim=(len(rows) - 0.5, -0.5), xlabel=f"{metric_name(data, capital=True)} (%)")
        axes.tick_params(axis="y", length=0)
        legend(axes, entries, 7)

    title = "The score of each single run: one seed, and one order of its demonstrations."
    return [chart("spread", title, (5.6, 0.42 * len(rows)), draw)] if rows else []
