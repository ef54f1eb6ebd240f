"""Putting runs on one scale, so that a comparison's verdict, chart, tables and examples rest on the same scores."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from icl_engine.report.runs import Example, Run
from icl_engine.results.responses import Response
from icl_engine.results.row import Row
from icl_engine.scoring.draws import Draws
from icl_engine.scoring.parsing.labels import ISIF, ISOOF, OOS, Reader
from icl_engine.scoring.scorers.base import Judgement, Scorer
from icl_engine.scoring.summary import summarise

MEAN_SCORE = Scorer(Reader())
_STRICT = (
    "Beside a run of amplify, this run is scored anew by exact match. "
    "Its own page also counts a label that stands within a longer response."
)


def obstacle(first: Run, second: Run) -> str | None:
    """Say why two runs cannot be paired example by example, if they cannot."""
    if first.test_set != second.test_set:
        return "they were not tested on the same examples"
    if (first.data.task.kind, first.data.task.metric) != (second.data.task.kind, second.data.task.metric):
        return "their tasks are scored differently"
    return None


def scored_alike(runs: Sequence[Run]) -> list[Run]:
    """Score by exact match, as `amplify` does, each run of `decompose` that can be paired with a run of `amplify`."""
    strict = [run for run in runs if run.data.is_amplify]
    return [
        _by_exact_match(run) if not run.data.is_amplify and any(not obstacle(run, x) for x in strict) else run
        for run in runs
    ]


def by_own_scores(run: Run) -> Run:
    """Replace F1 or BLEU over the test set by the mean of each example's own score, which alone can be paired."""
    task = run.data.task
    if task.metric not in ("f1", "bleu-2"):
        return run
    rows = [_summarised(run, row, MEAN_SCORE, run.scores) for row in run.data.rows]
    task = task.model_copy(update={"metric": f"own {task.metric}"})
    return replace(run, data=run.data.model_copy(update={"rows": rows, "task": task}))


def _summarised(run: Run, row: Row, scorer: Scorer, draws: Mapping[str, Draws]) -> Row:
    summary = summarise(scorer, run.test_set, draws[row.name], draws[row.baseline_name])
    return row.model_copy(update=dict(summary)).by_order()


def _by_exact_match(run: Run) -> Run:
    data, responses = run.data, dict(run.responses)
    is_one_line = not any("\n" in answer for example in run.examples for answer in example.answers)
    words = data.config.get("label_words") or {}
    scorers = {
        x.condition: data.task.scorer(Reader(words.get(x.label_words, data.task.labels))) for x in data.rows
    }

    def judge(response: Response) -> Judgement | None:
        if (text := response.response) is None:
            return None
        if is_one_line and data.row(response.condition).placement == "plain":  # where amplify stops
            text = text.partition("\n")[0]
        gold = Example(response.text, tuple(response.answers), response.group)
        judged = scorers[response.condition].judge(gold, text, strict=True)
        if judged.category in (ISIF, None):
            return judged
        # The stored category knows the task's synonyms, which the results do not hold.
        return judged._replace(category=OOS if response.category == OOS else ISOOF)

    def rescored(response: Response) -> Response:
        judged = judge(response)
        return replace(response, score=judged.score, category=judged.category) if judged else response

    draws = {row.name: run.draws(row, judge) for row in data.rows if row.reading == "free"}
    for name in draws:
        responses[name] = {draw: list(map(rescored, each)) for draw, each in responses[name].items()}
    rows = [_summarised(run, x, scorers[x.condition], draws) if x.name in draws else x for x in data.rows]
    errors = [each for each in data.errors if each.reading != "free"]
    changed = {"rows": rows, "errors": errors, "notes": [_STRICT, *data.notes]}
    return replace(run, data=data.model_copy(update=changed), responses=responses, is_rescored=True)
