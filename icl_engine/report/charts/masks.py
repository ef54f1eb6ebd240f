"""Charts of a mask: the grid that chose it, and where its neurons are."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from icl_engine.report.charts.canvas import (
    FAINT,
    PALETTE,
    RED,
    Chart,
    chart,
    frame_cell,
    heat_map,
    is_narrow,
    legend,
)
from icl_engine.report.tables.run import best_cells, cell_tie
from icl_engine.results.run import CellRecord, MaskRecord

_MOST_NUMBERED = 20  # a grid with more cells along a side has no room for their figures
_MOST_ON_A_PHONE = 8  # the same, for the cells across a phone


def grid_charts(masks: Sequence[MaskRecord]) -> list[Chart]:
    return [_grid_chart(mask, mask.grid.cells) for mask in masks if mask.grid]


def _grid_chart(mask: MaskRecord, cells: Sequence[CellRecord]) -> Chart:
    ps, alphas = sorted({cell.p for cell in cells}), sorted({cell.alpha for cell in cells})
    values = np.full((len(ps), len(alphas)), np.nan)
    for cell in cells:
        if cell.accuracy is not None:
            values[ps.index(cell.p), alphas.index(cell.alpha)] = 100 * cell.accuracy
    dropped, top = np.isnan(values), max(1, np.nan_to_num(values).max())

    def draw(axes: Axes) -> None:
        heat_map(axes, values, "viridis", 0, top, "Training accuracy (%)")
        if max(values.shape) <= _MOST_NUMBERED and not (is_narrow(axes) and len(alphas) > _MOST_ON_A_PHONE):
            for row, column in np.argwhere(~dropped):
                value, colour = values[row, column], "black" if values[row, column] > 0.55 * top else "white"
                text = axes.text(column, row, f"{value:.0f}", ha="center", va="center", size=8, color=colour)
                text.set_in_layout(False)
        entries: dict[str, Any] = {}
        if mask.p is not None and mask.alpha is not None:
            winner = alphas.index(mask.alpha), ps.index(mask.p)
            entries["Winner"] = frame_cell(axes, *winner, ec=RED, lw=2, zorder=3)
        for tied in best_cells(mask)[1:]:
            entries["Tied"] = frame_cell(
                axes, alphas.index(tied.alpha), ps.index(tied.p), ec=RED, lw=0.8, ls=":"
            )
        if dropped.any():
            axes.set_facecolor(FAINT)
            rows, columns = np.nonzero(dropped)
            (entries["Dropped early, so not scored"],) = axes.plot(
                columns, rows, "x", color="#7b8794", ms=4, mew=0.8
            )
        for axis, ticks in ((axes.xaxis, alphas), (axes.yaxis, ps)):
            step = -(-len(ticks) // (5 if is_narrow(axes) and axis is axes.xaxis else 15))
            axis.set_ticks(range(0, len(ticks), step), [f"{tick:g}" for tick in ticks[::step]])
        axes.set(xlabel="alpha (how much they are amplified)", ylabel="p (share of neurons)")
        axes.tick_params(length=0)
        if entries:
            legend(axes, entries)

    category = f" of {mask.category}" if mask.category else ""
    title = f"Accuracy of each cell on {mask.train_rows:,} training rows{category}. {cell_tie(mask)}".strip()
    return chart(f"grid-{mask.category}", title, (5.4, float(np.clip(0.26 * len(ps), 1.5, 4))), draw)


def layer_chart(masks: Sequence[MaskRecord]) -> list[Chart]:
    """Tuning moves nearly every gain, up or down, so there the size of the change says more than a count."""
    masks = [mask for mask in masks if any(mask.change_by_layer)]
    tuned = any(mask.tuning for mask in masks)

    def draw(axes: Axes) -> None:
        entries, width = {}, 0.8 / len(masks)
        for number, mask in enumerate(masks):
            shares = (
                np.array(mask.change_by_layer) if tuned else np.array(mask.amplified_by_layer) / mask.neurons
            )
            places = np.arange(len(shares)) - 0.4 + width * (number + 0.5)
            entries[mask.category] = axes.bar(
                places, 100 * shares, width, color=PALETTE[number % len(PALETTE)]
            )
        axes.set(xlabel="Layer", ylabel="Mean change (%)" if tuned else "Neurons amplified (%)", xmargin=0.01)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.yaxis.set_major_locator(MaxNLocator(4))
        if len(masks) > 1:
            legend(axes, entries)

    title = "The share of each layer's neurons that the mask amplifies."
    if tuned:
        title = "How far the mask turns each layer's neurons up or down, on average."
    return [chart("layers", title, (5.8, 1.6), draw)] if masks else []
