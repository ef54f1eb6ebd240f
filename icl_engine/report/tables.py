"""A run's figures as tables of text, the same for the terminal, a notebook and the page."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from icl_engine.report.figures import (
    ABSENT,
    FACTOR_NAMES,
    Data,
    Row,
    condition_name,
    metric_name,
    percent,
    points,
    row_named,
    rows_of,
)

Columns = Mapping[str, Callable[[Row], str]]


@dataclass(frozen=True)
class Table:
    """The first column holds names, and the others figures."""

    title: str
    headings: Sequence[str]
    rows: Sequence[Sequence[str]]


def by_condition(title: str, rows: Sequence[Row], columns: Columns) -> list[Table]:
    """A table without the columns that hold no figure, or no table if none does."""
    kept = {name: cell for name, cell in columns.items() if any(cell(row) != ABSENT for row in rows)}
    lines = [[condition_name(row), *(cell(row) for cell in kept.values())] for row in rows]
    return [Table(title, ["Condition", *kept], lines)] if kept else []


def summary_tables(data: Data) -> list[Table]:
    """What fits 80 columns."""
    return [*accuracy_table(data), *factor_table(data), *response_table(data), *group_tables(data)]


def accuracy_table(data: Data) -> list[Table]:
    rows = rows_of(data)
    columns: Columns = {
        metric_name(data, capital=True): lambda row: percent(row["accuracy"], row["interval"]),
        "Gain": lambda row: ABSENT if row is rows[0] else points(row["gain"], row["gain_interval"]),
        "Labels used": lambda row: f"{row['labels_used']:,}" if "labels_used" in row else ABSENT,
        "n": lambda row: f"{row['n']:,}",
        "Missing": lambda row: f"{row['missing']:,}" if row["missing"] else ABSENT,
    }
    title = f"{metric_name(data, capital=True)} (%) and gain over zero-shot (points), with 95% intervals"
    return by_condition(title, rows, columns)


def factor_table(data: Data, intervals: bool = False) -> list[Table]:
    def cell(key: str) -> Callable[[Row], str]:
        return lambda row: points(row[key], (row["factor_intervals"] or {}).get(key) if intervals else None)

    names = FACTOR_NAMES | {"indistinguishable": "Right pairs"}
    spans = data["task"]["kind"] == "spans"
    title = (
        "Faults removed and right pairs gained, per 100 sentences" if spans else "The gain by factor (points)"
    )
    return by_condition(title, rows_of(data)[1:], {name: cell(key) for key, name in names.items()})


def response_table(data: Data) -> list[Table]:
    rows = rows_of(data)

    def transition(key: str) -> Callable[[Row], str]:
        return lambda row: percent(None if row is rows[0] else (row["transitions"] or {}).get(key))

    columns: Columns = {
        "ISIF": lambda row: percent(row["isif"]),
        "New ISIF": lambda row: percent(None if row is rows[0] else row["new_isif"]),
        **{key.upper(): transition(key) for key in ("r2r", "w2w", "w2r", "r2w")},
        "Contains": lambda row: percent(row["contains"]),
    }
    title = "Responses that are a label in the expected form (ISIF), and how they changed (%)"
    if data["task"]["kind"] == "open":
        title = "Responses that contain an answer, whatever else they say (%)"
    return by_condition(title, rows, columns)


def flow_table(data: Data) -> list[Table]:
    def cell(old: str, new: str) -> Callable[[Row], str]:
        return lambda row: percent(row["flow"][old][new])

    rows = [row for row in rows_of(data)[1:] if row["flow"]]
    kinds = list(rows[0]["flow"]) if rows else []
    columns = {f"{old} → {new}".upper(): cell(old, new) for old in kinds for new in kinds}
    return by_condition("Each move from zero-shot (% of examples)", rows, columns)


def group_tables(data: Data) -> Iterator[Table]:
    baseline = rows_of(data)[0]
    rows = [row for row in rows_of(data) if row["groups"]]
    size = 4 if data["kind"] == "amplify" else 3  # as many conditions as fit 80 columns

    def cell(row: Row, group: str) -> str:
        figures = row["groups"][group]
        no_gain = row is baseline or figures["gain"] is None
        return percent(figures["accuracy"]) + ("" if no_gain else f" ({points(figures['gain'])})")

    for some in (rows[start : start + size] for start in range(0, len(rows), size)):
        lines = [
            [group, _span([row["groups"][group]["n"] for row in some]), *(cell(row, group) for row in some)]
            for group in some[0]["groups"]
        ]
        title = f"{metric_name(data, capital=True)} by group (%), with the gain (points)"
        yield Table(title, ["Group", "n", *map(condition_name, some)], lines)


def _span(counts: Sequence[int]) -> str:
    return "-".join(f"{count:,}" for count in sorted({min(counts), max(counts)}))


def facts(data: Data) -> list[tuple[str, str]]:
    """The figures that belong to no one condition."""
    found = [("Model", data["model"]), ("Backend", data["backend"])]
    if data.get("majority") is not None:
        found.append(("Commonest answer", f"{percent(data['majority'])}% of the test examples"))
    if data["kind"] == "amplify":
        return found + list(_amplify_facts(data))
    seeds, usage = max(len(row["seeds"]) for row in rows_of(data)), data["usage"]
    if seeds > 1:
        found.append(("Seeds", f"{seeds}, averaged wherever a choice is random"))
    tokens = f"{usage['prompt_tokens']:,} in prompts, {usage['completion_tokens']:,} in responses"
    return [*found, ("Tokens used", tokens)]


def _amplify_facts(data: Data) -> Iterator[tuple[str, str]]:
    few_shot = row_named(data, "few-shot")
    gap = "undefined, as few-shot is no better than zero-shot"
    if data["gap_closed"] is not None:
        doubt = "" if few_shot["gain_interval"][0] > 0 else ", which is itself not clearly above 0"
        gap = f"{100 * data['gap_closed']:z.0f}% of few-shot's gain{doubt}"
    yield "Gap closed", gap
    versus = data["versus_random"]
    yield "Gain over random", f"{points(versus['gain'], versus['gain_interval'])} points"
    yield "Prompt tokens saved", f"{percent(data['prompt_tokens_saved'])}% against few-shot"
    for mask in data["masks"]:
        parts, grid = [data["method"]], mask["grid"]
        if mask["p"] is not None:
            parts.append(f"p = {mask['p']:g}, alpha = {mask['alpha']:g}")
        elif grid:
            parts.append("no winner")
        if mask["tuning"]:
            parts.append(f"{mask['tuning']['steps']} steps")
        if grid:
            parts.append(f"{grid['search']} search of {len(grid['cells'])} cells")
        if grid or mask["tuning"]:
            parts[-1] += f" on {mask['train_rows']:,} training rows"
        yield f"Mask{mask['category'] and ' for ' + mask['category']}", ", ".join(parts)
        if grid and grid["search"] == "race":
            bound = percent(grid["loss_bound"])
            yield "Race's loss bound", f"{bound} points of training accuracy against the full search (95%)"


def marks(*results: Data) -> list[str]:
    marked = any(row.get("uses_gold_label") for data in results for row in data["results"])
    return ["* marks a condition that reads the test example's true answer (gold label)."] * marked


def notes(data: Data) -> list[str]:
    return marks(data) + data["notes"]


def difference_tables(paired: Sequence[Row]) -> list[Table]:
    def line(each: Row) -> list[str]:
        low, high = each["interval"] or (0, 0)
        verdict = "higher" if low > 0 else "lower" if high < 0 else "not clear"
        names = " minus ".join(dict.fromkeys([each["condition"], each["against"]]))
        return [names, points(each["difference"], each["interval"]), verdict, f"{each['n']:,}"]

    return [
        Table(
            f"{pair['run']} minus {pair['against']}: {pair['measure']} (points), with paired 95% intervals",
            ["Condition", "Difference", "Verdict", "n"],
            [line(each) for each in pair["differences"]],
        )
        for pair in paired
        if pair["differences"]
    ]


def unpaired_notes(paired: Sequence[Row]) -> list[str]:
    return [
        f"{x['run']} is not paired with {x['against']}: {x['not_paired']}." for x in paired if x["not_paired"]
    ]
