"""A study's rows: those of each task, with its seeds averaged, and a paper's."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from icl_engine.evaluation.rows import Evaluated
from icl_engine.experiments.amplify.amplification import Amplification, Amplified
from icl_engine.experiments.amplify.rows import amplify_rows
from icl_engine.experiments.study.file import Paper
from icl_engine.results.row import AMPLIFY_ROWS, WITH_INTERVENTION, WITHOUT_A_MODEL, Row, gap_closed
from icl_engine.results.run import RunResults
from icl_engine.results.study import PaperFigure, PaperRecord, TaskRow


def pooled_rows(model: str, finished: Iterable[tuple[Amplification, Amplified]]) -> list[TaskRow]:
    """Pool the seeds of one model's `amplify` runs on one task. Runs share the rows of their baselines."""
    sweeps: dict[tuple[str, int], dict[int, Mapping[str, Evaluated]]] = defaultdict(dict)
    for run, (results, evaluated) in finished:
        sweeps[run.method.name, run.options.shots][run.options.seed] = evaluated
        record = results.run
    rows: dict[str, TaskRow] = {}
    for (method, shots), seeds in sweeps.items():
        # Retrieval may have been left out under some seeds.
        names = [name for name in next(iter(seeds.values())) if all(name in each for each in seeds.values())]
        pooled = amplify_rows(
            {name: Evaluated.of_seeds([each[name] for each in seeds.values()]) for name in names}
        )
        few_shot = next(row for row in pooled if row.name == "few-shot").as_gain()
        for row in pooled:
            own = _in_a_study(row.condition, method, shots) | {"seeds": list(seeds)}
            if own["method"] and row.reading == "free":
                own["gap_closed"] = gap_closed(row.gain, few_shot)
            if rival := row.versus_baseline:
                name = _in_a_study(rival.condition, method, shots)["condition"]
                own["versus_baseline"] = rival.model_copy(update={"condition": name})
            placed = _task_row(model, record, row, own, without={"prompt_tokens", "completion_tokens"})
            rows.setdefault(placed.name, placed)
    return sorted(rows.values(), key=lambda row: row.row not in AMPLIFY_ROWS)


def _in_a_study(row: str, method: str, shots: int) -> dict[str, Any]:
    """Return the fields that tell a row of `amplify` from the like rows of a study's other runs."""
    if row in ("zero-shot", *WITHOUT_A_MODEL):
        return {"condition": row, "row": row, "method": None, "shots": 0}
    own = method if row in WITH_INTERVENTION else None
    name = f"{own or row} k={shots}" + {"random": " control", "combined": " combined"}.get(row, "")
    return {"condition": name, "row": row, "method": own, "shots": shots}


def decompose_rows(model: str, record: RunResults) -> Iterator[TaskRow]:
    return (_task_row(model, record, row, {}, without=set()) for row in record.rows)


def _task_row(
    model: str, record: RunResults, row: Row, changes: dict[str, Any], without: set[str]
) -> TaskRow:
    where = {"model": model, "task": record.task.name, "experiment": record.kind, "kind": record.task.kind}
    own = row.model_dump(exclude_unset=True, exclude=without)
    return TaskRow.model_validate(where | own | {"majority": record.majority} | changes)


def paper_record(paper: Paper) -> PaperRecord:
    figures = [
        PaperFigure(
            source=table.source,
            measure=table.measure,
            model=model,
            condition=condition,
            column=column,
            value=round(value / 100, 8),
        )
        for table in paper.tables
        for model, conditions in table.percent.items()
        for condition, values in conditions.items()
        for column, value in zip(table.columns, values, strict=True)
        if value is not None
    ]
    return PaperRecord(title=paper.title, note=paper.note, figures=figures)
