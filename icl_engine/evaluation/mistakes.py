"""The errors of a condition on a task with labels: by label, and its most confident mistakes."""

from collections.abc import Iterator
from pathlib import PurePath
from statistics import fmean

from icl_engine.choices import ReadingName
from icl_engine.evaluation.evaluate import Pass
from icl_engine.evaluation.rows import Evaluated
from icl_engine.results.run import Errors, Mistake
from icl_engine.scoring.label_errors import NO_LABEL, Outcome, macro_f1
from icl_engine.scoring.scorers.labels import LabelScorer

MISTAKES = 10  # how many are kept of each condition
_EXCERPT = 300  # characters


def errors_of(evaluated: Evaluated, reading: ReadingName) -> Iterator[Errors]:
    """Yield the errors, if the task has labels and any response came. The mistakes are those of the first pass."""
    scorer = evaluated.condition.task.scorer
    passes = [one for one in evaluated.passes if any(one.judgements[reading])]
    if not passes or not isinstance(scorer, LabelScorer):
        return
    outcomes = [
        {i: scorer.outcome(one.examples[i], x) for i, x in enumerate(one.judgements[reading]) if x}
        for one in passes
    ]
    mistakes = [_mistake(passes[0], reading, i, x) for i, x in outcomes[0].items() if x.answer != x.predicted]
    yield Errors(
        condition=evaluated.condition.name,
        reading=reading,
        macro_f1=fmean(macro_f1(scorer.label_scores(list(each.values()))) for each in outcomes),
        labels=scorer.label_scores([x for each in outcomes for x in each.values()]),
        mistakes=sorted(mistakes, key=lambda x: (x.predicted == NO_LABEL, -(x.probability or 0)))[:MISTAKES],
    )


def _mistake(one: Pass, reading: ReadingName, index: int, outcome: Outcome) -> Mistake:
    response = one.responses[index]
    ranking = response.ranked if reading == "free" else getattr(response, reading)
    probability = ranking.probabilities.get(outcome.predicted) if ranking else None
    return Mistake(
        index=index,
        place=PurePath(one.examples[index].place).name,  # a sheet's name cannot hold a slash
        text=response.text[:_EXCERPT],
        answer=outcome.answer,
        predicted=outcome.predicted,
        probability=probability and round(probability, 3),  # further digits vary with the batch
    )
