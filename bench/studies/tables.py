"""Writes the tables of docs/results.md from the recorded files, each after the comment that names it."""

import argparse
import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from statistics import fmean

import claims
import numpy as np
import pandas as pd
from estimates import (
    ICL,
    MODELS,
    NINE_TASKS,
    OLMO,
    SUPERNI_TASKS,
    THREE_TASKS,
    ZERO_SHOT,
    Answers,
    Estimate,
    Recorded,
    mean_difference,
    mean_difference_over_samples,
    measured,
    read_int8_samples,
    read_recorded,
)
from outcomes import RESULTS, RIGHT, file_of, read_runs

from icl_engine.files import write_file
from icl_engine.scoring.intervals import draw_margin, interval, widened
from icl_engine.scoring.scorers.labels import FACTORS

PAGE = Path(__file__).parents[2] / "docs/results.md"
NOT_RUN = "not run"
Lines = Iterator[Sequence[str]]  # the headings, then the rows


def whole_percent(share: float) -> str:
    return f"{100 * share:.0f}"


def percent(share: float) -> str:
    return f"{100 * share:.1f}"


def claim_table(recorded: Recorded) -> Lines:
    samples, models = [recorded, *read_int8_samples()], MODELS | OLMO
    yield "Claim", "Tasks", "Paper", *models
    for paper, its_claims in (
        ("decomposition", claims.DECOMPOSITION),
        ("amplification", claims.AMPLIFICATION),
    ):
        yield f"**The {paper} paper**", "", "", *[""] * len(models)
        for claim in its_claims:
            printed = "" if claim.papers_figure is None else f"{100 * claim.papers_figure:+z.1f}"
            cells = (claim_cell(samples, model, claim) for model in models.values())
            yield claim.text, str(len(claim.tasks)), printed, *cells


def claim_cell(samples: Sequence[Recorded], model: str, claim: claims.Claim) -> str:
    """Judge a claim on the sample with the most test rows, among those that have the rows which it compares."""
    able = [(x, sample) for sample in samples if (x := measured(sample, model, claim.tasks, claim.ours))]
    if not able:
        return NOT_RUN
    tasks, sample = max(able, key=lambda each: each[0][0].shape[-1])
    estimate = claim.estimate(tasks)
    verdict = claim.verdict(estimate)
    how = f" <sub>{tasks[0].shape[-1]}&nbsp;rows,&nbsp;{sample[model, claim.tasks[0]].dtype}</sub>"
    shown = verdict if verdict == "undecided" else f"**{verdict}**"
    return f"{shown} {estimate}{'' if sample is samples[0] else how}"


def nine_tasks(recorded: Recorded) -> Lines:
    def cells(answers: Answers) -> tuple[str, str]:
        free, ranked = (
            " → ".join(whole_percent(answers.right(row + reading).mean()) for row in (ZERO_SHOT, ICL))
            for reading in ("", ", ranked")
        )
        factors = ", ".join(f"{100 * answers.factor(name, ICL).mean():+z.0f}" for name in FACTORS)
        return f"{free} ({factors})", ranked

    olmo = _answers("olmo-nine-tasks")
    names = (name for size in (*MODELS, *olmo) for name in (f"{size}, free", "ranked"))
    yield "Task", "Commonest answer", *names
    for task in NINE_TASKS:
        by_model = [*(recorded[model, task] for model in MODELS.values()), *(x[task] for x in olmo.values())]
        majority = whole_percent(by_model[0].runs[None].majority or 0)
        yield f"`{task}`", majority, *(cell for answers in by_model for cell in cells(answers))


def three_tasks(recorded: Recorded) -> Lines:
    names = {
        claims.DI: "Detailed instruction",
        claims.DI_ICL: "The same, with random demonstrations",
        claims.WRONG_LABELS: "Wrong labels",
        claims.RETRIEVED: "Retrieval",
        claims.SAME_CLASS: "Random, from the query's own class",
    }
    yield "Accuracy on SST-2, AG News, TREC", *MODELS
    for row, name in names.items():
        scores = (
            measured(recorded, x, THREE_TASKS, partial(Answers.right, row=row)) for x in MODELS.values()
        )
        yield name, *(", ".join(whole_percent(x.mean()) for x in tasks) or NOT_RUN for tasks in scores)


def masks(recorded: Recorded) -> Lines:
    yield "Model", "Row", "242", "274", "1447", "Mean", "Minus its control", "Minus the strongest baseline"
    for size, model in MODELS.items():
        tasks = [recorded[model, task] for task in SUPERNI_TASKS]
        if not all("tuned" in each.runs for each in tasks):
            yield size, NOT_RUN, *[""] * 6
            continue
        yield size, "Zero-shot", *_scores(tasks, [ZERO_SHOT] * len(tasks)), "", ""
        yield "", "5-shot, read freely", *_scores(tasks, ["few-shot"] * len(tasks)), "", ""
        strongest = [each.strongest_baseline for each in tasks]
        yield "", "Strongest baseline", *_scores(tasks, strongest, strongest), "", ""
        for method in ("final-word", "final-word-variant", "attribution", "tuned"):
            if not all(method in each.runs for each in tasks):
                continue
            controls = [whole_percent(each.right(f"{method} control").mean()) for each in tasks]
            over_control = mean_difference([each.gain(method, f"{method} control") for each in tasks], True)
            yield (
                "",
                "The same, with `abs-sum` and `up`" if method == "final-word-variant" else f"`{method}`",
                *_scores(tasks, [method] * len(tasks), controls),
                str(over_control),
                str(mean_difference([each.gain(method, each.strongest_baseline) for each in tasks])),
            )


def _scores(tasks: Sequence[Answers], rows: Sequence[str], in_brackets: Sequence[str] = ()) -> list[str]:
    """Return a cell for each task's score in its own one of `rows`, then one for their mean."""
    scores = [answers.right(row).mean() for answers, row in zip(tasks, rows, strict=True)]
    cells = [
        whole_percent(score) + (f" ({in_brackets[i]})" if in_brackets else "")
        for i, score in enumerate(scores)
    ]
    return [*cells, percent(fmean(scores))]


FEW_LABELS_ROWS = {
    "embeddings": "`embeddings`",
    "few-shot, calibrated": "5-shot, calibrated",
    "retrieval, ranked": "`retrieval`",
    "distilled, ranked": "`distilled` (5 labels)",
    "setfit": "SetFit",
    "lora, ranked": "LoRA",
    "tuned, ranked": "`tuned`",
    "tuned, free": "`tuned`, read freely",
    "random, ranked": "Its control",
    "combined": "`combined`",
    "chosen": "The row that `predict` chooses",
}


def _few_labels(model: str) -> pd.DataFrame:
    """Return the letters that say which test rows were right, with a column for each row, by task and seed."""
    table = pd.read_csv(RESULTS / "few-labels.csv")
    letters = table[table.model == model].pivot(index=["task", "seed"], columns="row", values="right")
    return letters.reindex(table.task.unique(), level="task")


def _right(letters: pd.Series) -> np.ndarray:
    """Return which test rows were right, as [lines, test rows]."""
    return (np.array([list(line) for line in letters]) == RIGHT).astype(float)


def _difference(letters: pd.DataFrame, row: str, other: str) -> str:
    tasks = [_right(own[row]) - _right(own[other]) for _, own in letters.groupby("task")]
    return "" if row == other else str(mean_difference_over_samples(tasks))


def _by_task(letters: pd.Series) -> list[str]:
    tasks = letters.groupby("task", sort=False)
    return [*(whole_percent(_right(own).mean()) for _, own in tasks), percent(_right(letters).mean())]


def few_labels(_: Recorded) -> Lines:
    by_size = {size: letters for size, model in MODELS.items() if not (letters := _few_labels(model)).empty}
    yield (
        "Model",
        "Row",
        *(f"`{x}`" for x in by_size["135M"].index.unique("task")),
        "Mean",
        "`tuned` minus it",
    )
    for size, letters in by_size.items():
        for row in (row for row in FEW_LABELS_ROWS if row in letters):
            first = size if row == "embeddings" else ""
            yield (
                first,
                FEW_LABELS_ROWS[row],
                *_by_task(letters[row]),
                _difference(letters, "tuned, ranked", row),
            )


def rivals(_: Recorded) -> Lines:
    letters, others = _few_labels(MODELS["360M"]), ("setfit", "lora, ranked")
    yield "360M", *(f"Minus {FEW_LABELS_ROWS[other]}" for other in others)
    for row in ("combined", "chosen"):
        yield FEW_LABELS_ROWS[row], *(_difference(letters, row, other) for other in others)


def i2cl(_: Recorded) -> Lines:
    letters = _few_labels(MODELS["360M"]).dropna(subset="i2cl, ranked")
    yield "360M", *(f"`{task}`" for task in letters.index.unique("task")), "Mean", "`tuned` minus it"
    for row, name in {"i2cl, ranked": "`i2cl`", "tuned, ranked": "`tuned`"}.items():
        yield name, *_by_task(letters[row]), _difference(letters, "tuned, ranked", row)


def rival_costs(_: Recorded) -> Lines:
    costs = json.loads((RESULTS / "rival-costs.json").read_text())["rows"]
    names = [{"lora": "LoRA", "setfit": "SetFit"}.get(name, f"`{name}`") for name in costs]
    yield "", *names
    yield "Training, in seconds", *(f"{x['seconds']:.0f}" for x in costs.values())
    yield (
        "Times that of `tuned`",
        *(f"{x['seconds'] / costs['tuned']['seconds']:.1f}" for x in costs.values()),
    )
    yield "What is trained, in MB", *(f"{x['bytes'] / 1e6:.2g}" for x in costs.values())


def intents(_: Recorded) -> Lines:
    rows = {
        "few-shot": "5-shot",
        "retrieval": "`retrieval`",
        "embeddings": "`embeddings`",
        "tuned": "`tuned`",
    }
    rows["tuned control"] = "Its control"
    yield *rows.values(), "`tuned` minus `embeddings`"
    for run in read_runs(file_of("intents")):
        answers = Answers()
        answers.add(run, run.method)
        difference = mean_difference([answers.gain("tuned", "embeddings")])
        yield *(percent(answers.right(row).mean()) for row in rows), str(difference)


def _tickets(measure: str) -> Iterator[tuple[str, str, dict[str, float]]]:
    """Yield the cells that name a table and a row, with the row's figures, for the tables that have this measure."""
    for table, run in json.loads((RESULTS / "tickets.json").read_text()).items():
        for number, (row, figures) in enumerate(run["rows"].items()):
            name, comma, rest = row.partition(",")
            if measure in figures:
                default = " (the default)" if row == run["best"] else ""
                yield "" if number else f"`{table}`", f"`{name}`{comma}{rest}{default}", figures


def rare_labels(_: Recorded) -> Lines:
    yield "Table", "Row", "Recall of the rare label", "Accuracy on the others"
    for table, row, figures in _tickets("rare"):
        yield table, row, percent(figures["rare"]), percent(figures["common"])


def unknown_intents(_: Recorded) -> Lines:
    yield (
        "Table",
        "Row",
        "Accuracy",
        "Calibration error",
        "AUROC",
        "From 0.9 on: known and unknown texts answered",
    )
    for table, row, x in _tickets("unknown_auroc"):
        kept = f"{whole_percent(x['known_kept'])}, {whole_percent(x['unknown_kept'])}"
        yield (
            table,
            row,
            percent(x["accuracy"]),
            f"{x['calibration_error']:.3f}",
            f"{x['unknown_auroc']:.2f}",
            kept,
        )


def mmlu(_: Recorded) -> Lines:
    figures = json.loads((RESULTS / "mmlu-cost.json").read_text())["mmlu"]
    yield "No mask", "The SST-2 mask", "Difference"
    yield (
        percent(figures["plain"]),
        percent(figures["masked"]),
        str(Estimate(figures["masked"] - figures["plain"], figures["interval"])),
    )


def vectors(_: Recorded) -> Lines:
    seeds = defaultdict[str, dict[int, Answers]](lambda: defaultdict(Answers))  # by task
    for run in read_runs(file_of("vectors")):
        seeds[run.task][run.seed].add(run, run.method)

    def right(row: str) -> list[np.ndarray]:
        """Return each task's [seeds, test rows]. A control's draws are averaged within their seed."""
        return [np.stack([x.right(row).mean(axis=0) for x in own.values()]) for own in seeds.values()]

    def minus(row: str, other: str) -> str:
        return str(mean_difference([x - y for x, y in zip(right(row), right(other), strict=True)]))

    yield "Row", *(f"`{task}`" for task in seeds), "Minus zero-shot", "Minus its control"
    for row in (ZERO_SHOT, "few-shot", *(methods := seeds["antonym"][0].runs)):
        assert row
        yield (
            f"`{row}`",
            *(whole_percent(x.mean()) for x in right(row)),
            "" if row == ZERO_SHOT else minus(row, ZERO_SHOT),
            minus(row, f"{row} control") if row in methods else "",
        )


def _answers(study: str) -> dict[str, dict[str, Answers]]:
    """Return a study's answers by the model's size, and by task."""
    sizes = {model: size for size, model in (MODELS | OLMO).items()}
    found = defaultdict[str, dict[str, Answers]](dict)
    for run in read_runs(file_of(study)):
        found[sizes[run.model]].setdefault(run.task, Answers()).add(run, None)
    return found


def _accuracy(right: np.ndarray) -> str:
    """Write the mean of [draws, test rows], with an interval that covers both."""
    margin = draw_margin(right.mean(axis=1), right.shape[1])
    low, high = widened(right.mean(), interval(right.mean(axis=0)), margin, least=0)
    return f"{whole_percent(right.mean())} ({whole_percent(low)} to {whole_percent(high)})"


def choices(_: Recorded) -> Lines:
    rows = {
        x: f"icl {x} 8-shot" for x in ("random", "selected", "retrieval", "retrieval-reused", "clustered")
    }
    by_size = _answers("choices")
    yield (
        "Model",
        "Choice",
        *(f"`{x}`" for x in by_size["135M"]),
        "Mean",
        "Minus `random`",
        "Minus `retrieval`",
    )
    for size, tasks in by_size.items():
        for name, row in rows.items():
            right = [each.right(row) for each in tasks.values()]
            differences = (
                ""
                if over == name
                else str(mean_difference([x.gain(row, rows[over]) for x in tasks.values()]))
                for over in ("random", "retrieval")
            )
            mean = percent(fmean(x.mean() for x in right))
            yield size if name == "random" else "", f"`{name}`", *map(_accuracy, right), mean, *differences


def many_shot(_: Recorded) -> Lines:
    tasks = _answers("many-shot")["135M"]
    yield "Shots", *(f"`{task}`" for task in tasks)
    for row in next(iter(tasks.values())).letters:
        shots = "0" if row == ZERO_SHOT else row.split()[-1].removesuffix("-shot")
        yield shots, *(_accuracy(each.right(row)) for each in tasks.values())


TABLES: dict[str, Callable[[Recorded], Lines]] = {
    "claims": claim_table,
    "nine-tasks": nine_tasks,
    "three-tasks": three_tasks,
    "masks": masks,
    "few-labels": few_labels,
    "rivals": rivals,
    "i2cl": i2cl,
    "rival-costs": rival_costs,
    "intents": intents,
    "rare-labels": rare_labels,
    "unknown-intents": unknown_intents,
    "mmlu": mmlu,
    "vectors": vectors,
    "choices": choices,
    "many-shot": many_shot,
}


def with_tables(page: str) -> str:
    recorded = read_recorded()

    def written(found: re.Match[str]) -> str:
        headings, *rows = TABLES[found[1]](recorded)
        lines = (f"| {' | '.join(cells)} |\n" for cells in (headings, ["---"] * len(headings), *rows))
        return f"<!-- table: {found[1]} -->\n\n{''.join(lines)}"

    return re.sub(r"<!-- table: (\S+) -->\n(?:\n(?:\|.*\n)+)?", written, page)


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    write_file(PAGE, with_tables(PAGE.read_text("utf-8")))


if __name__ == "__main__":
    main()
