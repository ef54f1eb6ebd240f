"""A run's figures as tables of text."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import TypeVar

from icl_engine.report.figures import (
    ABSENT,
    FACTOR_NAMES,
    GOLD_LABEL_NOTE,
    TRANSITIONS,
    capitalised,
    compared,
    grouped,
    is_only_free,
    listed_rows,
    metric_name,
    percent,
    points,
    span,
    strongest_baseline,
)
from icl_engine.results.row import Named, Row, in_chosen_reading
from icl_engine.results.run import CellRecord, MaskRecord, RunResults, VectorRecord
from icl_engine.results.study import MeanRow
from icl_engine.scoring.parsing.labels import Category
from icl_engine.scoring.summary import Group

Line = TypeVar("Line", bound=Named)
Columns = dict[str, Callable[[Line], str]]


@dataclass(frozen=True)
class Table:
    """A table of text whose first column holds names, and whose other columns hold figures."""

    title: str
    headings: Sequence[str]
    rows: Sequence[Sequence[str]]


def by_condition(
    title: str, rows: Sequence[Line], columns: Mapping[str, Callable[[Line], str]]
) -> list[Table]:
    """Make a table with a line for each row, without the columns that hold no figure. With no figure, make none."""
    kept = {name: cell for name, cell in columns.items() if any(cell(row) != ABSENT for row in rows)}
    lines = [[row.marked_name, *(cell(row) for cell in kept.values())] for row in rows]
    return [Table(title, ["Condition", *kept], lines)] if kept else []


def summary_tables(data: RunResults) -> list[Table]:
    """Return the tables that fit a terminal of 80 columns."""
    return [
        *accuracy_table(data),
        *reading_table(data),
        *vote_table(data.main_rows),
        *spread_table(data),
        *factor_table(data),
        *response_table(data),
        *ending_table(data),
        *group_tables(data),
    ]


def accuracy_table(data: RunResults) -> list[Table]:
    rows = listed_rows(data)
    # The gain of a baseline in another reading is over zero-shot in that reading, which this table lacks.
    gains = {x.name: points(x.gain, x.gain_interval) for x in data.main_rows if not x.is_baseline}
    columns: Columns[Row] = {
        metric_name(data, capital=True): lambda row: percent(row.accuracy, row.interval),
        "Gain": lambda row: gains.get(row.name, ABSENT),
        "Labels used": lambda row: ABSENT if row.labels_used is None else f"{row.labels_used:,}",
        "n": lambda row: f"{row.n:,}",
        "Missing": lambda row: f"{row.missing:,}" if row.missing else ABSENT,
    }
    over = f" and gain over {data.measured_from} (points)" if gains else ""
    f1: Columns[Row] = {
        "Micro-F1": lambda row: percent(row.micro_f1),
        "Macro-F1": lambda row: percent(row.macro_f1),
    }
    title = f"{metric_name(data, capital=True)} (%){over}, with 95% intervals"
    return by_condition(title, rows, columns) + by_condition("F1 over the labels (%)", rows, f1)


def reading_table(data: RunResults) -> list[Table]:
    if len(data.rows) == len(data.main_rows):
        return []
    headings = [row.reading.capitalize() for row in data.readings_of(data.rows[0])]
    lines = [
        [row.name, *(percent(x.accuracy, x.interval) for x in data.readings_of(row))]
        for row in data.model_rows
    ]
    return [Table("Accuracy in each reading (%), with 95% intervals", ["Condition", *headings], lines)]


def vote_table(rows: Sequence[Row] | Sequence[MeanRow], subject: str = "Accuracy") -> list[Table]:
    """Set each row that retrieves beside what copying its demonstrations' labels would score."""
    lines = [
        [row.marked_name, percent(row.vote, row.vote_interval), points(lead.gain, lead.gain_interval)]
        for row in rows
        if (lead := row.versus_vote)
    ]
    title = f"{subject} of the demonstrations' vote (%), and the model's lead over it (points)"
    return [Table(title, ["Condition", "Vote", "Lead"], lines)] if lines else []


def spread_table(data: RunResults) -> list[Table]:
    if data.is_amplify:
        return []
    but_for_the_template = attrgetter(
        "setting", "demos", "shots", "style", "mask", "placement", "label_words", "reading"
    )
    alike = grouped(data.model_rows, but_for_the_template)
    columns: Columns[Row] = {
        "Orders": lambda row: _range(row.widest_orders),
        "Seeds": lambda row: _range(row.seed_accuracies or ()),
        "Templates": lambda row: _range(
            [x.accuracy for x in alike[but_for_the_template(row)] if x.accuracy is not None]
        ),
    }
    varied = [row for row in data.model_rows if any(cell(row) != ABSENT for cell in columns.values())]
    return by_condition(f"The spread of {metric_name(data)}: lowest and highest (%)", varied, columns)


def _range(scores: Sequence[float]) -> str:
    return f"{percent(min(scores))} to {percent(max(scores))}" if len(scores) > 1 else ABSENT


def factor_table(data: RunResults, intervals: bool = False) -> list[Table]:
    def cell(key: str) -> Callable[[Row], str]:
        return lambda row: points(
            getattr(row, key), (row.factor_intervals or {}).get(key) if intervals else None
        )

    names = FACTOR_NAMES | {"indistinguishable": "Right pairs"}
    spans = not data.task.scorer.classifies
    title = (
        "Faults removed and right pairs gained, per 100 sentences" if spans else "The gain by factor (points)"
    )
    return by_condition(title, compared(data), {name: cell(key) for key, name in names.items()})


def response_table(data: RunResults) -> list[Table]:
    rows = data.model_rows

    def transition(key: str) -> Callable[[Row], str]:
        return lambda row: percent(None if row.is_baseline else (row.transitions or {}).get(key))

    columns: Columns[Row] = {
        "ISIF": lambda row: percent(row.isif),
        "New ISIF": lambda row: percent(None if row.is_baseline else row.new_isif),
        **{key.upper(): transition(key) for key in TRANSITIONS},
        "Both ISIF": lambda row: (
            ABSENT if row.is_baseline or not row.isif_in_both else f"{row.isif_in_both:,}"
        ),
        "Contains": lambda row: percent(row.contains),
    }
    title = "Responses that are a label in the expected form (ISIF), and how they changed (%)"
    if not data.task.scorer.categories:
        title = "Responses that contain an answer, whatever else they say (%)"
    return by_condition(title, rows, columns)


def ending_table(data: RunResults) -> list[Table]:
    """Count the responses that did not end by themselves, if there are any."""
    if not any(row.cut or row.unfinished_thinking for row in data.model_rows):
        return []
    columns: Columns[Row] = {
        "Cut": lambda row: f"{row.cut or 0:,}",
        "Unfinished thinking": lambda row: (
            f"{row.unfinished_thinking:,}" if row.unfinished_thinking else ABSENT
        ),
        "Responses": lambda row: f"{(row.n + row.missing) * row.passes:,}",
    }
    written = [row for row in data.model_rows if row.reading == "free"]
    return by_condition(f"Responses cut at the limit of {data.max_new_tokens} tokens", written, columns)


def flow_table(data: RunResults) -> list[Table]:
    def cell(old: Category, new: Category) -> Callable[[Row], str]:
        return lambda row: percent(row.flow[old][new] if row.flow else None)

    rows = [row for row in compared(data) if row.flow]
    kinds = list(rows[0].flow or ()) if rows else []
    columns = {f"{old} → {new}".upper(): cell(old, new) for old in kinds for new in kinds}
    return by_condition(f"Each move from {data.measured_from} (% of examples)", rows, columns)


def group_tables(data: RunResults) -> Iterator[Table]:
    columns = [(row, row.groups) for row in data.main_rows if row.groups]
    size = 4 if data.is_amplify else 3  # as many conditions as fit 80 columns

    def cell(row: Row, figures: Group) -> str:
        no_gain = row.is_baseline or figures.gain is None
        return percent(figures.accuracy) + ("" if no_gain else f" ({points(figures.gain)})")

    for some in (columns[start : start + size] for start in range(0, len(columns), size)):
        lines = [
            [name, span([of[name].n for _, of in some]), *(cell(row, of[name]) for row, of in some)]
            for name in data.model_rows[0].groups or ()
        ]
        title = f"{metric_name(data, capital=True)} by group (%), with the gain (points)"
        yield Table(title, ["Group", "n", *(row.marked_name for row, _ in some)], lines)


def facts(data: RunResults) -> list[tuple[str, str]]:
    """List the figures that belong to no one condition."""
    found = [("Model", data.model_label)]
    if data.revision and data.commit and data.commit != data.revision:
        found.append(("Commit", data.commit))
    found.append(("Backend", data.backend))
    if data.placement:
        found.append(("Placement", data.placement + _placement_reason(data)))
    if data.majority is not None:
        found.append(("Commonest answer", f"{percent(data.majority)}% of the test examples"))
    if data.is_amplify:
        return found + list(_amplify_facts(data))
    if (seeds := max(len(row.seeds) for row in data.rows)) > 1:
        found.append(("Seeds", f"{seeds}, averaged wherever a choice is random"))
    templates = data.config.get("template") or {}
    found += [(capitalised(name), text) for name, text in templates.items() if text]
    for name, words in (data.config.get("label_words") or {}).items():
        if words != data.task.labels:
            pairs = zip(data.task.labels, words, strict=False)
            found.append((f"Labels: {name}", ", ".join(f"{label} is {word}" for label, word in pairs)))
    if usage := data.usage:
        found.append(
            ("Tokens used", f"{usage.prompt_tokens:,} in prompts, {usage.completion_tokens:,} in responses")
        )
    return found


def _placement_reason(data: RunResults) -> str:
    if not (trial := data.placement_trial):
        return ""
    scores = f"{percent(trial.turns)}% against {percent(trial.system)}% on {trial.rows} training rows"
    if data.placement == "turns":
        return f", as it beat system ({scores})"
    return f", as turns was not {'clearly ' * (trial.turns > trial.system)}better ({scores})"


def _amplify_facts(data: RunResults) -> Iterator[tuple[str, str]]:
    baselines = [
        in_chosen_reading(data.readings_of(row))
        for row in data.model_rows
        if row.training_accuracy is not None
    ]
    if strongest := strongest_baseline(data):
        yield "Strongest baseline", f"{strongest.name}, at {percent(strongest.accuracy)}%"
    if baselines:
        yield "Best on training rows", ", ".join(f"{row.reading} for {row.condition}" for row in baselines)
    masked = data.row("amplified")
    undefined = "undefined, as few-shot is not clearly better than zero-shot"
    yield (
        "Gap closed",
        undefined if masked.gap_closed is None else f"{masked.gap_closed:z.0%} of few-shot's gain",
    )
    if versus := masked.versus_random:
        yield "Gain over random", f"{points(versus.gain, versus.gain_interval)} points"
    if len(draws := data.row("random").seed_accuracies or ()) > 1:
        yield (
            f"Random {data.subject}s",
            f"{len(draws)}, scoring from {percent(min(draws))}% to {percent(max(draws))}%",
        )
    else:
        yield "Random masks", "1, so the intervals leave out how much they differ"
    if weights := data.combination:
        yield (
            "Weights in combined",
            f"{weights.mask:.2f} for the {data.subject}, {weights.embeddings:.2f} for embeddings",
        )
    yield "Prompt tokens saved", f"{percent(data.prompt_tokens_saved)}% against few-shot"
    for vector in data.vectors:
        name, rows = (
            f"Vector for {vector.category}" if vector.category else "Vector",
            f"{vector.train_rows:,} training rows",
        )
        if vector.mixing:
            yield name, f"{data.method}, in every sublayer, {vector.mixing.steps:,} steps on {rows}"
            continue
        heads = f" from {len(vector.heads)} heads" if vector.heads else ""
        chosen_on = f"the best of {len(vector.layers)} on {rows}"
        yield name, f"{data.method}{heads}, of norm {vector.norm:,.1f}, at layer {vector.layer}, {chosen_on}"
        if tie := layer_tie(vector):
            yield "Tie", tie
    for mask in data.masks:
        parts, grid = [data.method], mask.grid
        if mask.p is not None:
            parts.append(f"p = {mask.p:g}, alpha = {mask.alpha:g}")
        elif grid:
            parts.append("no winner")
        if mask.tuning:
            parts.append(f"{mask.tuning.steps} steps")
        if grid:
            parts.append(f"{grid.search} search of {len(grid.cells)} cells")
        if grid or mask.tuning:
            parts[-1] += f" on {mask.train_rows:,} training rows"
        if mask.tuning and mask.tuning.unlabelled_rows:
            parts.append(f"with {mask.tuning.unlabelled_rows:,} unlabelled inputs")
        yield f"Mask for {mask.category}" if mask.category else "Mask", ", ".join(parts)
        if tie := cell_tie(mask):
            yield "Tie", tie
        if grid and grid.rechecked is not None:
            yield "Screening", f"{grid.rechecked:,} of {grid.trials:,} trials were computed again in float32"
        if grid and grid.search == "race":
            bound = percent(grid.loss_bound)
            yield "Race's loss bound", f"{bound} points of training accuracy against the full search (95%)"


def best_cells(mask: MaskRecord) -> list[CellRecord]:
    """Return the cells that have the winner's accuracy, in the order of the grid."""
    if not mask.grid or mask.p is None:
        return []
    best = max(cell.accuracy or 0 for cell in mask.grid.cells)
    return [cell for cell in mask.grid.cells if cell.accuracy == best]


def cell_tie(mask: MaskRecord) -> str:
    """Say why the winner of a grid won, if other cells score as much."""
    if len(tied := best_cells(mask)) < 2:
        return ""
    which = "the first in the order of --ps, and then of --alphas"
    if tied[0] == min(tied, key=attrgetter("p", "alpha")):
        which = "the first in the grid, which has the smallest p and then the smallest alpha"
    return f"{len(tied)} cells score {percent(tied[0].accuracy)}%. The winner is {which}."


def layer_tie(vector: VectorRecord) -> str:
    """Say why a vector's layer was chosen, if other layers score as much."""
    scores = [each.accuracy for each in vector.layers]
    if not scores or (count := scores.count(max(scores))) < 2:
        return ""
    return (
        f"{count} layers score {percent(max(scores))}%. "
        f"Of these, layer {vector.layer} makes the right answers likeliest."
    )


def marks(*results: RunResults) -> list[str]:
    if any(row.uses_gold_label for data in results for row in data.main_rows):
        return [GOLD_LABEL_NOTE]
    return []


def notes(data: RunResults) -> list[str]:
    return marks(data) + _baseline_advice(data) + data.notes


def _baseline_advice(data: RunResults) -> list[str]:
    first = data.model_rows[0]
    if data.is_amplify or not data.task.scorer.ranks or first.isif != 0 or not compared(data):
        return []
    ranking = ", or add --reading free,ranked" if is_only_free(data) else ""
    return [
        f"Under {first.condition} no response is a label in the expected form, so no gain can show as "
        f"discrimination in the free reading. Measure from another condition with --baseline{ranking}."
    ]
