"""Choosing the placement by a trial on training rows, since small models may ignore a system message."""

from contextlib import suppress
from dataclasses import replace

from icl_engine.errors import TaskError
from icl_engine.evaluation.condition import Condition
from icl_engine.evaluation.evaluate import evaluate
from icl_engine.evaluation.prompt_format import PromptFormat
from icl_engine.evaluation.rows import Evaluated
from icl_engine.evaluation.token_limit import token_limit
from icl_engine.execution.session import Session, fits
from icl_engine.experiments.compare.design import Design
from icl_engine.results.run import PlacementTrial
from icl_engine.runtime.sampling import Decoding
from icl_engine.tasks.demonstrations.retrieval import Retriever
from icl_engine.tasks.demonstrations.selector import Selector
from icl_engine.tasks.sampling import take
from icl_engine.tasks.task import Task, unseen_in_test

TRIAL_ROWS = 24


def try_placements(
    session: Session, task: Task, design: Design, retriever: Retriever
) -> PlacementTrial | None:
    """Set `turns` against `system` with each choice of demonstrations, at the most shots, in the first wording."""
    few_shot, options = [each for each in design.treatments if each.shots], design.options
    task = replace(task, train=unseen_in_test(task))
    if not few_shot or not (rows := take(task.train, TRIAL_ROWS, options.seed)):
        return None
    shots, detailed = max(each.shots for each in few_shot), all(each.lists_labels for each in few_shot)
    wording, selectors = few_shot[0].framing.wording, []
    # So few queries would share no encoding, so exact retrieval costs them less.
    for choice in dict.fromkeys("retrieval" if x.is_approximate else x.demos for x in few_shot if x.demos):
        selector = Selector(task, shots, options.seed, choice, retriever, memo={})
        with suppress(TaskError):  # the rows are too few, once the query is one of them
            selector.plan(rows)
            selectors.append(selector)
    decoding = Decoding(token_limit(session, wording.task, rows, options.max_new_tokens).tokens)
    conditions = [
        Condition("", PromptFormat(wording, placement, detailed), selector, decoding)
        for placement in ("system", "turns")
        for selector in selectors
    ]
    asks = zip(*(condition.asks(rows, "training") for condition in conditions), strict=True)
    if not (
        kept := [row for row, own in zip(rows, asks, strict=False) if all(fits(session, ask) for ask in own)]
    ):
        return None
    passes = evaluate(session, conditions, kept, stage="Choosing the placement", split="training")
    count = len(selectors)
    system, turns = (
        Evaluated(each, count, repeats_are_sampled=False) for each in (passes[:count], passes[count:])
    )
    before, after = system.row(system, "free"), turns.row(system, "free")
    assert before.accuracy is not None and after.accuracy is not None
    return PlacementTrial(
        rows=len(kept), system=before.accuracy, turns=after.accuracy, **dict(after.as_gain())
    )
