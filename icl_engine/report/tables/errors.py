"""Where a run's leading condition goes wrong: by label, and row by row."""

from collections.abc import Sequence

from icl_engine.report.figures import is_only_free, leading_row, percent
from icl_engine.report.tables.run import Table
from icl_engine.results.run import Errors, RunResults
from icl_engine.scoring.label_errors import LabelScore, excerpt

NO_LABEL_NAME, OTHER_LABELS = "(no label)", "(others)"
_MOST_LISTED, _MISTAKES_LISTED, _BRIEF_EXCERPT = 12, 3, 90  # in a terminal
_EXCERPT = 300  # characters

TERMS = (
    ("Support", "How many test examples have the label as their true answer, summed over seeds and orders."),
    ("Recall", "The share of a label's examples that were given that label."),
    ("Precision", "The share of the examples given a label that have it."),
    ("Macro-F1", "Balances the two, and counts a rare label as much as a common one."),
    (
        "Probability",
        "The model's own for its answer, among the labels. A sure mistake may be a mislabelled row.",
    ),
    (NO_LABEL_NAME, "The response was no label in the expected form."),
    (OTHER_LABELS, "The labels that have no column of their own."),
)


def leading_errors(data: RunResults, name: str | None = None) -> Errors | None:
    """Return the errors of the row with the given name, by default of the row that the finding is about."""
    return next((each for each in data.errors if each.name == (name or leading_row(data).name)), None)


def never_predicted(data: RunResults) -> list[str]:
    if not (errors := leading_errors(data)) or not (labels := errors.never_predicted):
        return []
    which = "this label is" if len(labels) == 1 else f"these {len(labels)} labels are"
    return [f"Under {errors.name}, {which} never predicted: {', '.join(labels)}."]


def weakest_labels(errors: Errors, count: int) -> list[LabelScore]:
    """Return all labels in their order if they are few, or else those with the lowest recall."""
    if len(errors.labels) <= count:
        return errors.labels
    return sorted((x for x in errors.labels if x.n), key=lambda x: (x.recall, -x.n))[:count]


def label_table(data: RunResults, name: str | None = None, brief: bool = False) -> list[Table]:
    if not (errors := leading_errors(data, name)):
        return []
    shown = weakest_labels(errors, _MOST_LISTED) if brief else errors.labels
    which = "Each label" if len(shown) == len(errors.labels) else f"The {len(shown)} weakest labels"
    lines = [[x.label, f"{x.n:,}", percent(x.recall), percent(x.precision)] for x in shown]
    title = f"{which} under {errors.name} (%), where macro-F1 is {percent(errors.macro_f1)}"
    return [Table(title, ["Label", "Support", "Recall", "Precision"], lines)]


def label_tables(data: RunResults, brief: bool = False) -> list[Table]:
    """Tabulate the labels under the leading row, and where they are uneven under the row that predictions use too."""
    names = [leading_row(data).name]
    if data.held_out and data.rare_labels:
        names.append(data.as_predicted(data.best_row).name)
    return [table for name in dict.fromkeys(names) for table in label_table(data, name, brief)]


def macro_f1_table(data: RunResults) -> list[Table]:
    lines = [[x.name, percent(x.macro_f1), f"{len(x.never_predicted):,}"] for x in data.errors]
    return (
        [Table("Macro-F1 (%)", ["Condition", "Macro-F1", "Labels never predicted"], lines)] if lines else []
    )


def mistake_table(data: RunResults, examples: Sequence[tuple[int, str]] | None = None) -> list[Table]:
    """List the mistakes. `examples` has each test example's number and whole text; without it, the list is brief."""
    if not (errors := leading_errors(data)) or not errors.mistakes:
        return []
    mistakes = errors.mistakes if examples else errors.mistakes[:_MISTAKES_LISTED]
    is_ranked = any(each.probability is not None for each in mistakes)
    lines = []
    for each in mistakes:
        number, text = examples[each.index] if examples else (each.index, each.text)
        text = excerpt(text, _EXCERPT if examples else _BRIEF_EXCERPT)
        place = f"#{number}, {each.place}" if each.place else f"#{number}"
        said = f"{each.answer}, taken for {each.predicted or NO_LABEL_NAME}"
        lines.append([f"{place} ({said}): {text}", *([percent(each.probability)] if is_ranked else [])])
    if is_ranked:
        return [Table(f"The most confident mistakes under {errors.name}", ["Example", "Probability"], lines)]
    advice = "; ranked reading would sort them" if data.task.scorer.ranks and is_only_free(data) else ""
    return [Table(f"The first mistakes under {errors.name}{advice}", ["Example"], lines)]
