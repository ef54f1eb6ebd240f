"""The confusion matrix of a run's leading condition."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes

from icl_engine.report.charts.canvas import BLUE, FAINT, Chart, chart, heat_map, is_narrow, label, name_rows
from icl_engine.report.figures import printable
from icl_engine.report.tables.errors import NO_LABEL_NAME, OTHER_LABELS, leading_errors, weakest_labels
from icl_engine.results.run import RunResults
from icl_engine.scoring.label_errors import NO_LABEL, LabelScore

_MOST_LABELS, _MOST_ON_A_PHONE = 20, 8
_LONGEST_NAME, _LONGEST_ON_A_PHONE = 20, 12  # in characters; with longer names, the columns are numbered


def confusion_chart(data: RunResults) -> list[Chart]:
    if not data.task.scorer.ranks or not (errors := leading_errors(data)):
        return []
    rows = weakest_labels(errors, _MOST_LABELS)
    is_whole = len(rows) == len(errors.labels)
    given = sum((Counter(row.taken_for) for row in rows), Counter())
    labels = [row.label for row in rows]
    if not is_whole:
        commonest = [name for name, _ in given.most_common() if name != NO_LABEL][:_MOST_LABELS]
        labels = list(dict.fromkeys(name for name in [*labels, *commonest] if name in commonest))
    counts = np.array([[row.taken_for.get(name, 0) for name in labels] for row in rows], int)
    unlabelled = np.array([row.taken_for.get(NO_LABEL, 0) for row in rows])
    others = np.array([row.n for row in rows]) - counts.sum(1) - unlabelled
    last = {name: each for name, each in ((OTHER_LABELS, others), (NO_LABEL_NAME, unlabelled)) if each.any()}
    counts = np.column_stack([counts, *last.values()])  # [answers, predictions]
    shares = counts / counts.sum(1, keepdims=True).clip(1)

    def draw(axes: Axes) -> None:
        if is_narrow(axes) and counts.shape[1] > _MOST_ON_A_PHONE:
            return _draw_confusions(axes, rows)
        heat_map(axes, np.where(counts, shares, np.nan), "Blues", 0, 1)
        for row, column in np.argwhere(counts):
            colour = "white" if shares[row, column] > 0.55 else "black"
            axes.text(column, row, str(counts[row, column]), ha="center", va="center", size=8, color=colour)
        _name_sides(axes, [row.label for row in rows], labels, list(last))
        axes.invert_yaxis()
        axes.grid(color=FAINT, lw=0.5)
        axes.set_axisbelow(True)

    weakest = "" if is_whole else f", for the {len(rows)} weakest labels"
    cell = 0.5 if counts.shape[1] <= 8 else 0.24
    size = (cell * counts.shape[1], 0.8 * cell * len(rows))
    return [chart("confusion", f"Confusion matrix under {errors.name}{weakest}.", size, draw)]


def _name_sides(axes: Axes, answers: Sequence[str], predicted: Sequence[str], last: Sequence[str]) -> None:
    """Name the rows and the columns. Long names are numbered, so that a column needs only its number."""
    names, key = dict.fromkeys([*answers, *predicted]), []
    if max(map(len, names)) > (_LONGEST_ON_A_PHONE if is_narrow(axes) else _LONGEST_NAME):
        numbers = {name: str(number) for number, name in enumerate(names, 1)}
        key = [label(f"{numbers[name]}. {name}", 60) for name in predicted if name not in answers]
        answers, predicted = [f"{numbers[name]}. {name}" for name in answers], [numbers[x] for x in predicted]
    columns = list(map(printable, [*predicted, *last]))
    axes.set_xticks(range(len(columns)), columns)
    for tick in axes.get_xticklabels():
        if len(tick.get_text()) > 2:
            tick.set(rotation=40, ha="right", rotation_mode="anchor")
    name_rows(axes, range(len(answers)), answers, 34)
    axes.set(xlabel="\n".join(["Predicted", *key]), ylabel="Answer")


def _draw_confusions(axes: Axes, rows: Sequence[LabelScore]) -> None:
    """Draw the largest cells off the diagonal as bars, for a phone or a column that has no room for the matrix."""
    cells = Counter({(x.label, name): n for x in rows for name, n in x.taken_for.items() if name != x.label})
    top = 0.0  # in lines of text
    for (answer, predicted), count in cells.most_common(_MOST_ON_A_PHONE):
        text = label(f"{answer}, taken for {predicted or NO_LABEL_NAME}: {count:,}", 42)
        axes.text(0, top, text, va="top")
        top += text.count("\n") + 1
        axes.barh(top + 0.4, count, 0.5, color=BLUE)
        top += 1.3
    shown = min(len(cells), _MOST_ON_A_PHONE)
    axes.set(ylim=(max(top, 1), 0), xticks=[], yticks=[], frame_on=False)
    axes.set_xlabel(f"The largest {shown} of the {len(cells)} cells off the diagonal")
    axes.figure.set_figheight(0.16 * max(top, 1))  # type: ignore[union-attr]
