"""A study's figures as tables of text. A paper's figures are always named as the paper's, with its model."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from icl_engine.report.figures import (
    ABSENT,
    FACTOR_NAMES,
    METRIC_NAMES,
    Data,
    Row,
    condition_name,
    percent,
    points,
)
from icl_engine.report.tables import Columns, Table, by_condition

_DIFFERENCES = {"gain": "Gain", **FACTOR_NAMES, "new_isif": "New ISIF"}
_SHARES = {"accuracy": "Score", "isif": "ISIF", **{key: key.upper() for key in ("r2r", "w2w", "w2r", "r2w")}}
_NAMES = _DIFFERENCES | _SHARES
_Cells = Mapping[str, Mapping[str, Mapping[str, str]]]  # by condition, source and column


def grouped(rows: Iterable[Row], *keys: str) -> dict[tuple[Any, ...], list[Row]]:
    groups = defaultdict(list)
    for row in rows:
        groups[tuple(row[key] for key in keys)].append(row)
    return groups


def _figures(data: Data) -> list[Row]:
    return data["paper"]["figures"] if data["paper"] else []


def measures(data: Data) -> list[str]:
    """The paper's first."""
    return list(dict.fromkeys([*(x["measure"] for x in _figures(data)), "accuracy", "gain", *FACTOR_NAMES]))


def _written(measure: str, value: float | None) -> str:
    return points(value) if measure in _DIFFERENCES else percent(value)


def _cell(row: Row, measure: str) -> str:
    if measure not in ("accuracy", "isif") and row["condition"] == "zero-shot":
        return ABSENT
    return _written(measure, row[measure] if measure in row else (row["transitions"] or {}).get(measure))


def _difference(key: str) -> Callable[[Row], str]:
    def cell(row: Row) -> str:
        return ABSENT if row["condition"] == "zero-shot" else points(row.get(key), row.get(f"{key}_interval"))

    return cell


def summary_tables(data: Data) -> Iterator[Table]:
    for (model, experiment, metric), rows in grouped(
        data["summary"], "model", "experiment", "metric"
    ).items():
        most = max(len(row["tasks"]) for row in rows)
        columns: Columns = {
            f"Mean {METRIC_NAMES[metric]}": lambda row: percent(row["accuracy"], row["interval"]),
            "Total Diff" if experiment == "amplify" else "Mean gain": _difference(
                "total_diff" if experiment == "amplify" else "gain"
            ),
            "Gap closed": lambda row: (
                ABSENT if row.get("gap_closed") is None else f"{row['gap_closed']:z.0%}"
            ),
        }
        if any(len(row["tasks"]) < most for row in rows):
            columns = {**columns, "Tasks": lambda row: str(len(row["tasks"]))}
        yield from by_condition(f"{model}, {_tasks(most)}: % and points, with 95% intervals", rows, columns)
        names = FACTOR_NAMES | {"indistinguishable": "Right pairs"}
        unit = "faults removed per 100 sentences" if metric == "f1" else "points"
        yield from by_condition(
            f"{model}: mean gain by factor on {_tasks(len(rows[0]['factor_tasks']))} with labels ({unit})",
            [row for row in rows if row["condition"] != "zero-shot"],
            {name: _difference(key) for key, name in names.items()},
        )


def _tasks(count: int) -> str:
    return f"{count} task{'s' * (count != 1)}"


def paper_tables(data: Data, across: int | None = None) -> Iterator[Table]:
    """The figures over all tasks, beside the paper's."""
    figures = [figure for figure in _figures(data) if figure["column"] in ("mean", "total")]

    def heading(figure: Row) -> str:
        return "Total Diff" if figure["column"] == "total" else _NAMES[figure["measure"]]

    columns = {heading(figure): figure for figure in figures}
    cells: dict[str, dict[str, dict[str, str]]] = defaultdict(lambda: defaultdict(dict))
    for row in data["summary"]:
        cells[row["condition"]][f"{row['model']} ({_tasks(len(row['tasks']))})"] |= {
            name: _difference("total_diff")(row | {"total_diff_interval": None})
            if figure["column"] == "total"
            else _cell(row, figure["measure"])
            for name, figure in columns.items()
        }
    printed = {figure["condition"] for figure in figures}
    cells = {condition: sources for condition, sources in cells.items() if condition in printed}
    _add_paper(cells, figures, heading)
    return _side_by_side(
        f"Over the tasks, beside {_sources(figures)} (% and points)", cells, [*columns], across
    )


def task_tables(data: Data, measure: str, across: int | None = None) -> Iterator[Table]:
    figures = [x for x in _figures(data) if x["measure"] == measure and x["column"] not in ("mean", "total")]
    for (experiment, metric), rows in grouped(data["results"], "experiment", "metric").items():
        cells: dict[str, dict[str, dict[str, str]]] = defaultdict(lambda: defaultdict(dict))
        for row in rows:
            if (cell := _cell(row, measure)) != ABSENT:
                cells[row["condition"]][row["model"]][row["task"]] = cell
        tasks = list(dict.fromkeys(row["task"] for row in rows))
        beside = [figure for figure in figures if figure["column"] in tasks and figure["condition"] in cells]
        _add_paper(cells, beside, lambda figure: figure["column"])
        name = METRIC_NAMES[metric] if measure == "accuracy" else _NAMES[measure]
        unit = "per 100 sentences" if metric == "f1" and measure in FACTOR_NAMES else "points"
        title = f"{name[0].upper()}{name[1:]} by task ({unit if measure in _DIFFERENCES else '%'})"
        title += f", {experiment}" * all(data["config"][each] for each in ("amplify", "decompose"))
        yield from _side_by_side(title + f", beside {_sources(beside)}" * bool(beside), cells, tasks, across)


def _add_paper(cells: _Cells, figures: Iterable[Row], heading: Callable[[Row], str]) -> None:
    for figure in figures:
        if figure["condition"] in cells:
            line: Any = cells[figure["condition"]][f"paper's {figure['model']}"]
            line[heading(figure)] = _written(figure["measure"], figure["value"])


def _sources(figures: Iterable[Row]) -> str:
    return "the paper's " + ", ".join(dict.fromkeys(figure["source"] for figure in figures))


def _side_by_side(title: str, cells: _Cells, columns: Sequence[str], across: int | None) -> Iterator[Table]:
    """With several sources, a condition's line is followed by one for each."""
    alone = len({source for sources in cells.values() for source in sources}) == 1
    for start in range(0, len(columns) * bool(cells), across or len(columns) or 1):
        some, lines = columns[start:][:across], []
        for condition, sources in cells.items():
            lines += [] if alone else [[condition, *[""] * len(some)]]
            for source, line in sources.items():
                lines.append([condition if alone else f"- {source}", *(line.get(x, ABSENT) for x in some)])
        yield Table(title, ["Condition", *some], lines)


def count_tables(data: Data) -> list[Table]:
    """Of a dry run."""
    answering = {
        "runs": "Runs",
        "prompts": "Prompts",
        "prompt_tokens": "Their tokens",
        "new_tokens": "New, at most",
    }
    training = {"training_prompts": "Few-shot prompts", "training_tokens": "Their tokens"}
    training["grid_trials"] = "Grid trials, at most"
    tables = []
    for (model, server), rows in grouped(data["counts"], "model", "api_base").items():
        name = f"{model} at {server} (tokens estimated from characters)" if server else model
        for title, names in ((f"Answers from {name}", answering), (f"Finding masks on {name}", training)):
            total = {key: sum(row[key] for row in rows) for key in names} | {"task": "total"}
            lines = [[row["task"], *(f"{row[key]:,}" for key in names)] for row in (*rows, total)]
            tables += [Table(title, ["Task", *names.values()], lines)] * any(total[key] for key in names)
    return tables


def notes(data: Data) -> list[str]:
    found = [f"Skipped {each['task']}: {each['reason']}" for each in data["skipped"]] + data["notes"]
    if data.get("dry_run"):
        return [*found, "A dry run: no model was loaded, and nothing was written."]
    if any(row.get("row") == "random" for row in data["results"]):
        found.append("A control has its mask's gains, on neurons drawn at random.")
    if any(condition_name(row) != row["condition"] for row in data["results"]):
        found.append("* marks a condition that reads the query's gold label.")
    by_note = grouped((run | {"note": note} for run in data["runs"] for note in run["notes"]), "note")
    for (note,), runs in by_note.items():
        names = "; ".join(f"{run['task']}, {run['about']}, {run['model']}" for run in runs[:2])
        everywhere = len(runs) == len(data["runs"])
        found.append(note if everywhere else f"{note} ({names}{f'; {len(runs) - 2} more' * (len(runs) > 2)})")
    if paper := data["paper"]:
        caveat = (
            "Its figures come from its own models, prompts and rows, and those over tasks from all its tasks."
        )
        found.append(
            " ".join(
                filter(
                    None, [f"The paper: {paper['title']}.", caveat * bool(paper["figures"]), paper["note"]]
                )
            )
        )
    return found
