"""A run's finding in words, and the checks that a study's finding shares with it."""

from collections.abc import Iterable, Sequence
from statistics import fmean

from icl_engine.report.figures import (
    FACTOR_NAMES,
    compared,
    in_words,
    leading_row,
    metric_name,
    percent,
    points,
    verdict,
)
from icl_engine.report.findings.predictions import best_row, by_label
from icl_engine.results.row import Row, VersusBaseline, row_name
from icl_engine.results.run import RunResults
from icl_engine.scoring.intervals import mean_of_tasks
from icl_engine.scoring.summary import ROUNDING, Gain

_FACTOR_MEANINGS = {
    "label_space": "answering with one of the task's labels at all",
    "format": "writing the label in the expected form",
    "discrimination": "choosing the right label",
}
READ_BY = {
    "free": "read freely",
    "ranked": "read by ranked likelihood",
    "calibrated": "read by calibrated likelihood",
    "contextual": "read by contextually calibrated likelihood",
    "channel": "read by the channel",
}
CHANGED = {"higher": "raised", "lower": "lowered", "not clear": "made no clear difference to"}
_BASELINE_NAMES = {
    "embeddings": "a classifier on sentence embeddings",
    "majority": "always giving the commonest answer",
}


def finding(data: RunResults) -> list[str]:
    """Return the finding in one sentence, and then the sentences that back it."""
    first, *rest = _of_a_mask(data) if data.is_amplify else _of_demonstrations(data)
    row = leading_row(data)
    first += f"{one_draw([row, data.row(row.baseline_name)])}."
    if not (labels := by_label(data, row)):
        return [f"On {data.task.name}, {first}", *rest, *best_row(data)]
    uneven = [f"{_subject(data, row)} {labels}."]
    if data.held_out and (used := data.as_predicted(data.best_row)) is not row:
        uneven = [
            f"the row that predictions use ({used.condition}) {by_label(data, used)}.",
            f"Read freely, {uneven[0]}",
        ]
    opening = f"On {data.task.name}, whose labels are uneven, {uneven[0]}"
    return [opening, *uneven[1:], f"By accuracy, {first}", *rest, *best_row(data)]


def _subject(data: RunResults, row: Row) -> str:
    if data.is_amplify:
        return f"the {data.method.removesuffix('-vector')} {data.subject}"
    return row.condition if row.reading == "free" else f"{READ_BY[row.reading]}, {row.condition}"


def one_draw(rows: Iterable[Row]) -> str:
    """Return the end of a sentence whose figures rest on a single draw, which no interval can cover."""
    drawn = []
    for row in rows:
        if row.draws == 1:
            drawn.append("demonstrations" if row.demos else "samples" if row.setting else "training rows")
        if row.has_sampled_pool:
            drawn.append("training rows")
    what = " and ".join(dict.fromkeys(drawn))
    return what and f", for this one draw of {what}"


def _of_demonstrations(data: RunResults) -> list[str]:
    row = leading_row(data)
    subject = _subject(data, row)
    if not row.is_baseline:
        return [*_gain(data, row, subject), *_decompose_context(data, row)]
    if compared(data) or row.accuracy is None:
        return [f"too many responses are missing to compare any condition with {row.condition}"]
    return [
        f"{subject} {metric_name(data)} is {percent(row.accuracy)}%{_doubts(data, row, ', which is')}",
        "No other condition was run, so there is no gain to split.",
    ]


def _of_a_mask(data: RunResults) -> list[str]:
    row = data.row("amplified")
    subject = _subject(data, row)
    versus, context = row.versus_baseline, _amplify_context(data, row)
    if data.masks and all(mask.grid and mask.p is None for mask in data.masks):
        stays = (
            f"the search found no mask that helps, so {metric_name(data)} stays at {percent(row.accuracy)}%"
        )
        return [
            stays + (f", which {_against(data, versus)}" if versus else _doubts(data, row, ", which is")),
            *context,
        ]
    if not versus:
        return [*_gain(data, row, subject), *context]
    change, *backing = _gain(data, row, f"The {data.subject}")
    return [
        f"{subject} scores {percent(row.accuracy)}% and {_against(data, versus)}",
        *_like_for_like(data, versus),
        f"{change}.",
        *backing,
        *context,
    ]


def standing(gain: Gain, rival: str) -> str:
    """Say how a condition stands against a rival, as the rest of a sentence that opens with the condition."""
    if verb := {"higher": "beats", "lower": "loses to"}.get(verdict(gain.gain_interval)):
        return f"{verb} {rival}: {in_words(gain)}"
    if gain.gain < -ROUNDING:
        return f"is behind {rival}, but that could be chance: {in_words(gain)}"
    return f"is not clearly better than {rival}: {in_words(gain)}"


def _against(data: RunResults, versus: VersusBaseline) -> str:
    prompt = f"{data.config['shots']}-shot" if versus.condition == "few-shot" else versus.condition
    name = _BASELINE_NAMES.get(versus.condition, f"{prompt} {READ_BY[versus.reading]}")
    return standing(versus, f"the strongest baseline, {name}, at {percent(versus.accuracy)}%")


def _like_for_like(data: RunResults, versus: VersusBaseline) -> list[str]:
    mask, rival, said = data.row("amplified"), data.row(versus.condition), []
    if versus.reading != "free":
        alike = data.row(row_name("amplified", versus.reading))
        said.append(f"Read the same way, the {data.subject} scores {percent(alike.accuracy)}%.")
    if rival.labels_used != mask.labels_used:
        said.append(
            f"Labels used: {rival.labels_used:,} by that baseline, {mask.labels_used:,} by the {data.subject}."
        )
    return said


def _gain(data: RunResults, row: Row, subject: str) -> list[str]:
    """Say how a row differs from its baseline. The first sentence lacks its full stop."""
    gain, baseline = row.as_gain(), data.row(row.baseline_name)
    doubt = _doubts(data, row, ", but is" if gain.is_clear else ", and is")
    return [
        f"{subject} {_change(baseline, row, metric_name(data))}{doubt}",
        f"The change from {row.measured_from} is {in_words(gain)} on {row.n_paired:,} test examples.",
        *(largest_factor([row]) if gain.is_clear and data.task.scorer.classifies else []),
    ]


def _change(baseline: Row, row: Row, metric: str) -> str:
    """Say how the score moved. With responses missing the two scores are of different examples, and go unquoted."""
    before, after, gain = percent(baseline.accuracy), percent(row.accuracy), row.as_gain()
    change, complete = verdict(gain.gain_interval), not (row.missing or baseline.missing)
    if change == "not clear":
        return f"{CHANGED[change]} {metric}" + (
            f" ({after}% against {before}% {baseline.condition})" if complete else ""
        )
    amount = f"from {before}% to {after}%" if complete else f"by {percent(abs(gain.gain))} points"
    return f"{CHANGED[change]} {metric} {amount}"


def _doubts(data: RunResults, row: Row, joint: str) -> str:
    found = doubts([row], [data.majority])
    return found and f"{joint} {found}"


def doubts(rows: Sequence[Row], majorities: Sequence[float | None]) -> str:
    """Name the trivial rivals that the mean of these rows, one for each task, does not clearly beat."""
    found, controls = [], [row.versus_random for row in rows if row.versus_random]
    if controls and not mean_gain(controls).is_clear:
        found.append("no better than random")
    if rated := [(row, rate) for row, rate in zip(rows, majorities, strict=True) if rate is not None]:
        accuracy, (low, _) = mean_of_tasks((row.accuracy, row.interval) for row, _ in rated)
        if low <= (majority := fmean(rate for _, rate in rated)):
            degree = "no better" if accuracy <= majority + ROUNDING else "not clearly better"
            found.append(f"{degree} than always giving the commonest answer ({percent(majority)}%)")
    return " and ".join(found)


def mean_gain(gains: Iterable[Gain]) -> Gain:
    gain, interval = mean_of_tasks((each.gain, each.gain_interval) for each in gains)
    return Gain(gain=gain, gain_interval=interval)


def largest_factor(rows: Sequence[Row]) -> list[str]:
    """Name the largest factor in the mean of these rows, if it is clearly above 0."""
    factors = {
        key: mean_gain(
            Gain(gain=getattr(x, key), gain_interval=x.factor_intervals[key])
            for x in rows
            if x.factor_intervals
        )
        for key in (FACTOR_NAMES if all(row.factor_intervals for row in rows) else ())
    }
    key = max(factors, key=lambda key: factors[key].gain, default=None)
    if key is None or not factors[key].is_clear:
        return []
    name = FACTOR_NAMES[key].lower()
    return [f"Its largest part, {points(factors[key].gain)} points, is {name}: {_FACTOR_MEANINGS[key]}."]


def _amplify_context(data: RunResults, masked: Row) -> list[str]:
    assert masked.versus_random
    rivals = f"a random {data.subject}" if data.row("random").passes == 1 else f"random {data.subject}s"
    free, *ranked = data.readings_of(data.row("few-shot"))
    others = "".join(f", {percent(row.accuracy)}% {row.reading}" for row in ranked)
    return [
        f"Against {rivals} the difference is {in_words(masked.versus_random)}.",
        f"The {data.config['shots']}-shot prompt scores {percent(free.accuracy)}%{others}.",
    ]


def _decompose_context(data: RunResults, row: Row) -> list[str]:
    rivals = [
        each
        for each in compared(data)
        if (each.uses_gold_label, each.reading) == (row.uses_gold_label, row.reading)
    ]
    context = [
        f"{READ_BY[each.reading].capitalize()}, the change is {in_words(each.as_gain())}."
        for each in compared(data)
        if each.condition == row.condition and each is not row
    ]
    if row.widest_orders:
        low, high = percent(min(row.widest_orders)), percent(max(row.widest_orders))
        context.append(f"In {row.orders} orders, the same demonstrations score from {low}% to {high}%.")
    if len(rivals) > 1:
        context.append(f"It is the highest of {len(rivals)} conditions, which tends to flatter its gain.")
    alike = [
        x for x in data.model_rows if (x.uses_gold_label, x.reading) == (row.uses_gold_label, row.reading)
    ]
    best = max([row, *alike], key=lambda x: x.accuracy or 0)
    if best.measured_from != row.measured_from:
        context.append(
            f"The highest score is in another form: {percent(best.accuracy)}% under {best.condition}."
        )
    if row.uses_gold_label:
        context.append("It reads each query's gold label, so it is a probe and not a method.")
    if row.is_approximate:
        context.append("It is an approximation of retrieval.")
    return context
