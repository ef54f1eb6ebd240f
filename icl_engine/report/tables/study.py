"""A study's figures as tables of text. A paper's figures are always named as the paper's, with its model."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import product

from icl_engine.choices import READINGS, ReadingName
from icl_engine.report.figures import (
    ABSENT,
    FACTOR_NAMES,
    GOLD_LABEL_NOTE,
    METRIC_NAMES,
    TRANSITIONS,
    capitalised,
    counted,
    factor_unit,
    grouped,
    percent,
    points,
    span,
    verdict,
)
from icl_engine.report.tables.run import Columns, Table, by_condition, vote_table
from icl_engine.results.study import (
    Counts,
    DryRun,
    MeanRow,
    OfAStudy,
    PaperFigure,
    StudyResults,
    TaskRow,
)

_DIFFERENCES = {"gain": "Gain", **FACTOR_NAMES, "new_isif": "New ISIF"}
_F1 = {"micro_f1": "Micro-F1", "macro_f1": "Macro-F1"}
_SHARES = {
    "accuracy": "Score",
    "isif": "ISIF",
    "vote": "Vote",
    **_F1,
    **{key: key.upper() for key in TRANSITIONS},
}
_NAMES = _DIFFERENCES | _SHARES
_OVER_TASKS = ("mean", "total")
_FEW_EXAMPLES = 10
_PAPERS = "paper's"
_Cells = dict[str, dict[str, dict[str, str]]]  # by condition, source and column


def _figures(data: StudyResults) -> list[PaperFigure]:
    return data.paper.figures if data.paper else []


def measures(data: StudyResults) -> list[str]:
    """List the measures that get a table by task, with those that the paper prints first."""
    return list(
        dict.fromkeys([*(x.measure for x in _figures(data)), "accuracy", *_F1, "vote", "gain", *FACTOR_NAMES])
    )


def _written(measure: str, value: float | None) -> str:
    return points(value) if measure in _DIFFERENCES else percent(value)


def _cell(row: TaskRow | MeanRow, measure: str) -> str:
    if measure not in ("accuracy", "isif", "vote", *_F1) and row.is_baseline:
        return ABSENT
    value = (row.transitions or {}).get(measure) if measure in TRANSITIONS else getattr(row, measure)
    return _written(measure, value)


def _total_diff(row: MeanRow, interval: bool = True) -> str:
    if row.is_baseline:
        return ABSENT
    return points(row.total_diff, row.total_diff_interval if interval else None)


def _mean_gain(row: MeanRow) -> str:
    return ABSENT if row.is_baseline else points(row.gain, row.gain_interval)


def _gap_closed(row: MeanRow) -> str:
    return ABSENT if row.gap_closed is None else f"{row.gap_closed:z.0%}"


def _factor(key: str) -> Callable[[MeanRow], str]:
    return lambda row: points(getattr(row, key))


def _examples(rows: Sequence[TaskRow], measure: str) -> list[int]:
    """Count the examples that the measure rests on, in each task that has it."""
    if measure in TRANSITIONS:
        return [row.isif_in_both for row in rows if row.isif_in_both]
    return [row.n_paired or row.n for row in rows if getattr(row, measure) is not None]


def basis(rows: Sequence[TaskRow], measure: str) -> str:
    """Say how many tasks and examples a mean over these rows rests on."""
    if not (counts := _examples(rows, measure)):
        return "no task"
    return f"{counted(len(counts), 'task')} of {span(counts)} {'example' if max(counts) == 1 else 'examples'}"


def summary_tables(data: StudyResults) -> Iterator[Table]:
    for (name, experiment, metric), rows in grouped(
        data.summary, lambda x: (x.model, x.experiment, x.metric)
    ).items():
        model = name + _which(data, experiment)
        columns: Columns[MeanRow] = {
            f"Mean {METRIC_NAMES[metric]}": lambda x: percent(x.accuracy, x.interval)
        }
        if experiment == "amplify":
            columns |= {"Total Diff": _total_diff, "Gap closed": _gap_closed}
        else:
            columns["Mean gain"] = _mean_gain
        over, extra = _rests_on(data, rows, "gain")
        yield from by_condition(f"{model}, {over}: % and points, with 95% intervals", rows, columns | extra)
        yield from _reading_means(model, rows)
        yield from vote_table(rows, f"{model}: mean accuracy")
        if split := [row for row in rows if not row.is_baseline and row.factor_tasks]:
            names = FACTOR_NAMES | {"indistinguishable": "Right pairs"}
            over, extra = _rests_on(data, split, "format")
            yield from by_condition(
                f"{model}: mean gain by factor on {over} ({factor_unit(metric)})",
                split,
                {name: _factor(key) for key, name in names.items()} | extra,
            )


def _which(data: StudyResults, experiment: str) -> str:
    return f", {experiment}" if data.config.get("amplify") and data.config.get("decompose") else ""


def _rests_on(data: StudyResults, means: Sequence[MeanRow], measure: str) -> tuple[str, Columns[MeanRow]]:
    """Say what the means rest on: in words for the table's title, or where they differ in that, in further columns."""
    if len(bases := {basis(data.rows_of(mean), measure) for mean in means}) == 1:
        return bases.pop(), {}
    return "the tasks", {
        "Tasks": lambda mean: str(len(_examples(data.rows_of(mean), measure))),
        "Examples in each": lambda mean: span(_examples(data.rows_of(mean), measure)),
    }


def _reading_means(model: str, rows: Sequence[MeanRow]) -> list[Table]:
    def cell(reading: ReadingName) -> Callable[[MeanRow], str]:
        return lambda row: (
            percent(x.accuracy, x.interval) if (x := (row.readings or {}).get(reading)) else ABSENT
        )

    if all(len(row.readings or ()) < 2 for row in rows):
        return []
    title = f"{model}: mean accuracy in each reading on {counted(len(rows[0].factor_tasks), 'task')} with labels (%)"
    return by_condition(title, rows, {reading.capitalize(): cell(reading) for reading in READINGS})


def rivalry_tables(data: StudyResults) -> Iterator[Table]:
    rivalries = [(x, x.versus_baseline) for x in data.main_rows if x.versus_baseline]
    for model, some in grouped(rivalries, lambda pair: pair[0].model).items():
        lines = [
            [
                f"{row.task}: {row.name} against {rival.name}",
                points(rival.gain, rival.gain_interval),
                verdict(rival.gain_interval),
                f"{percent(row.accuracy)} - {percent(rival.accuracy)}",
            ]
            for row, rival in some
        ]
        title = f"{model}: each method against the strongest baseline (points)"
        yield Table(title, ["Method", "Difference", "Verdict", "Scores"], lines)


def paper_tables(data: StudyResults, across: int | None = None) -> Iterator[Table]:
    """Set the figures over all tasks beside the paper's."""
    figures = [figure for figure in _figures(data) if figure.column in _OVER_TASKS]

    def heading(figure: PaperFigure) -> str:
        return "Total Diff" if figure.column == "total" else _NAMES[figure.measure]

    columns, printed = {heading(x): x for x in figures}, {figure.condition for figure in figures}
    cells: _Cells = defaultdict(lambda: defaultdict(dict))
    for row, (name, figure) in product(data.summary, columns.items()):
        if row.name not in printed:
            continue
        lines = cells[row.name]  # the paper's figure is shown even where there is none of ours
        cell = _total_diff(row, interval=False) if figure.column == "total" else _cell(row, figure.measure)
        if cell != ABSENT:  # measures that rest on other examples get a line of their own
            lines[f"{row.model} ({basis(data.rows_of(row), figure.measure)})"][name] = cell
    _add_paper(cells, figures, heading)
    title = f"Over the tasks, beside {_sources(figures)} (% and points)"
    return _side_by_side(title, cells, [*columns], across)


def task_tables(data: StudyResults, measure: str, across: int | None = None) -> Iterator[Table]:
    figures = [x for x in _figures(data) if x.measure == measure and x.column not in _OVER_TASKS]
    for (experiment, metric), rows in grouped(data.main_rows, lambda x: (x.experiment, x.metric)).items():
        cells: _Cells = defaultdict(lambda: defaultdict(dict))
        for row in (each for whole in rows for each in _in_each_reading(data, whole, measure)):
            if (cell := _cell(row, measure)) != ABSENT:
                of = f" of {row.isif_in_both:,}" if measure in TRANSITIONS else ""
                cells[row.name][row.model][row.task] = cell + of
        tasks = list(dict.fromkeys(row.task for row in rows))
        beside = [figure for figure in figures if figure.column in tasks and figure.condition in cells]
        _add_paper(cells, beside, lambda figure: figure.column)
        name = METRIC_NAMES[metric] if measure == "accuracy" else _NAMES[measure]
        unit = "per 100 sentences" if metric == "f1" and measure in FACTOR_NAMES else "points"
        title = f"{capitalised(name)} by task ({unit if measure in _DIFFERENCES else '%'})"
        title += _which(data, experiment)
        if beside:
            title += f", beside {_sources(beside)}"
        yield from _side_by_side(title, cells, tasks, across)


def _in_each_reading(data: StudyResults, row: TaskRow, measure: str) -> Sequence[TaskRow]:
    """Add a mask's other readings. Under a ranking every answer is a label, so only the score and gain say anything."""
    return data.readings_of(row) if row.experiment == "amplify" and measure in ("accuracy", "gain") else [row]


def ending_tables(data: StudyResults, across: int | None = None) -> Iterator[Table]:
    """Count the cut responses of each condition and task that has any."""
    rows = [row for row in data.main_rows if row.cut]
    for experiment, some in grouped(rows, lambda row: row.experiment).items():
        cells: _Cells = defaultdict(lambda: defaultdict(dict))
        for row in some:
            cells[row.name][row.model][row.task] = f"{row.cut:,} of {(row.n + row.missing) * row.passes:,}"
        tasks = list(dict.fromkeys(row.task for row in some))
        yield from _side_by_side(f"Responses cut at the token limit, {experiment}", cells, tasks, across)


def _add_paper(cells: _Cells, figures: Iterable[PaperFigure], heading: Callable[[PaperFigure], str]) -> None:
    for figure in figures:
        if figure.condition in cells:
            line = cells[figure.condition][f"{_PAPERS} {figure.model}"]
            line[heading(figure)] = _written(figure.measure, figure.value)


def _sources(figures: Iterable[PaperFigure]) -> str:
    return "the paper's " + ", ".join(dict.fromkeys(figure.source for figure in figures))


def _side_by_side(title: str, cells: _Cells, columns: Sequence[str], across: int | None) -> Iterator[Table]:
    """Lay out cells as tables. With several sources, a condition's line is followed by one for each."""
    if not cells:
        return
    names = {source for sources in cells.values() for source in sources}
    alone = len(names) == 1 and not min(names).startswith(_PAPERS)
    width = across or len(columns)
    for start in range(0, len(columns), width):
        some, lines = columns[start : start + width], []
        for condition, sources in cells.items():
            if not alone:
                lines.append([condition, *("" for _ in some)])
            for source, line in sources.items():
                lines.append([condition if alone else f"- {source}", *(line.get(x, ABSENT) for x in some)])
        yield Table(title, ["Condition", *some], lines)


def count_tables(data: DryRun) -> Iterator[Table]:
    answering = {
        "runs": "Runs",
        "prompts": "Prompts",
        "prompt_tokens": "Their tokens",
        "new_tokens": "New, at most",
    }
    training = {
        "training_prompts": "Few-shot prompts",
        "training_tokens": "Their tokens",
        "grid_trials": "Grid trials, at most",
    }
    for (model, server), rows in grouped(data.counts, lambda row: (row.model, row.api_base)).items():
        name = f"{model} at {server} (tokens estimated from characters)" if server else model
        total = Counts.sum_of(rows)
        named = [*((row.task, row) for row in rows), ("total", total)]
        for title, names in ((f"Answers from {name}", answering), (f"Finding masks on {name}", training)):
            if any(getattr(total, key) for key in names):
                lines = [[task, *(f"{getattr(row, key):,}" for key in names)] for task, row in named]
                yield Table(title, ["Task", *names.values()], lines)


def notes(data: OfAStudy) -> list[str]:
    found = [f"Skipped {each.task}: {each.reason}" for each in data.skipped] + data.notes
    if not isinstance(data, StudyResults):
        return [*found, "A dry run: no model was loaded, and nothing was written."]
    if any(row.experiment == "amplify" for row in data.main_rows):
        found.append(
            "A control is the mean over random draws that put its mask's gains on other neurons, "
            "or turn its vector in another direction."
        )
    if any(row.uses_gold_label for row in data.main_rows):
        found.append(GOLD_LABEL_NOTE)
    found += [*_small_tasks(data), *_notes_of_runs(data)]
    if paper := data.paper:
        sentences = [f"The paper: {paper.title}."]
        if paper.figures:
            sentences.append(
                "Its figures come from its own models, prompts and rows, and those over tasks from all its tasks."
            )
        found.append(" ".join([*sentences, paper.note]).rstrip())
    return found


def _small_tasks(data: StudyResults) -> Iterator[str]:
    rows = [row for mean in data.summary if len(mean.tasks) > 1 for row in data.rows_of(mean)]
    fewest = {
        task: min(_examples(some, "gain")) for task, some in grouped(rows, lambda row: row.task).items()
    }
    small = [
        f"{x} rests on as few as {counted(n, 'example')}" for x, n in fewest.items() if n < _FEW_EXAMPLES
    ]
    if small:
        yield f"A mean counts each task alike, and {'; '.join(small)}."


def _notes_of_runs(data: StudyResults) -> Iterator[str]:
    """Yield each note of the study's runs once, with the runs that have it."""
    names = defaultdict(list)
    for run in data.runs:
        for note in [f"Placement: {run.placement}.", *run.notes] if run.placement else run.notes:
            names[note].append(f"{run.task}, {run.about}, {run.model}")
    for note, runs in names.items():
        some = [*runs[:2], f"{len(runs) - 2} more"] if len(runs) > 2 else runs
        yield note if len(runs) == len(data.runs) else f"{note} ({'; '.join(some)})"
