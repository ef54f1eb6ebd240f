"""The responses, packed for the page's table of examples."""

from collections.abc import Sequence
from itertools import product
from typing import Any

from icl_engine.report.figures import FACTOR_NAMES, leading_row, strongest_baseline
from icl_engine.report.findings.differences import Pairing
from icl_engine.report.runs import Run
from icl_engine.scoring.scorers.labels import LabelScorer, factor_of


def numbered_examples(run: Run, runs: Sequence[Run]) -> list[tuple[int, str]]:
    """Return the number on the page and the text of each of a run's examples.

    An example's number is its index in the first of `runs` that has the same examples, in whatever order.
    """
    first = next(each for each in runs if each.test_set == run.test_set)
    numbers = dict(zip(run.order, first.order, strict=True))
    return [(numbers[index], example.text) for index, example in enumerate(run.examples)]


def pack_examples(runs: Sequence[Run], paired: Sequence[Pairing]) -> dict[str, Any]:
    """Pack the responses in columns, each of one condition under one seed and order. Each text is stored once."""
    texts: dict[str | None, int] = {}
    sets: list[Run] = []  # the first run on each test set, whose order the others follow
    columns: list[dict[str, Any]] = []
    starts: dict[tuple[str, str], int] = {}  # the first column of each run's row
    for run in runs:
        number = next((i for i, each in enumerate(sets) if each.test_set == run.test_set), len(sets))
        if number == len(sets):
            sets.append(run)
        order = [own for _, own in sorted(zip(sets[number].order, run.order, strict=True))]
        for row in run.data.rows:
            condition, seeds = row.name, run.responses[row.name]
            starts[run.name, condition] = len(columns)
            # An older folder does not say which responses had gone on to another example when they were cut.
            cuts = sum(each.is_cut for responses in seeds.values() for each in responses)
            marks_cuts = row.reading == "free" and row.cut in (None, cuts)
            for (seed, number_of_order), responses in seeds.items():
                ordered = [responses[index] for index in order]
                name = f"{condition}, seed {seed}" if len({each for each, _ in seeds}) > 1 else condition
                name += "" if number_of_order is None else f", order {number_of_order}"
                columns.append(
                    {
                        "name": f"{run.name}: {name}" if len(runs) > 1 else name,
                        "leading": condition == leading_row(run.data).name,
                        "set": number,
                        "binary": run.data.task.metric == "accuracy",
                        "responses": [texts.setdefault(each.response, len(texts)) for each in ordered],
                        "scores": [None if each.score is None else round(each.score, 4) for each in ordered],
                        "cut": [index for index, each in enumerate(ordered) if marks_cuts and each.is_cut],
                        "categories": [each.category for each in ordered],
                    }
                )
    moves = product(LabelScorer.categories, repeat=2)
    factors = {f"{old} {new}": FACTOR_NAMES[factor_of(old, new)] for old, new in moves}
    return {
        "opening": [starts[side] for side in _headline_pair(runs[0], paired)],
        "texts": list(texts),
        "sets": [[(x.text, x.answers, x.group) for x in run.examples] for run in sets],
        "columns": columns,
        "factors": factors,
    }


def _headline_pair(first: Run, paired: Sequence[Pairing]) -> list[tuple[str, str]]:
    """Name the run and the row of each side of the headline's difference, with the side that is subtracted first."""
    for pair in map(Pairing.leader_first, paired):
        if pair.best:
            return [(pair.against, pair.best.against), (pair.run, pair.best.condition)]
    row, strongest = leading_row(first.data), strongest_baseline(first.data)
    return [(first.name, strongest.name if strongest else row.baseline_name), (first.name, row.name)]
