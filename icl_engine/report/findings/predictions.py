"""The sentences about a run's predictions: its rare labels, its best row, and what corrections bought."""

from icl_engine.report.figures import in_words, leading_row, percent
from icl_engine.report.tables.errors import leading_errors
from icl_engine.report.tables.predictions import HELD_OUT_METRICS
from icl_engine.results.row import Row
from icl_engine.results.run import RunResults
from icl_engine.scoring.summary import ROUNDING

_FREELY = (
    "The exported model writes its answer, and may give a rare label less often than `icl-engine predict`, "
    "which ranks the labels. Its README has each label's recall."
)


def in_prose(row: Row) -> str:
    return row.condition if row.reading == "free" else f"{row.condition} in the {row.reading} reading"


def by_label(data: RunResults, row: Row) -> str | None:
    """Give a row's macro-F1 and worst recall, where the labels are so uneven that accuracy would hide a failure."""
    if not data.rare_labels or not (errors := leading_errors(data, row.name)):
        return None
    worst = min((x for x in errors.labels if x.n), key=lambda x: (x.recall, x.n))
    recall = f"its worst recall is {percent(worst.recall)}%, for the label {worst.label!r}"
    return f"has a macro-F1 of {percent(errors.macro_f1)}%, and {recall}"


def best_row(data: RunResults) -> list[str]:
    """Say which row `predict` uses, and how that differs from the one of the run that this was trained from."""
    if not (held_out := data.held_out):
        return []
    row, metric = data.best_row, HELD_OUT_METRICS[held_out.metric]
    said = [
        f"Predictions use {in_prose(row)}, which had the best {metric} on {held_out.rows:,} held-out training rows."
    ]
    best = held_out.scores[held_out.best]
    if tied := [x for x, score in held_out.scores.items() if x != row.name and abs(score - best) <= ROUNDING]:
        rivals = " and ".join(in_prose(data.row(name)) for name in tied)
        said.append(f"On those rows it ties with {rivals}, and comes first in a fixed order of preference.")
    if row is not leading_row(data):
        said.append(f"On the test rows it scores {percent(data.as_predicted(row).accuracy)}%.")
    if earlier := data.versus_earlier:
        before = f"the predictions of {earlier.run} ({earlier.row}), at {percent(earlier.accuracy)}% on the same rows"
        said.append(f"Against {before}, the difference is {in_words(earlier)}.")
    return said


def not_the_best(data: RunResults, written: Row) -> str | None:
    """Say how the row that `export` has written falls short of what `predict` does, if it does."""
    if not (held_out := data.held_out):
        return None
    said = [_FREELY] if data.rare_labels else []
    if written.name != held_out.best:
        best = in_prose(data.best_row)
        said.insert(
            0, f"This is the row {written.name}, and not the run's best: `icl-engine predict` uses {best}."
        )
    if written.name != held_out.best and written.name in held_out.scores:
        own, of_best = (percent(held_out.scores[name]) for name in (written.name, held_out.best))
        measure = f"{HELD_OUT_METRICS[held_out.metric]} on {held_out.rows:,} held-out training rows"
        said.insert(1, f"In `predict`, the two have {own}% and {of_best}% {measure}.")
    return " ".join(said) or None
