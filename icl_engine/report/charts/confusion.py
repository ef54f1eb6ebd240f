"""The confusion matrix of a run's leading condition."""

import numpy as np
from matplotlib.axes import Axes

from icl_engine.report.charts.canvas import Chart, chart, heat_map, label, name_rows
from icl_engine.report.tables.errors import NO_LABEL_NAME, leading_errors, weakest_labels
from icl_engine.results.run import RunResults
from icl_engine.scoring.label_errors import NO_LABEL

_MOST_LABELS = 20


def confusion_chart(data: RunResults) -> list[Chart]:
    if not data.task.scorer.ranks or not (errors := leading_errors(data)):
        return []
    rows = weakest_labels(errors, _MOST_LABELS)
    columns = list(dict.fromkeys([*(x.label for x in rows), *(name for x in rows for name in x.taken_for)]))
    if len(rows) < len(errors.labels):
        columns = [name for name in columns if any(name in row.taken_for for row in rows)]
    columns.sort(key=lambda name: name == NO_LABEL)
    counts = np.array([[x.taken_for.get(name, 0) for name in columns] for x in rows])
    shares = counts / counts.sum(1, keepdims=True).clip(1)

    def draw(axes: Axes) -> None:
        heat_map(axes, shares, "Blues", 0, 1)
        for row, column in np.argwhere(counts):
            colour = "white" if shares[row, column] > 0.55 else "black"
            axes.text(column, row, str(counts[row, column]), ha="center", va="center", size=8, color=colour)
        names = [label(name or NO_LABEL_NAME, 60) for name in columns]
        axes.set_xticks(range(len(columns)), names, rotation=40, ha="right", rotation_mode="anchor")
        name_rows(axes, range(len(rows)), [each.label for each in rows], 60)
        axes.set(xlabel="Predicted", ylabel="Answer")
        axes.invert_yaxis()

    weakest = "" if len(rows) == len(errors.labels) else f", for the {len(rows)} weakest labels"
    cell = 0.5 if len(columns) <= 8 else 0.26
    size = (cell * len(columns), 0.8 * cell * len(rows))
    narrow = 0.26 * max(len(columns), 8)
    return [chart("confusion", f"Confusion matrix under {errors.name}{weakest}", size, draw, narrow)]
