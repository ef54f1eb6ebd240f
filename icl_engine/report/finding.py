"""A run's finding in words. It claims a difference only where the 95% interval excludes 0."""

from icl_engine.analysis.summary import Gain
from icl_engine.report.figures import FACTOR_NAMES, leading_row, metric_name, percent, points
from icl_engine.results.run import AmplifyResults, DecomposeResults, Row, RunResults

_FACTOR_MEANINGS = {
    "label_space": "answering with one of the task's labels at all",
    "format": "writing the label in the expected form",
    "discrimination": "choosing the right label",
}


def finding(data: RunResults) -> list[str]:
    """The finding in one sentence, then the sentences that back it."""
    baseline, row = data.rows[0], leading_row(data)
    opening, metric = f"On {data.task.name},", metric_name(data)
    if row is baseline and len(data.rows) == 1 and row.accuracy is not None:
        return [
            f"{opening} zero-shot {metric} is {percent(row.accuracy)}%{_doubts(data, row, ', which is')}.",
            "No other condition was run, so there is no gain to split.",
        ]
    if row is baseline:
        return [f"{opening} too many responses are missing to compare any condition with zero-shot."]
    if isinstance(data, DecomposeResults):
        subject, context = row.condition, _decompose_context(data, row)
    else:
        subject, context = f"the {data.method} mask", _amplify_context(data)
        if all(mask.grid and mask.p is None for mask in data.masks):
            return [
                f"{opening} the search found no mask that helps, so {metric} stays at "
                f"{percent(row.accuracy)}%{_doubts(data, row, ', which is')}.",
                *context,
            ]
    gain = row.as_gain()
    joint = ", but is" if gain.is_clear else ", and is"
    return [
        f"{opening} {subject} {_change(baseline, row, metric)}{_doubts(data, row, joint)}.",
        f"The change from zero-shot is {_difference(gain)} on {row.n_paired:,} test examples.",
        *_main_factor(data, row),
        *context,
    ]


def _change(baseline: Row, row: Row, metric: str) -> str:
    """With responses missing the two levels are of different examples, so only the gain is quoted."""
    before, after, gain = percent(baseline.accuracy), percent(row.accuracy), row.as_gain()
    (low, high), complete = gain.gain_interval, not (row.missing or baseline.missing)
    if low <= 0 <= high:
        levels = f" ({after}% against {before}% zero-shot)" if complete else ""
        return f"made no clear difference to {metric}{levels}"
    amount = f"from {before}% to {after}%" if complete else f"by {percent(abs(gain.gain))} points"
    return f"{'raised' if low > 0 else 'lowered'} {metric} {amount}"


def _difference(change: Gain) -> str:
    low, high = change.gain_interval
    return f"{points(change.gain)} points (95% interval {points(low)} to {points(high)})"


def _doubts(data: RunResults, row: Row, joint: str) -> str:
    assert row.accuracy is not None and row.interval
    doubts, majority = [], data.majority
    if isinstance(data, AmplifyResults) and not data.versus_random.is_clear:
        doubts.append("no better than random")
    if majority is not None and row.interval[0] <= majority:
        degree = "no better" if row.accuracy <= majority + 1e-9 else "not clearly better"
        doubts.append(f"{degree} than always giving the commonest answer ({percent(majority)}%)")
    return f"{joint} {' and '.join(doubts)}" if doubts else ""


def _main_factor(data: RunResults, row: Row) -> list[str]:
    if data.task.kind != "labels" or not row.factor_intervals or not row.as_gain().is_clear:
        return []
    factor = max(FACTOR_NAMES, key=lambda key: getattr(row, key))
    if row.factor_intervals[factor][0] <= 0:
        return []
    name = FACTOR_NAMES[factor].lower()
    return [
        f"Its largest part, {points(getattr(row, factor))} points, is {name}: {_FACTOR_MEANINGS[factor]}."
    ]


def _amplify_context(data: AmplifyResults) -> list[str]:
    rivals = "a random mask" if data.row("random").runs == 1 else "random masks"
    return [
        f"Against {rivals} the difference is {_difference(data.versus_random)}.",
        f"The {data.shots}-shot prompt scores {percent(data.row('few-shot').accuracy)}%.",
    ]


def _decompose_context(data: DecomposeResults, row: Row) -> list[str]:
    rivals = [each for each in data.rows[1:] if each.is_probe == row.is_probe]
    context = []
    if len(rivals) > 1:
        context.append(f"It is the highest of {len(rivals)} conditions, which tends to flatter its gain.")
    if row.is_probe:
        context.append("It reads each query's gold label, so it is a probe and not a method.")
    return context
