"""What would make a run's figures mislead. Each is a warning when it is found, and a note in the results."""

import warnings
from collections.abc import Iterable, Sequence

from icl_engine.choices import REUSED
from icl_engine.evaluation.condition import Condition
from icl_engine.execution.session import Session
from icl_engine.results.responses import Response
from icl_engine.results.row import Row
from icl_engine.scoring.label_errors import Conflict, excerpt
from icl_engine.scoring.parsing.labels import OOS
from icl_engine.tasks.demonstrations.contexts import CONTEXT_ROWS
from icl_engine.tasks.task import Example, Task, text_key

CHECK_THE_TASK = "Check the instruction and the label words."
_MANY_REPEATS = 0.1  # of the test rows
_LABELS_NAMED = 3
_CONFLICTS_NAMED, _ROWS_NAMED = 3, 4


def warned(*notes: str | None) -> list[str]:
    found = [note for note in notes if note]
    for note in found:
        warnings.warn(note, stacklevel=2)
    return found


def of_session(session: Session) -> list[str]:
    """Return a session's own notes. An engine has warned of its fallbacks already, as it found them."""
    return warned(*session.notes) if session.is_paid else list(session.notes)


def repeated_rows(count: int, consequence: str) -> str | None:
    rows = "1 training row repeats" if count == 1 else f"{count:,} training rows repeat"
    return f"{rows} a test text. {consequence}" if count else None


def repeated_test_rows(test: Sequence[Example]) -> str | None:
    texts = len(set(map(text_key, test)))
    if len(test) - texts <= _MANY_REPEATS * len(test):
        return None
    return (
        f"The {len(test):,} test rows hold only {texts:,} different texts. "
        "Every row is scored, and the intervals are as wide as for the different texts alone."
    )


def conflicting_labels(conflicts: Sequence[Conflict]) -> str | None:
    if not conflicts:
        return None
    texts = "1 text has" if len(conflicts) == 1 else f"{len(conflicts):,} texts have"
    named = (
        f"{excerpt(each.text, 40)!r} is "
        + " and ".join(f"{row.label} ({row.place})" for row in each.rows[:_ROWS_NAMED])
        for each in conflicts[:_CONFLICTS_NAMED]
    )
    return (
        f"{texts} more than one label, in {sum(len(each.rows) for each in conflicts):,} rows: {'; '.join(named)}. "
        "`icl-engine tasks` lists them all."
    )


def missing_labels(
    task: Task, rows: Sequence[Example], pool: Sequence[Example], test: Sequence[Example]
) -> str | None:
    """Name the labels that no row of `rows` has. `rows` are the part of the training `pool` that is used."""
    if not task.scorer.classifies:
        return None
    used, available, tested = (
        {label for x in each for label in task.scorer.labels_of(x)} for each in (rows, pool, test)
    )
    if not (missing := sorted((available | tested) - used)):
        return None
    named = ", ".join(missing[:_LABELS_NAMED]) + (", ..." if len(missing) > _LABELS_NAMED else "")
    advice = "Raise --train." if available - used else "The task has no training row for the rest."
    return (
        f"The {len(rows):,} training rows cover {len(used)} of the {len(used) + len(missing)} labels "
        f"(none has {named}). {advice}"
    )


def few_labels_given(
    task: Task, responses: Iterable[Response], conditions: Iterable[str], advice: str
) -> str | None:
    """Name the worst of the few-shot `conditions`, if most of its responses hold no label."""
    categories: dict[str, list[str]] = {condition: [] for condition in conditions}
    for response in responses:
        if response.category and response.condition in categories:
            categories[response.condition].append(response.category)
    shares = {condition: found.count(OOS) / len(found) for condition, found in categories.items() if found}
    worst = max(shares, key=shares.__getitem__, default="")
    if not task.scorer.classifies or shares.get(worst, 0) <= 0.5:
        return None
    return f"Under {worst}, {shares[worst]:.0%} of the responses hold no label. {advice}"


def little_reuse(condition: Condition, test: Sequence[Example]) -> str | None:
    """Say if encoding the demonstrations of `retrieval-reused` costs more than computing them in every prompt."""
    if condition.selector.choice != REUSED:
        return None
    shown = [example for own in condition.selector.plan(test).shown for example in own]
    if not shown or len(shown) > (1 + CONTEXT_ROWS) * len(set(shown)):
        return None
    return (
        f"Under {REUSED}, a demonstration serves {len(shown) / len(set(shown)):.1f} queries on average, so exact "
        "retrieval would be faster. Reuse pays with more test rows, or a smaller --train."
    )


def unfinished_thinking(rows: Iterable[Row]) -> str | None:
    if not (count := sum(row.unfinished_thinking or 0 for row in rows)):
        return None
    return (
        f"{count:,} of the responses ended in unfinished thinking, which holds no answer and counts as wrong. "
        "Raise --max-new-tokens."
    )
