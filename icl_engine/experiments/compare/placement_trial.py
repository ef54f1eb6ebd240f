"""Choosing the placement: by what the model takes, and by a trial, since small models may ignore a system message."""

from collections.abc import Sequence
from dataclasses import replace

from icl_engine.errors import TaskError
from icl_engine.evaluation.recording import asked_as
from icl_engine.evaluation.token_limit import token_limit
from icl_engine.execution.session import Ask, Session, fits
from icl_engine.experiments.compare.design import Condition
from icl_engine.results.run import PlacementTrial
from icl_engine.runtime.sampling import Decoding
from icl_engine.scoring.summary import summarise
from icl_engine.tasks.demonstrations.plan import DemonstrationPlan
from icl_engine.tasks.demonstrations.retrieval import Retriever
from icl_engine.tasks.prompts import without_ending
from icl_engine.tasks.sampling import take
from icl_engine.tasks.task import Task, unseen_in_test

TRIAL_ROWS = 24
_PLACEMENTS = ("system", "turns")


def try_placements(
    session: Session,
    task: Task,
    conditions: Sequence[Condition],
    seed: int,
    retriever: Retriever,
    max_new_tokens: int | None,
) -> PlacementTrial | None:
    """With each choice of demonstrations, at the most shots, in the first wording. None with nothing to try it on."""
    few_shot = [condition for condition in conditions if condition.shots]
    task = replace(task, train=unseen_in_test(task))
    if not few_shot or not (rows := take(task.train, TRIAL_ROWS, seed)):
        return None
    shots, detailed = max(each.shots for each in few_shot), all(each.lists_labels for each in few_shot)
    wording = few_shot[0].framing.wording
    decoding = Decoding(token_limit(session, wording.task, rows, max_new_tokens).tokens)
    runs: dict[str, list[list[Ask]]] = {placement: [] for placement in _PLACEMENTS}
    for choice in dict.fromkeys(each.demos for each in few_shot if each.demos):
        try:
            plan = DemonstrationPlan.choose(task, rows, shots, seed, choice, retriever).worded(wording)
        except TaskError:  # the rows are too few, once the query is one of them
            continue
        for placement, asks in runs.items():
            prompts = enumerate(plan.prompts(placement, detailed))
            asks.append([Ask(asked_as("training", i, rows[i]), prompt, decoding) for i, prompt in prompts])
    every = [*runs["system"], *runs["turns"]]
    kept = [index for index in range(len(rows)) if all(fits(session, run[index]) for run in every)]
    if not every or not kept:
        return None
    answers = iter(session.answer((run[index] for run in every for index in kept), "Choosing the placement"))
    task, examples = wording.task, [wording.example(rows[index]) for index in kept]
    system, turns = (
        [[without_ending(task, next(answers).text or "") for _ in kept] for _ in runs[name]]
        for name in _PLACEMENTS
    )
    before, after = summarise(task, examples, system), summarise(task, examples, turns, system)
    assert before.accuracy is not None and after.accuracy is not None
    return PlacementTrial(
        rows=len(kept), system=before.accuracy, turns=after.accuracy, **dict(after.as_gain())
    )
