"""The chart from which a user chooses `--min-confidence`."""

from matplotlib.axes import Axes

from icl_engine.report.charts.canvas import BLUE, Chart, chart
from icl_engine.results.run import RunResults

_MARKED = (0.5, 0.7, 0.9, 0.95)
_LEAST_GAP = 0.08  # between the shares of two marked points, so that their numbers do not overlap


def coverage_chart(data: RunResults) -> list[Chart]:
    if not data.held_out or not (points := data.held_out.coverage):
        return []

    def draw(axes: Axes) -> None:
        answered, accuracy = [100 * x.answered for x in points], [100 * x.accuracy for x in points]
        axes.plot(answered, accuracy, ".-", color=BLUE, ms=3, clip_on=False)
        last = 2.0
        for point in points:
            if point.min_confidence in _MARKED and last - point.answered >= _LEAST_GAP:
                last, at = point.answered, (100 * point.answered, 100 * point.accuracy)
                axes.plot(*at, "o", color=BLUE, clip_on=False)
                axes.annotate(
                    f"{point.min_confidence:g}", at, (0, 6), textcoords="offset points", ha="center"
                )
        axes.set(xlabel="Test rows answered (%)", ylabel="Their accuracy (%)", xlim=(0, 100))
        axes.set_ylim(max(0, min(accuracy) - 10), 100)

    title = f"The accuracy of {data.held_out.best} against the share of rows answered, marked by --min-confidence."
    return [chart("coverage", title, (5.8, 1.9), draw)]
