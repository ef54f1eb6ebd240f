"""The responses, packed for the page's table of examples."""

from collections.abc import Sequence
from typing import Any

from icl_engine.report.figures import FACTOR_NAMES, leading_row
from icl_engine.report.runs import Run
from icl_engine.scoring.decomposition import factor_of
from icl_engine.scoring.parsing.labels import CATEGORIES


def pack_examples(runs: Sequence[Run]) -> dict[str, Any]:
    """A column holds one condition's responses under one seed and order. Each text is stored once."""
    texts: dict[str | None, int] = {}
    sets: list[Run] = []  # the first run on each test set, whose order the others follow
    columns = []
    for run in runs:
        number = next((i for i, each in enumerate(sets) if each.test_set == run.test_set), len(sets))
        if number == len(sets):
            sets.append(run)
        order = [own for _, own in sorted(zip(sets[number].order, run.order, strict=True))]
        for row in run.data.every_row:
            condition, seeds = row.name, run.responses[row.name]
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
    factors = {f"{old} {new}": FACTOR_NAMES[factor_of(old, new)] for old in CATEGORIES for new in CATEGORIES}
    return {
        "texts": list(texts),
        "sets": [run.examples for run in sets],
        "columns": columns,
        "factors": factors,
    }
