"""The errors of a run's conditions, from its responses."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import PurePath
from statistics import fmean

from icl_engine.choices import ReadingName
from icl_engine.results.run import Errors, Mistake, Named, Response
from icl_engine.scoring.label_errors import NO_LABEL, Outcome, label_scores, macro_f1
from icl_engine.scoring.parsing.labels import ISIF
from icl_engine.tasks.task import Example, Task

MISTAKES = 10  # that are kept of a condition
_EXCERPT = 300  # characters


def errors_of(
    task: Task, test: Sequence[Example], rows: Iterable[Named], responses: Sequence[Response]
) -> list[Errors]:
    """Figures are over all seeds and orders, and the mistakes are the first's."""
    found = []
    for row in rows if task.kind == "labels" else ():
        seeds = defaultdict(list)
        for response in responses:
            if response.condition == row.condition and (read := response.read_as(row.reading)).category:
                seeds[read.run].append(read)
        if not seeds:
            continue
        outcomes = [list(map(_outcome, each)) for each in seeds.values()]
        found.append(
            Errors(
                condition=row.condition,
                reading=row.reading,
                macro_f1=fmean(macro_f1(task.labels, each) for each in outcomes),
                labels=label_scores(task.labels, [x for each in outcomes for x in each]),
                mistakes=_most_confident(test, next(iter(seeds.values())), row.reading),
            )
        )
    return found


def _outcome(response: Response) -> Outcome:
    predicted = response.label if response.category == ISIF and response.label else NO_LABEL
    return Outcome(predicted if predicted in response.answers else response.answers[0], predicted)


def _most_confident(
    test: Sequence[Example], responses: Sequence[Response], reading: ReadingName
) -> list[Mistake]:
    mistakes = []
    for response in responses:
        answer, predicted = _outcome(response)
        if answer == predicted:
            continue
        ranking = response.calibrated if reading == "calibrated" else response.ranked
        probability = ranking.probabilities.get(predicted) if ranking else None
        mistakes.append(
            Mistake(
                index=response.index,
                place=PurePath(test[response.index].place).name,  # a sheet's name cannot hold a slash
                text=response.text[:_EXCERPT],
                answer=answer,
                predicted=predicted,
                probability=probability and round(probability, 3),  # further digits vary with the batch
            )
        )
    return sorted(mistakes, key=lambda x: (x.predicted == NO_LABEL, -(x.probability or 0)))[:MISTAKES]
