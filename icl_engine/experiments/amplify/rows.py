"""The rows of `amplify`, for one run or for a study's seeds together."""

from collections.abc import Mapping

from icl_engine.evaluation.rows import Evaluated
from icl_engine.results.row import WITH_INTERVENTION, Row, VersusBaseline, gap_closed, in_chosen_reading

_NOT_DRAWN = ("zero-shot", "majority")


def amplify_rows(evaluated: Mapping[str, Evaluated]) -> list[Row]:
    """Measure every condition from zero-shot, and the mask against its control and its strongest baseline too."""
    zero_shot, masked = evaluated["zero-shot"], evaluated["amplified"]
    unset = dict.fromkeys(("versus_random", "versus_baseline", "gap_closed"))
    rows = {
        name: [
            each.row(zero_shot, reading, draws=0 if name in _NOT_DRAWN else len(masked.passes), **unset)
            for reading in each.condition.readings
        ]
        for name, each in evaluated.items()
    }
    versus, mask = None, rows["amplified"][0]
    if masked.condition.task.scorer.classifies:
        rivals = (in_chosen_reading(rows[name]) for name in rows if name not in WITH_INTERVENTION)
        best = max(rivals, key=lambda row: row.accuracy or 0)
        gain = masked.gain_over(evaluated[best.condition], best.reading)
        versus = VersusBaseline(**dict(gain), **best.model_dump(include={"condition", "reading", "accuracy"}))
    rows["amplified"][0] = mask.model_copy(
        update={
            "versus_random": masked.gain_over(evaluated["random"], is_control=True),
            "versus_baseline": versus,
            "gap_closed": gap_closed(mask.gain, rows["few-shot"][0].as_gain()),
        }
    )
    return [row for readings in rows.values() for row in readings]
