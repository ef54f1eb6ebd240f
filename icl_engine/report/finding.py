"""A run's finding in words. It claims a difference only where the 95% interval excludes 0."""

from collections.abc import Mapping

from icl_engine.report.figures import (
    FACTOR_NAMES,
    compared,
    in_words,
    leading_row,
    metric_name,
    percent,
    points,
)
from icl_engine.results.run import (
    AmplifyResults,
    DecomposeResults,
    DecomposeRow,
    Rivalry,
    Row,
    RunResults,
    named,
)
from icl_engine.scoring.intervals import Interval
from icl_engine.scoring.summary import Gain

_FACTOR_MEANINGS = {
    "label_space": "answering with one of the task's labels at all",
    "format": "writing the label in the expected form",
    "discrimination": "choosing the right label",
}
READ_BY = {
    "free": "read freely",
    "ranked": "read by ranked likelihood",
    "calibrated": "read by calibrated likelihood",
}
_BASELINE_NAMES = {
    "embeddings": "a classifier on sentence embeddings",
    "majority": "always giving the commonest answer",
}


def finding(data: RunResults) -> list[str]:
    """The finding in one sentence, then the sentences that back it."""
    first, *rest = _of_a_mask(data) if isinstance(data, AmplifyResults) else _of_demonstrations(data)
    return [f"On {data.task.name}, {first}", *rest]


def _of_demonstrations(data: DecomposeResults) -> list[str]:
    baseline, row, metric = data.baseline, leading_row(data), metric_name(data)
    read = "" if row.reading == "free" else f"{READ_BY[row.reading]}, "
    if row is baseline and not compared(data) and row.accuracy is not None:
        return [
            f"{read}{row.condition} {metric} is {percent(row.accuracy)}%{_doubts(data, row, ', which is')}.",
            "No other condition was run, so there is no gain to split.",
        ]
    if row is baseline:
        return [f"too many responses are missing to compare any condition with {row.condition}."]
    return [*_gain(data, row, read + row.condition), *_decompose_context(data, row)]


def _of_a_mask(data: AmplifyResults) -> list[str]:
    row, subject = data.row("amplified"), f"the {data.method.removesuffix('-vector')} {data.subject}"
    if data.masks and all(mask.grid and mask.p is None for mask in data.masks):
        stays = (
            f"the search found no mask that helps, so {metric_name(data)} stays at {percent(row.accuracy)}%"
        )
        if data.versus_baseline:
            return [f"{stays}, which {_standing(data, data.versus_baseline)}.", *_amplify_context(data)]
        return [f"{stays}{_doubts(data, row, ', which is')}.", *_amplify_context(data)]
    if not (rivalry := data.versus_baseline):
        return [*_gain(data, row, subject), *_amplify_context(data)]
    return [
        f"{subject} scores {percent(row.accuracy)}% and {_standing(data, rivalry)}.",
        *_like_for_like(data, rivalry),
        *_gain(data, row, f"The {data.subject}"),
        *_amplify_context(data),
    ]


def _standing(data: AmplifyResults, rivalry: Rivalry) -> str:
    if rivalry.is_clear:
        verdict = "beats"
    elif rivalry.gain_interval[1] < 0:
        verdict = "loses to"
    else:
        verdict = "is behind, though not clearly," if rivalry.gain < -1e-9 else "is not clearly better than"
    prompt = f"{data.shots}-shot" if rivalry.condition == "few-shot" else rivalry.condition
    name = _BASELINE_NAMES.get(rivalry.condition, f"{prompt} {READ_BY[rivalry.reading]}")
    return (
        f"{verdict} the strongest baseline, {name}, at {percent(rivalry.accuracy)}%: {_difference(rivalry)}"
    )


def _like_for_like(data: AmplifyResults, rivalry: Rivalry) -> list[str]:
    mask, rival, said = data.row("amplified"), data.row(rivalry.condition), []
    if rivalry.reading != "free":
        said.append(
            f"Read the same way, the {data.subject} scores {percent(mask.read_as(rivalry.reading).accuracy)}%."
        )
    if rival.labels_used != mask.labels_used:
        said.append(
            f"Labels used: {rival.labels_used:,} by that baseline, {mask.labels_used:,} by the {data.subject}."
        )
    return said


def _gain(data: RunResults, row: Row, subject: str) -> list[str]:
    gain, baseline = (
        row.as_gain(),
        next(x for x in data.rows if x.name == named(row.measured_from, row.reading)),
    )
    joint = ", but is" if gain.is_clear else ", and is"
    return [
        f"{subject} {_change(baseline, row, metric_name(data))}{_doubts(data, row, joint)}.",
        f"The change from {row.measured_from} is {_difference(gain)} on {row.n_paired:,} test examples.",
        *_main_factor(data, row),
    ]


def _change(baseline: Row, row: Row, metric: str) -> str:
    """With responses missing the two levels are of different examples, so only the gain is quoted."""
    before, after, gain = percent(baseline.accuracy), percent(row.accuracy), row.as_gain()
    (low, high), complete = gain.gain_interval, not (row.missing or baseline.missing)
    if low <= 0 <= high:
        levels = f" ({after}% against {before}% {baseline.condition})" if complete else ""
        return f"made no clear difference to {metric}{levels}"
    amount = f"from {before}% to {after}%" if complete else f"by {percent(abs(gain.gain))} points"
    return f"{'raised' if low > 0 else 'lowered'} {metric} {amount}"


def _difference(change: Gain) -> str:
    return in_words(change.gain, change.gain_interval)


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
    return largest_factor({key: (getattr(row, key), row.factor_intervals[key]) for key in FACTOR_NAMES})


def largest_factor(factors: Mapping[str, tuple[float, Interval]]) -> list[str]:
    """Nothing, unless it is clearly above 0."""
    key = max(factors, key=lambda key: factors[key][0])
    value, (low, _) = factors[key]
    if low <= 0:
        return []
    return [
        f"Its largest part, {points(value)} points, is {FACTOR_NAMES[key].lower()}: {_FACTOR_MEANINGS[key]}."
    ]


def _amplify_context(data: AmplifyResults) -> list[str]:
    rivals = f"a random {data.subject}" if data.row("random").runs == 1 else f"random {data.subject}s"
    few_shot = data.row("few-shot")
    others = "".join(f", {percent(row.accuracy)}% {row.reading}" for row in few_shot.each_reading[1:])
    return [
        f"Against {rivals} the difference is {_difference(data.versus_random)}.",
        f"The {data.shots}-shot prompt scores {percent(few_shot.accuracy)}%{others}.",
    ]


def _decompose_context(data: DecomposeResults, row: Row) -> list[str]:
    rivals = [each for each in compared(data) if (each.is_probe, each.reading) == (row.is_probe, row.reading)]
    context = [
        f"{READ_BY[each.reading].capitalize()}, the change is {_difference(each.as_gain())}."
        for each in compared(data)
        if each.condition == row.condition and each is not row
    ]
    if isinstance(row, DecomposeRow) and row.widest_orders:
        low, high = percent(min(row.widest_orders)), percent(max(row.widest_orders))
        context.append(f"In {row.orders} orders, the same demonstrations score from {low}% to {high}%.")
    if len(rivals) > 1:
        context.append(f"It is the highest of {len(rivals)} conditions, which tends to flatter its gain.")
    alike = [x for x in data.rows if (x.is_probe, x.reading) == (row.is_probe, row.reading)]
    best = max([row, *alike], key=lambda x: x.accuracy or 0)
    if best.measured_from != row.measured_from:
        context.append(
            f"The highest score is in another form: {percent(best.accuracy)}% under {best.condition}."
        )
    if row.is_probe:
        context.append("It reads each query's gold label, so it is a probe and not a method.")
    return context
