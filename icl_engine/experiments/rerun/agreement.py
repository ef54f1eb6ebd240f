"""Comparing the responses and the scores of a repeat with the original's."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from icl_engine.choices import READINGS
from icl_engine.experiments.rerun.original import Original
from icl_engine.results.rerun import Agreement, ScoreChange
from icl_engine.results.responses import Ranking, Response
from icl_engine.results.run import RunResults
from icl_engine.scoring.intervals import Interval

ROUNDING = 1e-12  # a score that is summed in another order may change by so much


class _Key(NamedTuple):
    """What pairs two responses. It has the text and not the row's number, which moves when the data changes."""

    condition: str
    draw: tuple[int, int]
    text: str
    copy: int  # among the test rows that have this text


def agreement_of(pairs: Iterable[tuple[Original, RunResults, Sequence[Response]]]) -> Agreement:
    """Compare each original with the results and the responses of its repeat."""
    counts, probability_change = Counter[str](), 0.0
    changes: list[ScoreChange] = []
    added_conditions: dict[str, None] = {}
    for original, record, responses in pairs:
        before, after = _by_key(original.responses()), _by_key(responses)
        both = [(before[key], after[key]) for key in before if key in after]
        passes, conditions = {(x.condition, x.draw) for x in before}, {x.condition for x in before}
        counts.update(
            responses=len(before),
            differing=sum(not _are_same(*pair) for pair in both),
            missing=len(before) - len(both),
            added=sum(key not in before and (key.condition, key.draw) in passes for key in after),
        )
        probability_change = max(
            [probability_change, *(x for pair in both for x in _probability_changes(*pair))]
        )
        added_conditions |= dict.fromkeys(key.condition for key in after if key.condition not in conditions)
        changes += _score_changes(original, record)
    return Agreement(
        agrees=not (counts["differing"] or counts["missing"] or counts["added"] or changes),
        **counts,
        probability_change=probability_change,
        score_changes=sorted(changes, key=lambda each: -abs(each.change)),
        added_conditions=list(added_conditions),
    )


def _by_key(responses: Iterable[Response]) -> dict[_Key, Response]:
    copies, keyed = Counter[_Key](), {}
    for x in responses:
        first = _Key(x.condition, (x.seed or 0, x.order or 0), x.text, 0)  # a single draw may have no number
        keyed[first._replace(copy=copies[first])] = x
        copies[first] += 1
    return keyed


def _rankings(before: Response, after: Response) -> list[tuple[Ranking, Ranking | None]]:
    return [(getattr(before, x), getattr(after, x)) for x in READINGS if x != "free" and before.has(x)]


def _are_same(before: Response, after: Response) -> bool:
    if any(getattr(before, x) != getattr(after, x) for x in ("response", "category", "label", "score")):
        return False
    return all(
        new and (old.label, old.score) == (new.label, new.score) for old, new in _rankings(before, after)
    )


def _probability_changes(before: Response, after: Response) -> Iterator[float]:
    for old, new in _rankings(before, after):
        if new:
            yield from (abs(x - new.probabilities.get(label, 0)) for label, x in old.probabilities.items())


def _scores(record: RunResults) -> dict[str, tuple[float, Interval | None]]:
    """Return each row's score and each vote, which depends on no response. Gains and factors follow from responses."""
    scores = {row.name: (row.accuracy, row.interval) for row in record.rows if row.accuracy is not None}
    votes = {f"the vote of {x.name}": (x.vote, x.vote_interval) for x in record.rows if x.vote is not None}
    return scores | votes


def _score_changes(original: Original, record: RunResults) -> Iterator[ScoreChange]:
    now, run = _scores(record), original.entry.folder if original.entry else None
    for name, (before, interval) in _scores(original.record).items():
        if name in now and abs((after := now[name][0]) - before) > ROUNDING:
            yield ScoreChange(run=run, row=name, before=before, interval=interval, after=after)
