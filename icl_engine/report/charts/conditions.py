"""Charts of the conditions: their accuracy, readings, factors, flow and spread."""

from collections.abc import Collection, Sequence

import numpy as np
from matplotlib.axes import Axes

from icl_engine.report.charts.canvas import (
    BLUE,
    FACTOR_COLOURS,
    FAINT,
    GREEN,
    GREY,
    INK,
    MUTED,
    ORANGE,
    PALETTE,
    Chart,
    chart,
    label,
    legend,
    name_rows,
)
from icl_engine.report.figures import (
    FACTOR_NAMES,
    compared,
    leading_row,
    listed_rows,
    metric_name,
    percent,
    strongest_baseline,
)
from icl_engine.report.runs import Run
from icl_engine.results.row import Row
from icl_engine.results.run import RunResults
from icl_engine.results.study import MeanRow

_MOST_FLOWS = 2  # charts; the table beneath them has the flow of every condition
_MOST_SEEDS = len(PALETTE)  # with more seeds than colours, the legend names none
_CATEGORY_COLOURS = {"isif": GREEN, "isoof": ORANGE, "ifoos": ORANGE, "oos": GREY, "oof": GREY}
WIDTH, BAR = 5.6, 0.32  # inches


def accuracy_chart(runs: Sequence[Run], named: Collection[tuple[str, str]] = ()) -> list[Chart]:
    """Draw a bar for each condition of each run. The runs' bars stand together under each condition.

    `named` has the run and the row of whatever else a finding names, which gets a bar too.
    """
    bars = [(row, number) for number, run in enumerate(runs) for row in _charted(run, named)]
    conditions = list(dict.fromkeys(row.marked_name for row, _ in bars))
    bars.sort(key=lambda bar: conditions.index(bar[0].marked_name))
    gap, data = 0.5 if len(runs) > 1 else 0, runs[0].data
    places = np.array([i + gap * conditions.index(row.marked_name) for i, (row, _) in enumerate(bars)])
    rows, strongest = [row for row, _ in bars], strongest_baseline(data)
    metric = " or ".join(dict.fromkeys(metric_name(run.data, capital=True) for run in runs))

    def draw(axes: Axes) -> None:
        colours = [PALETTE[number % len(PALETTE)] for _, number in bars]
        if len(runs) == 1:
            colours = [
                BLUE if row is leading_row(data) else ORANGE if row is strongest else MUTED for row in rows
            ]
        values, errors = levels(rows)
        drawn = axes.barh(
            places, values, 0.72, color=colours, xerr=errors, ecolor=INK, capsize=2.5, error_kw={"lw": 1}
        )
        for bar, (_, number) in zip(drawn, bars, strict=True):
            bar.set_hatch(("", "///", "...", "xx")[number // len(PALETTE) % 4])
        highest = max((values + errors[1]).max(), 100 * (data.majority or 0), 1)
        limit = 100 if highest > 50 else 1.1 * highest
        axes.grid(axis="x", color=FAINT)
        axes.set_axisbelow(True)
        for place, row in zip(places, rows, strict=True):
            axes.text(1.015 * limit, place, percent(row.accuracy), va="center")
        middles = [places[[row.marked_name == name for row in rows]].mean() for name in conditions]
        name_rows(axes, middles, conditions)
        axes.set(xlim=(0, limit), ylim=(places[-1] + 0.6, -0.6), xlabel=f"{metric} (%)")
        axes.tick_params(axis="y", length=0)
        if len(runs) > 1:
            handles = {number: bar for (_, number), bar in zip(bars, drawn, strict=True)}
            legend(axes, {runs[number].name: handles[number] for number in sorted(handles)}, 2)
            return
        entries: dict[str, object] = {}
        if strongest in rows:
            entries["Strongest baseline"] = drawn[rows.index(strongest)]
        if data.majority is not None:
            entries["Always the commonest answer"] = axes.axvline(
                100 * data.majority, color=INK, ls=":", lw=1.2
            )
        if entries:
            legend(axes, entries)

    title = f"{metric} of each condition, with its 95% interval."
    return [chart("accuracy", title, (WIDTH, BAR * (places[-1] + 1.2)), draw)] if bars else []


def _charted(run: Run, named: Collection[tuple[str, str]]) -> list[Row]:
    """Return the rows that get a bar. The commonest answer is a line instead."""
    listed = listed_rows(run.data)
    rows = [row for row in run.data.rows if row in listed or (run.name, row.name) in named]
    return [row for row in rows if row.interval and row.condition != "majority"]


def reading_chart(data: RunResults) -> list[Chart]:
    if len(data.rows) == len(data.main_rows):
        return []
    readings = list(zip(*(data.readings_of(row) for row in data.model_rows), strict=True))
    places, without_model = np.arange(len(data.model_rows)), data.main_rows[len(data.model_rows) :]

    def draw(axes: Axes) -> None:
        entries: dict[str, object] = {}
        for number, (rows, colour, marker) in enumerate(zip(readings, PALETTE, "osD", strict=False)):
            values, errors = levels(rows)
            shift = 0.24 * (number - (len(readings) - 1) / 2)
            drawn = axes.errorbar(
                values, places + shift, xerr=errors, fmt=marker, color=colour, ms=4.5, lw=1, clip_on=False
            )
            entries[rows[0].reading] = drawn[0]
        for row, style in zip(reversed(without_model), (":", "--"), strict=False):
            entries[row.condition] = axes.axvline(100 * (row.accuracy or 0), color=INK, ls=style, lw=1)
        axes.set_yticks(places, [row.condition for row in data.model_rows])
        axes.set(xlim=(0, 100), ylim=(len(places) - 0.5, -0.5), xlabel="Accuracy (%)")
        axes.tick_params(axis="y", length=0, pad=8)
        legend(axes, entries, 5)

    title = "Accuracy in each reading, with its 95% interval, beside the baselines with no language model."
    return [chart("readings", title, (WIDTH, 1.5 * BAR * len(places)), draw)]


def levels(rows: Sequence[Row] | Sequence[MeanRow]) -> tuple[np.ndarray, np.ndarray]:
    """Return the scores in percent, and how far each interval reaches below and above."""
    values = np.array([row.accuracy for row in rows])
    low, high = np.array([row.interval for row in rows]).T
    return 100 * values, 100 * np.clip([values - low, high - values], 0, None)


def factor_chart(data: RunResults) -> list[Chart]:
    rows = [row for row in compared(data) if row.label_space is not None]
    spans = not data.task.scorer.classifies
    return [stacked_factors("factors", rows, spans, data.measured_from)] if rows else []


def stacked_factors(
    name: str, rows: Sequence[Row] | Sequence[MeanRow], spans: bool, baseline: str, of: str = ""
) -> Chart:
    """Draw each row's three factors as one bar. `of` says in the title whose rows they are."""
    places = range(len(rows))

    def draw(axes: Axes) -> None:
        right, left = np.zeros((2, len(rows)))
        entries: dict[str, object] = {}
        for (key, name), colour in zip(FACTOR_NAMES.items(), FACTOR_COLOURS, strict=True):
            values = 100 * np.array([getattr(row, key) for row in rows])
            entries[name] = axes.barh(places, values, 0.66, np.where(values < 0, left, right), color=colour)
            right, left = right + values.clip(min=0), left + values.clip(max=0)
        if not spans:
            (entries["Net gain"],) = axes.plot(right + left, places, "D", color=INK, mec="white", ms=6.5)
        axes.axvline(0, color=INK, lw=0.8)
        name_rows(axes, places, [row.marked_name for row in rows])
        margin = max(1, 0.05 * (right.max() - left.min()))
        axes.set(xlim=(left.min() - margin, right.max() + margin), ylim=(len(rows) - 0.4, -0.6))
        axes.set_xlabel(
            "Faults removed per 100 sentences" if spans else f"Change in accuracy from {baseline} (points)"
        )
        axes.tick_params(axis="y", length=0)
        axes.spines.left.set_visible(False)
        legend(axes, entries)

    title = f"The three factors{of}. Gains stack to the right of 0, and losses to the left."
    return chart(name, title, (WIDTH, BAR * (len(rows) + 0.2)), draw)


def flow_charts(data: RunResults) -> list[Chart]:
    rows = [row for row in compared(data) if row.flow and row.reading == "free"]
    rows.sort(key=lambda row: row is not leading_row(data))
    return [_flow_chart(row) for row in rows[:_MOST_FLOWS]]


def _flow_chart(row: Row) -> Chart:
    assert row.flow
    categories, gap = list(row.flow), 0.12
    shares = np.array([[row.flow[old][new] for new in categories] for old in categories])  # [before, after]

    def draw(axes: Axes) -> None:
        tops = []
        for side, totals in enumerate((shares.sum(1), shares.sum(0))):
            tops.append(np.cumsum(totals + gap) - totals - gap)
            colours = [_CATEGORY_COLOURS[category] for category in categories]
            axes.bar([1.08 * side - 0.04] * len(categories), totals, 0.08, tops[-1], color=colours)
            for category, top, total in zip(categories, tops[-1], totals, strict=True):
                text = f"{category.upper()} {percent(total)}%"
                axes.text(
                    1.22 * side - 0.11, top + total / 2, text, va="center", ha="left" if side else "right"
                )
            axes.text(
                1.08 * side - 0.04,
                -0.08,
                label(row.marked_name if side else row.measured_from, 18),
                ha="center",
                weight="bold",
            )
        x = np.linspace(0, 1, 25)
        for old, new in np.argwhere(shares):
            start, end = tops[0][old] + shares[old, :new].sum(), tops[1][new] + shares[:old, new].sum()
            top = start + (end - start) * x * x * (3 - 2 * x)
            axes.fill_between(
                x, top, top + shares[old, new], color=_CATEGORY_COLOURS[categories[old]], alpha=0.45, lw=0
            )
        axes.set(xlim=(-0.1, 1.1), ylim=(1.02 + 2 * gap, -0.04))
        axes.set_axis_off()

    return chart(f"flow-{row.condition}", f"From {row.measured_from} to {row.condition}.", (1.7, 1.9), draw)


def spread_chart(data: RunResults) -> list[Chart]:
    """Draw how far each condition's score moves with the seed and with the order of its demonstrations."""
    if data.is_amplify or all(row.passes == 1 for row in data.model_rows):
        return []
    rows = [row for row in data.model_rows if row.pass_scores]
    seeds = list(dict.fromkeys(seed for row in rows for seed in row.seeds))

    def draw(axes: Axes) -> None:
        entries: dict[str, object] = {}
        shifts = np.linspace(-0.3, 0.3, len(seeds) + 2)[1:-1]
        for number, (seed, shift) in enumerate(zip(seeds, shifts, strict=True)):
            dots = [
                (100 * x.accuracy, at + shift)
                for at, row in enumerate(rows)
                for x in row.pass_scores
                if x.seed == seed
            ]
            colour = PALETTE[number] if len(seeds) <= _MOST_SEEDS else PALETTE[0]
            name = f"Seed {seed}" if 1 < len(seeds) <= _MOST_SEEDS else "One run"
            (entries[name],) = axes.plot(*np.reshape(dots, (-1, 2)).T, "o", color=colour, ms=4.5, alpha=0.7)
        means = [100 * (row.accuracy or 0) for row in rows]
        (entries["Mean"],) = axes.plot(means, range(len(rows)), "|", color=INK, ms=16, mew=1.5)
        name_rows(axes, range(len(rows)), [row.marked_name for row in rows])
        axes.set(ylim=(len(rows) - 0.5, -0.5), xlabel=f"{metric_name(data, capital=True)} (%)")
        axes.tick_params(axis="y", length=0)
        legend(axes, entries, 7)

    title = "The score of each single run: one seed, and one order of its demonstrations."
    return [chart("spread", title, (WIDTH, 0.42 * len(rows)), draw)] if rows else []
