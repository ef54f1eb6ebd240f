"""A run's finding in words. It claims a difference only where the 95% interval excludes 0."""

from icl_engine.report.figures import (
    FACTOR_NAMES,
    Data,
    Row,
    leading_row,
    metric_name,
    percent,
    points,
    row_named,
    rows_of,
)

_FACTOR_MEANINGS = {
    "label_space": "answering with one of the task's labels at all",
    "format": "writing the label in the expected form",
    "discrimination": "choosing the right label",
}


def finding(data: Data) -> list[str]:
    """The finding in one sentence, then the sentences that back it."""
    baseline, row = rows_of(data)[0], leading_row(data)
    opening, metric = f"On {data['task']['name']},", metric_name(data)
    if row is baseline and len(rows_of(data)) == 1 and row["accuracy"] is not None:
        return [
            f"{opening} zero-shot {metric} is {percent(row['accuracy'])}%{_doubts(data, row, ', which is')}.",
            "No other condition was run, so there is no gain to split.",
        ]
    if row is baseline:
        return [f"{opening} too many responses are missing to compare any condition with zero-shot."]
    if data["kind"] == "amplify" and all(mask["grid"] and mask["p"] is None for mask in data["masks"]):
        return [
            f"{opening} the search found no mask that helps, so {metric} stays at "
            f"{percent(row['accuracy'])}%{_doubts(data, row, ', which is')}.",
            *_amplify_context(data),
        ]
    subject = f"the {data['method']} mask" if data["kind"] == "amplify" else row["condition"]
    joint = ", but is" if row["gain_interval"][0] > 0 else ", and is"
    return [
        f"{opening} {subject} {_change(baseline, row, metric)}{_doubts(data, row, joint)}.",
        f"The change from zero-shot is {_difference(row)} on {row['n_paired']:,} test examples.",
        *_main_factor(data, row),
        *(_amplify_context(data) if data["kind"] == "amplify" else _decompose_context(data, row)),
    ]


def _change(baseline: Row, row: Row, metric: str) -> str:
    """With responses missing the two levels are of different examples, so only the gain is quoted."""
    before, after = percent(baseline["accuracy"]), percent(row["accuracy"])
    (low, high), complete = row["gain_interval"], not (row["missing"] or baseline["missing"])
    if low <= 0 <= high:
        return f"made no clear difference to {metric}" + f" ({after}% against {before}% zero-shot)" * complete
    amount = f"from {before}% to {after}%" if complete else f"by {percent(abs(row['gain']))} points"
    return f"{'raised' if low > 0 else 'lowered'} {metric} {amount}"


def _difference(change: Row) -> str:
    low, high = change["gain_interval"]
    return f"{points(change['gain'])} points (95% interval {points(low)} to {points(high)})"


def _doubts(data: Data, row: Row, joint: str) -> str:
    doubts, majority = [], data.get("majority")
    if data["kind"] == "amplify" and data["versus_random"]["gain_interval"][0] <= 0:
        doubts.append("no better than random")
    if majority is not None and row["interval"][0] <= majority:
        degree = "no better" if row["accuracy"] <= majority + 1e-9 else "not clearly better"
        doubts.append(f"{degree} than always giving the commonest answer ({percent(majority)}%)")
    return f"{joint} {' and '.join(doubts)}" if doubts else ""


def _main_factor(data: Data, row: Row) -> list[str]:
    if data["task"]["kind"] != "labels" or row["gain_interval"][0] <= 0:
        return []
    factor = max(FACTOR_NAMES, key=row.__getitem__)
    if row["factor_intervals"][factor][0] <= 0:
        return []
    name = FACTOR_NAMES[factor].lower()
    return [f"Its largest part, {points(row[factor])} points, is {name}: {_FACTOR_MEANINGS[factor]}."]


def _amplify_context(data: Data) -> list[str]:
    return [
        f"Against a random mask the difference is {_difference(data['versus_random'])}.",
        f"The {data['config']['shots']}-shot prompt scores {percent(row_named(data, 'few-shot')['accuracy'])}%.",
    ]


def _decompose_context(data: Data, row: Row) -> list[str]:
    rivals = [each for each in rows_of(data)[1:] if each["uses_gold_label"] == row["uses_gold_label"]]
    context = [f"It is the highest of {len(rivals)} conditions, which tends to flatter its gain."]
    probe = ["It reads each query's gold label, so it is a probe and not a method."]
    return context * (len(rivals) > 1) + probe * row["uses_gold_label"]
