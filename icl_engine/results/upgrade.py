"""Reading the results of earlier releases by today's rules, and making a recipe for a folder that has none.

Only the typed results change, and with them the report. `as_json` still gives the file as it was stored.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from icl_engine.results.means import means_over_tasks
from icl_engine.results.recipe import RECIPE_VERSION, Recipe, StoredCondition, StoredExample, WholeTask
from icl_engine.results.responses import Response
from icl_engine.results.row import Row, gap_closed
from icl_engine.results.run import RunResults
from icl_engine.results.study import StudyResults, TaskRow
from icl_engine.scoring.confidence import MOST_HELD_OUT
from icl_engine.scoring.draws import difference_margin
from icl_engine.scoring.intervals import draw_margin, widened
from icl_engine.scoring.summary import Gain

AnyRow = TypeVar("AnyRow", Row, TaskRow)
_SEEDED = ("random", "balanced", "homo-random", "hetero-random")
_WIDENED = (
    "These results are from before release 0.9, whose intervals left out the draws. They are widened here, the "
    "factors' by the margin of the gain, and results.json has them as they were. Run the command again to renew it."
)


def upgraded_run(run: RunResults) -> RunResults:
    if not _predates_draws(run.rows):
        return run
    config = {"placement": "turns"} | run.config if run.is_amplify else run.config  # 0.1 had no other
    rows = _covering_draws(run.rows)
    return run.model_copy(update={"config": config, "rows": rows, "notes": run.notes + _note(run.rows, rows)})


def upgraded_study(study: StudyResults, majority_in: Callable[[str], float | None]) -> StudyResults:
    """Upgrade a study's rows and means. `majority_in` reads the commonest answer's rate from a run's folder."""
    if not _predates_draws(study.rows):
        return study
    folders = {
        (x.model, x.task, "decompose" if x.about == "decompose" else "amplify"): x.folder for x in study.runs
    }
    rows = []
    for where in dict.fromkeys((row.model, row.task, row.experiment) for row in study.rows):
        own = [row for row in study.rows if (row.model, row.task, row.experiment) == where]
        majority = majority_in(folders[where]) if where in folders else None
        rows += [row.model_copy(update={"majority": majority}) for row in _covering_draws(own)]
    notes = study.notes + _note(study.rows, rows)
    return study.model_copy(update={"rows": rows, "summary": means_over_tasks(rows), "notes": notes})


def _predates_draws(rows: Sequence[Row]) -> bool:
    return any("draws" not in row.model_fields_set for row in rows)


def _note(before: Sequence[Row], after: Sequence[Row]) -> list[str]:
    pairs = zip(before, after, strict=True)
    return [_WIDENED] * any((a.interval, a.gain_interval) != (b.interval, b.gain_interval) for a, b in pairs)


def _covering_draws(rows: Sequence[AnyRow]) -> list[AnyRow]:
    """Widen the intervals of one task's rows by the spread of their stored scores, and count their draws."""
    upgraded = {row.name: row for row in rows}
    for row in rows:
        role, scores = getattr(row, "row", None) or row.condition, _draw_scores(row)
        is_drawn = row.demos in _SEEDED or row.setting == "wrong-labels" or len(row.seeds) > 1
        is_drawn = is_drawn if row.setting else role not in ("zero-shot", "majority")
        new: dict[str, Any] = {"draws": is_drawn * (len(row.seeds) or 1)}
        if row.interval and row.accuracy is not None and role != "random":  # a control's covered its draws
            new["interval"] = widened(row.accuracy, row.interval, draw_margin(scores, row.n), least=0.0)
        if row.gain is not None and role != "random":
            margin = difference_margin(scores, _draw_scores(upgraded[row.baseline_name]), row.n)
            limit = 1.0 if row.metric == "accuracy" else np.inf
            new["gain_interval"] = _widened(row.as_gain(), margin).gain_interval
            new["factor_intervals"] = row.factor_intervals and {
                name: widened(getattr(row, name), limits, margin, -limit, limit)
                for name, limits in row.factor_intervals.items()
            }
        if row.versus_random:
            new["versus_random"] = _widened(row.versus_random, draw_margin(scores, row.n))
        if versus := row.versus_baseline:
            margin = difference_margin(scores, _draw_scores(upgraded[versus.name]), row.n)
            new["versus_baseline"] = _widened(versus, margin)
        if row.gap_closed is not None:
            few_shot = upgraded.get(f"few-shot k={row.shots}") or upgraded["few-shot"]
            new["gap_closed"] = gap_closed(row.gain, few_shot.as_gain())
        upgraded[row.name] = row.model_copy(update=new)
    return list(upgraded.values())


def _widened(gain: Gain, margin: float) -> Gain:
    return gain.model_copy(update={"gain_interval": widened(gain.gain, gain.gain_interval, margin)})


def _draw_scores(row: Row) -> np.ndarray:
    by_order = len(row.seeds) == 1 and row.order_accuracies and row.samples_orders
    return np.array((row.widest_orders if by_order else row.seed_accuracies) or [0.0])


def recovered_recipe(record: RunResults, responses: Sequence[Response]) -> Recipe | None:
    """Make a recipe for a folder from before release 0.5, which has none. Its test rows calibrate confidence."""
    if record.placement != "turns" or [mask.category for mask in record.masks] != [""]:
        return None
    tested = [x for x in responses if x.condition == "zero-shot"][:MOST_HELD_OUT]
    return Recipe(
        format_version=RECIPE_VERSION,
        task=WholeTask.model_validate(record.task.as_json()),
        categories=[""],
        end_of_answer="",
        ways={name: StoredCondition() for name in ("zero-shot", "amplified")},
        held_out=list(range(len(tested))),
        rows=[StoredExample(text=x.text, answers=x.answers, group="") for x in tested],
    )
