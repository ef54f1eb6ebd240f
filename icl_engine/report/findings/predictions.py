"""The sentences about a run's predictions: its rare labels, its best row, and what corrections bought."""

from icl_engine.report.figures import in_words, leading_row, percent
from icl_engine.report.tables.errors import leading_errors
from icl_engine.report.tables.predictions import HELD_OUT_METRICS
from icl_engine.results.row import Row
from icl_engine.results.run import RunResults

_FREELY = (
    "This model writes its answer freely, and may give a rare label less often than `icl-engine predict`, "
    "which ranks the labels. Its README has each label's recall."
)


def by_label(data: RunResults, row: Row) -> str | None:
    """Give a row's macro-F1 and worst recall, where the labels are so uneven that accuracy would hide a failure."""
    if not data.rare_labels or not (errors := leading_errors(data, row.name)):
        return None
    worst = min((x for x in errors.labels if x.n), key=lambda x: (x.recall, x.n))
    recall = f"its worst recall is {percent(worst.recall)}%, for {worst.label}"
    return f"has a macro-F1 of {percent(errors.macro_f1)}%, and {recall}"


def best_row(data: RunResults) -> list[str]:
    """Say which row `predict` uses, and how that differs from the one of the run that this was trained from."""
    if not (held_out := data.held_out):
        return []
    row, metric = data.best_row, HELD_OUT_METRICS[held_out.metric]
    said = [
        f"Predictions use {row.name}, which had the best {metric} on {held_out.rows:,} held-out training rows."
    ]
    if row is not leading_row(data):
        said.append(f"On the test rows it scores {percent(data.as_predicted(row).accuracy)}%.")
    if earlier := data.versus_earlier:
        before = f"{earlier.row} of {earlier.run}, at {percent(earlier.accuracy)}% on the same test rows"
        said.append(f"Against {before}, the difference is {in_words(earlier)}.")
    return said


def not_the_best(data: RunResults, written: Row) -> str | None:
    """Say that the row which `export` has written is not the one that `predict` uses, if it is not."""
    if not (held_out := data.held_out):
        return None
    if written.name == held_out.best:
        return _FREELY if data.rare_labels else None
    best, own = (percent(held_out.scores[name]) for name in (held_out.best, written.name))
    scores = f"{held_out.best} has {'the same' if best == own else f'{best}%'}"
    return (
        f"This is the row {written.name}, and not the run's best. On {held_out.rows:,} held-out training rows its "
        f"{HELD_OUT_METRICS[held_out.metric]} is {own}%, and {scores}. `icl-engine predict` uses {held_out.best}."
    )
