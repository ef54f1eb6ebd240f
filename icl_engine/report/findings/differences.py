"""Several runs side by side, paired wherever they answered the same examples."""

from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any

from pydantic import Field

from icl_engine.choices import READINGS
from icl_engine.records import Record
from icl_engine.report.figures import ABSENT, in_words, metric_name, percent, points, verdict
from icl_engine.report.findings.run import one_draw
from icl_engine.report.rescoring import MEAN_SCORE, by_own_scores, obstacle
from icl_engine.report.runs import Run
from icl_engine.report.tables.run import Table, marks
from icl_engine.results.row import Row, row_name
from icl_engine.scoring.intervals import Interval
from icl_engine.scoring.summary import ROUNDING, Gain, gain_between

_NOT_COMPARED = ("task", "test", "model_identity")  # paired runs have the same test examples
_TOO_LONG = ("instruction", "label_words", "template", "rewrites")  # to quote


class Difference(Record):
    condition: str
    against: str
    n: int
    accuracy: float | None = None  # of `condition`, on the n examples that both answered
    against_accuracy: float | None = None
    difference: float | None
    interval: Interval | None
    best_of: tuple[int, int] | None = None  # how many conditions each side was picked from, if from several

    def reversed(self) -> "Difference":
        """Return the same difference, taken the other way round."""
        return Difference(
            condition=self.against,
            against=self.condition,
            n=self.n,
            accuracy=self.against_accuracy,
            against_accuracy=self.accuracy,
            difference=self.difference and -self.difference,
            interval=self.interval and (-self.interval[1], -self.interval[0]),
            best_of=self.best_of and self.best_of[::-1],
        )


class Pairing(Record):
    run: str
    against: str
    measure: str
    not_paired: str | None  # the reason
    differences: list[Difference]
    finding: str  # which is better and what differs, in words
    sentences: list[str] = Field(exclude=True)  # of the finding
    best: Difference | None = Field(None, exclude=True)  # that the finding rests on

    def leader_first(self) -> "Pairing":
        """Return the pairing as its finding states it: the run that is ahead, minus the other."""
        if not self.best or (self.best.difference or 0) >= 0:
            return self
        differences = [each.reversed() for each in self.differences]
        turned = {"run": self.against, "against": self.run, "best": self.best.reversed()}
        return self.model_copy(update=turned | {"differences": differences})


def side_by_side(runs: Sequence[Run]) -> Table:
    cells = [{row.marked_name: percent(row.accuracy, row.interval) for row in run.data.rows} for run in runs]
    conditions = dict.fromkeys(condition for each in cells for condition in each)
    rows = [
        ["Task", *(run.data.task.name for run in runs)],
        ["Model", *(run.data.model_label for run in runs)],
        ["Method", *(run.data.method or "demonstrations" for run in runs)],
        ["Placement", *(run.data.placement or ABSENT for run in runs)],
        ["Metric", *(_measure(run) for run in runs)],
        *([condition, *(each.get(condition, ABSENT) for each in cells)] for condition in conditions),
    ]
    return Table("Each run's scores (%), with 95% intervals", ["", *(run.name for run in runs)], rows)


def paired_differences(runs: Sequence[Run]) -> list[Pairing]:
    """Set each later run against the first that it can be paired with. The runs must be `scored_alike`."""
    runs, found = list(map(by_own_scores, runs)), []
    for index, run in enumerate(runs[1:], 1):
        first = min(runs[:index], key=lambda x: (obstacle(x, run) is not None, x.test_set != run.test_set))
        differences, best = [], None
        if reason := obstacle(first, run):
            sentences = [f"{run.name} is not paired with {first.name}: {reason}."]
        else:
            differences = [_difference(first, run, *rows) for rows in _pairs(first, run)]
            best = _best(first, run)
            differences += [best] if best and best not in differences else []
            sentences = [*_verdict(first, run, best), *_what_differs(first, run)]
        found.append(
            Pairing(
                run=run.name,
                against=first.name,
                measure=_measure(first, run),
                not_paired=reason,
                differences=differences,
                finding=" ".join(sentences),
                sentences=sentences,
                best=best,
            )
        )
    return found


def _measure(*runs: Run) -> str:
    return "accuracy by exact match" if any(run.is_rescored for run in runs) else metric_name(runs[-1].data)


def _pairs(first: Run, second: Run) -> list[tuple[Row, Row]]:
    """List the conditions that both runs have, and set a mask against every condition of a `decompose` run."""
    names = [(name, name) for name in second.responses]
    if first.data.is_amplify and not second.data.is_amplify:
        names += [(row_name("amplified", row.reading), row.name) for row in second.data.rows]
    if second.data.is_amplify and not first.data.is_amplify:
        names += [(row.name, row_name("amplified", row.reading)) for row in first.data.rows]
    return [
        (first.data.row(a), second.data.row(b))
        for a, b in names
        if a in first.responses and b in second.responses
    ]


def _difference(first: Run, second: Run, against: Row, row: Row, comparisons: int = 1) -> Difference:
    before, after = first.scores[against.name], second.scores[row.name]
    paired = sorted(set(before.complete) & set(after.complete))
    gain = gain_between(MEAN_SCORE, first.test_set, after, before, comparisons) if paired else None
    return Difference(
        condition=row.name,
        against=against.name,
        n=len(paired),
        accuracy=after.arrays(paired).counts.mean() if paired else None,
        against_accuracy=before.arrays(paired).counts.mean() if paired else None,
        difference=gain.gain if gain else None,
        interval=gain.gain_interval if gain else None,
        best_of=None,
    )


def _candidates(run: Run, other: Run) -> list[Row]:
    """List the rows that could be a run's best, from the highest score down, in a reading that both runs have."""
    own, theirs = ({row.reading for row in each.data.rows} for each in (run, other))
    reading = next(each for each in READINGS if each in (own & theirs or own))
    rows = [row for row in run.data.rows if row.reading == reading and row.accuracy is not None]
    if run.data.is_amplify:
        return [row for row in rows if row.condition == "amplified"]
    rows = [row for row in rows if not row.uses_gold_label] or rows
    rows = [row for row in rows if row.n >= row.missing] or rows  # a few responses may all be right by luck
    # A baseline competes only if it beats every condition that is measured from one.
    highest = max((row.accuracy or 0 for row in rows if not row.is_baseline), default=-1.0)
    rows = [row for row in rows if not row.is_baseline or (row.accuracy or 0) > highest]
    return sorted(rows, key=lambda row: (-(row.accuracy or 0), row.shots, row.name))


def _best(first: Run, second: Run) -> Difference | None:
    """Compare the best conditions of two runs, with an interval for the difference between the two true bests.

    That difference is the maximum over one run's conditions of the minimum over the other's. The same is taken of the
    lower and of the upper limits, after Bonferroni's correction for the number of conditions.
    """
    olds, news = _candidates(first, second), _candidates(second, first)
    comparisons = max(len(olds), len(news))
    found = {
        (new.name, old.name): _difference(first, second, old, new, comparisons)
        for new, old in product(news, olds)
    }
    best = next(iter(found.values()), None)
    if not best or not best.interval or comparisons == 1:
        return best
    limits = [[x for old in olds if (x := found[new.name, old.name].interval)] for new in news]
    low, high = (max(min(x[side] for x in own) for own in limits if own) for side in (0, 1))
    low, high = min(low, best.interval[0]), max(high, best.interval[1])  # pairs can differ in their examples
    return best.model_copy(update={"interval": (low, high), "best_of": (len(news), len(olds))})


def _verdict(first: Run, second: Run, best: Difference | None) -> Iterator[str]:
    if not best or best.difference is None or not best.interval:
        yield f"{second.name} cannot be compared with {first.name}: they have no responses in common."
        return
    if best.difference < 0:
        yield from _verdict(second, first, best.reversed())
        return
    names = [f"{second.name} ({best.condition})", f"{first.name} ({best.against})"]
    scores = [percent(best.accuracy), percent(best.against_accuracy)]
    gain = Gain(gain=best.difference, gain_interval=best.interval)
    draw = one_draw([second.data.row(best.condition), first.data.row(best.against)])
    amount = f"{in_words(gain)} of {_measure(first, second)}, {scores[0]}% against {scores[1]}%{draw}"
    if gain.is_clear:
        yield f"{names[0]} is better than {names[1]}, by more than chance: {amount}."
    elif gain.gain < ROUNDING:
        yield f"Neither {names[0]} nor {names[1]} is better: {amount}."
    else:
        yield f"{names[0]} is ahead of {names[1]}, but that could be chance: {amount}."
    if best.best_of:
        picked = zip((second.name, first.name), best.best_of, strict=True)
        among = " and ".join(
            f"the best of {count} conditions in {name}" for name, count in picked if count > 1
        )
        yield f"The interval allows for having picked {among}."


def _what_differs(first: Run, second: Run) -> Iterator[str]:
    def settings(run: Run) -> dict[str, str]:
        data = run.data
        own = {"model": data.model, "method": data.method or "demonstrations", "backend": data.backend}
        given = own | data.config | {"dtype": data.config.get("model_identity", {}).get("dtype")}
        given |= {"model": data.model_label, "instruction": data.task.instruction}
        return {key: _as_text(value) for key, value in given.items() if key not in _NOT_COMPARED}

    old, new = settings(first), settings(second)
    changed = [
        key if key in _TOO_LONG else f"{key} ({new[key]} against {old[key]})"
        for key in new
        if key in old and old[key] != new[key]
    ]
    if changed:
        yield f"{second.name} differs from {first.name} in {'; '.join(changed)}."


def _as_text(value: Any) -> str:
    """Write an option so that the order of a list makes no difference, and one value equals a list of it."""
    values = value if isinstance(value, list) else [value]
    return ", ".join(sorted(("default" if x is None else str(x) for x in values), key=lambda x: (len(x), x)))


def difference_tables(paired: Sequence[Pairing]) -> list[Table]:
    """Make a table for each pairing. It opens with the difference that the finding states, with the same sign."""

    def line(each: Difference) -> list[str]:
        names = " minus ".join(dict.fromkeys([each.condition, each.against]))
        names = f"The best of each: {names}" if each.best_of else names
        scores = f"{percent(each.accuracy)} - {percent(each.against_accuracy)}"
        return [names, points(each.difference, each.interval), verdict(each.interval), f"{each.n:,}", scores]

    return [
        Table(
            f"{pair.run} minus {pair.against}: {pair.measure} (points), with paired 95% intervals",
            ["Condition", "Difference", "Verdict", "n", "Scores"],
            [line(each) for each in sorted(pair.differences, key=lambda each: each != pair.best)],
        )
        for pair in map(Pairing.leader_first, paired)
        if pair.differences
    ]


def which_is_better(paired: Sequence[Pairing]) -> list[str]:
    """List the sentences of every pairing, with those that have a difference first."""
    ordered = sorted(paired, key=lambda pair: pair.not_paired is not None)
    return [text for pair in ordered for text in pair.sentences]


def comparison_notes(runs: Sequence[Run]) -> list[str]:
    rescored = [f"{run.name}: {run.data.notes[0]}" for run in runs if run.is_rescored]
    return marks(*(run.data for run in runs)) + rescored
