"""Several runs side by side, paired wherever they answered the same examples."""

import math
from collections.abc import Sequence

import numpy as np

from icl_engine.records import Record
from icl_engine.report.figures import in_words, leading_row, metric_name, percent, points, verdict
from icl_engine.report.runs import Run
from icl_engine.report.tables import Table
from icl_engine.results.run import AmplifyResults, DecomposeRow, Response, named
from icl_engine.scoring.control import margin
from icl_engine.scoring.intervals import Interval, difference_interval, mean_copies, widened
from icl_engine.scoring.parsing.matching import exact_match
from icl_engine.scoring.parsing.thinking import without_thinking
from icl_engine.scoring.parsing.words import copy_key


class Difference(Record):
    condition: str
    against: str
    n: int
    difference: float | None
    interval: Interval | None


class Pairing(Record):
    run: str
    against: str
    measure: str
    not_paired: str | None  # the reason
    differences: list[Difference]
    finding: str  # which is better, in words


def side_by_side(runs: Sequence[Run]) -> Table:
    cells = [
        {row.marked_name: percent(row.accuracy, row.interval) for row in run.data.every_row} for run in runs
    ]
    conditions = dict.fromkeys(condition for each in cells for condition in each)
    rows = [
        ["Task", *(run.data.task.name for run in runs)],
        ["Model", *(run.data.model for run in runs)],
        ["Metric", *(metric_name(run.data) for run in runs)],
        *([condition, *(each.get(condition, percent(None)) for each in cells)] for condition in conditions),
    ]
    return Table("Each run's scores (%), with 95% intervals", ["", *(run.name for run in runs)], rows)


def paired_differences(runs: Sequence[Run]) -> list[Pairing]:
    """Each later run against the first that it can be paired with, or else the reason why there is none."""
    found = []
    for index, run in enumerate(runs[1:], 1):
        first = min(runs[:index], key=lambda x: (_obstacle(x, run) is not None, x.test_set != run.test_set))
        obstacle = _obstacle(first, run)
        differences = [] if obstacle else [_difference(first, run, *x) for x in _pairs(first, run)]
        found.append(
            Pairing(
                run=run.name,
                against=first.name,
                measure=_measure(first, run),
                not_paired=obstacle,
                differences=differences,
                finding=f"{run.name} is not paired with {first.name}: {obstacle}."
                if obstacle
                else _finding(first, run, differences),
            )
        )
    return found


def _finding(first: Run, second: Run, differences: Sequence[Difference]) -> str:
    """Of the conditions that the runs' own findings are about, or of the nearest pair that was compared."""
    old, new = leading_row(first.data).name, leading_row(second.data).name
    chosen = max(differences, key=lambda x: (x.against == old) + (x.condition == new), default=None)
    if not chosen or chosen.difference is None or not chosen.interval:
        return f"{second.name} cannot be compared with {first.name}: they have no responses in common."
    names = [f"{second.name} ({chosen.condition})", f"{first.name} ({chosen.against})"]
    difference, (low, high) = chosen.difference, chosen.interval
    if difference < 0:
        names, difference, low, high = names[::-1], -difference, -high, -low
    amount = f"{in_words(difference, (low, high))} of {_measure(first, second)}"
    if low > 0:
        return f"{names[0]} is better than {names[1]}, by more than chance: {amount}."
    if difference < 1e-9:
        return f"Neither {names[0]} nor {names[1]} is better: {amount}."
    return f"{names[0]} is ahead of {names[1]}, but that could be chance: {amount}."


def _obstacle(first: Run, second: Run) -> str | None:
    if first.test_set != second.test_set:
        return "they were not tested on the same examples"
    if (first.data.task.kind, first.data.task.metric) != (second.data.task.kind, second.data.task.metric):
        return "their tasks are scored differently"
    return None


def _is_rescored(first: Run, second: Run) -> bool:
    """`decompose` finds a label anywhere in a response, so beside `amplify` it is scored anew, by exact match."""
    return first.data.kind != second.data.kind and first.data.task.metric == "accuracy"


def _measure(first: Run, run: Run) -> str:
    """F1 and BLEU of a whole test set are no means of the examples' scores, which are all that is stored."""
    name = "accuracy by exact match" if _is_rescored(first, run) else metric_name(run.data)
    return f"the mean of each example's own {name}" if run.data.task.metric in ("f1", "bleu-2") else name


def _pairs(first: Run, second: Run) -> list[tuple[str, str]]:
    """The conditions that both have, and the two that their findings are about.

    A mask is set against every condition of a `decompose` run, in the same reading.
    """
    shared = [(name, name) for name in second.responses if name in first.responses]
    if isinstance(first.data, AmplifyResults) != isinstance(second.data, AmplifyResults):
        is_first = isinstance(first.data, AmplifyResults)
        amplify, other = (first, second) if is_first else (second, first)
        rivals = [(named("amplified", row.reading), row.name) for row in other.data.rows]
        return shared + [
            pair if is_first else (pair[1], pair[0]) for pair in rivals if pair[0] in amplify.responses
        ]
    leading = leading_row(first.data).name, leading_row(second.data).name
    return shared if leading[0] in second.responses and leading[1] in first.responses else [*shared, leading]


def _difference(first: Run, second: Run, against: str, condition: str) -> Difference:
    exactly = _is_rescored(first, second)
    changes = _scores(second, condition, exactly) - _scores(first, against, exactly)
    paired = np.flatnonzero(~np.isnan(changes))
    changes, examples = changes[paired], [first.test_set[index] for index in paired]
    difference, interval = None, None
    if len(changes):
        difference = float(changes.mean())
        margins = math.hypot(_margin(second, condition), _margin(first, against))
        copies = mean_copies((example.group, copy_key(example.text)) for example in examples)
        interval = widened(difference, difference_interval(changes, copies=copies), margins)
    return Difference(
        condition=condition, against=against, n=len(changes), difference=difference, interval=interval
    )


def _margin(run: Run, condition: str) -> float:
    """What the random control's draws add to an interval."""
    row = next(row for row in run.data.every_row if row.name == condition)
    return margin(row.seed_accuracies or ()) if row.condition == "random" else 0.0


def _scores(run: Run, condition: str, exactly: bool) -> np.ndarray:
    """Each example's mean over seeds; NaN where a response is missing."""
    row = next(row for row in run.data.every_row if row.name == condition)
    is_one_line = not any("\n" in answer for example in run.examples for answer in example.answers)

    def score(response: Response) -> float | None:
        if not exactly or response.response is None or not isinstance(row, DecomposeRow):
            return response.score
        text = response.response
        if row.placement == "plain" and is_one_line:  # where amplify stops
            text = text.partition("\n")[0]
        return exact_match(without_thinking(text), response.answers)

    scores = [list(map(score, each)) for each in run.responses[condition].values()]
    return np.array(scores, float).mean(axis=0)[run.order]


def difference_tables(paired: Sequence[Pairing]) -> list[Table]:
    def line(each: Difference) -> list[str]:
        names = " minus ".join(dict.fromkeys([each.condition, each.against]))
        return [names, points(each.difference, each.interval), verdict(each.interval), f"{each.n:,}"]

    return [
        Table(
            f"{pair.run} minus {pair.against}: {pair.measure} (points), with paired 95% intervals",
            ["Condition", "Difference", "Verdict", "n"],
            [line(each) for each in pair.differences],
        )
        for pair in paired
        if pair.differences
    ]


def which_is_better(paired: Sequence[Pairing]) -> list[str]:
    """A sentence for each pairing, those with a difference first."""
    return [pair.finding for pair in sorted(paired, key=lambda pair: pair.not_paired is not None)]
