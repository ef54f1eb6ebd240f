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
    data, rows, responses = run.data, [], dict(run.responses)
    is_one_line = not any("\n" in answer for example in run.examples for answer in example.answers)
    words, draws = data.config.get("label_words") or {}, {}
    for row in data.rows:  # a baseline comes before the rows that are measured from it
        if row.reading != "free":
            rows.append(row)
            continue
        scorer = data.task.scorer(Reader(words.get(row.label_words, data.task.labels)))
        stops_at_line = is_one_line and row.placement == "plain"  # as amplify does
        passes = run.responses[row.name]
        judged = {draw: [_judge(scorer, x, stops_at_line) for x in each] for draw, each in passes.items()}
        responses[row.name] = {draw: list(map(_rescored, passes[draw], judged[draw])) for draw in passes}
        draws[row.name] = run.draws(row, judged.values())
        rows.append(_summarised(run, row, scorer, draws))
    errors = [each for each in data.errors if each.reading != "free"]
    changed = {"rows": rows, "errors": errors, "notes": [_STRICT, *data.notes]}
    return replace(run, data=data.model_copy(update=changed), responses=responses, is_rescored=True)


def _judge(scorer: Scorer, response: Response, stops_at_line: bool) -> Judgement | None:
    if (text := response.response) is None:
        return None
    gold = Example(response.text, tuple(response.answers), response.group)
    judged = scorer.judge(gold, text.partition("\n")[0] if stops_at_line else text, strict=True)
    if judged.category in (ISIF, None):
        return judged
    # The stored category knows the task's synonyms, which the results do not hold.
    return judged._replace(category=OOS if response.category == OOS else ISOOF)


def _rescored(response: Response, judged: Judgement | None) -> Response:
    return replace(response, score=judged.score, category=judged.category) if judged else response
