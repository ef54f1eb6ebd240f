"""What `predict` will do with a run: the row that it uses, and how a least confidence trades answers for accuracy."""

from icl_engine.report.figures import percent
from icl_engine.report.tables.run import Table
from icl_engine.results.run import RunResults

HELD_OUT_METRICS = {"accuracy": "accuracy", "macro_f1": "macro-F1"}
LISTED_CONFIDENCES = (0.0, 0.5, 0.7, 0.8, 0.9, 0.95)
TERMS = (
    ("Held-out", "Training rows that the condition had not learned from when it answered them."),
    (
        "--min-confidence",
        "With this flag, predict leaves a row empty if its answer has a lower chance of being right.",
    ),
)


def held_out_table(data: RunResults) -> list[Table]:
    if not (held_out := data.held_out):
        return []
    lines = [
        [name, percent(score)]
        for name, score in sorted(held_out.scores.items(), key=lambda pair: -round(pair[1], 9))
    ]
    metric = HELD_OUT_METRICS[held_out.metric]
    title = f"The {metric} on {held_out.rows:,} held-out training rows (%), by which predict chooses"
    return [Table(title, ["Condition", "Score"], lines)]


def coverage_table(data: RunResults) -> list[Table]:
    if not data.held_out or not data.held_out.coverage:
        return []
    listed = (x for x in data.held_out.coverage if x.min_confidence in LISTED_CONFIDENCES)
    lines = [[f"{x.min_confidence:g}", percent(x.answered), percent(x.accuracy)] for x in listed]
    title = f"The test rows that {data.held_out.best} answers, and its accuracy on them (%)"
    return [Table(title, ["--min-confidence", "Answered", "Accuracy"], lines)]
