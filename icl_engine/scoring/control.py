"""The random control. Random masks differ widely, so several are drawn and their spread is in the intervals."""

import math
from collections.abc import Sequence
from statistics import stdev

from icl_engine.scoring.intervals import Interval, widened
from icl_engine.scoring.protocols import ExampleLike, TaskLike
from icl_engine.scoring.summary import Gain, Runs, Summary, summarise

DRAWS = 5
_T = 2.776  # Student's 97.5th percentile for that many draws; cautious for more


def margin(figures: Sequence[float], rivals: float = math.inf) -> float:
    """How far the draws' mean may lie from the mean of `rivals` further draws; by default, of all there are."""
    return _T * stdev(figures) * math.sqrt(1 / len(figures) + 1 / rivals) if len(figures) > 1 else 0.0


def summarise_control(
    task: TaskLike, examples: Sequence[ExampleLike], draws: Runs, baseline: Runs
) -> Summary:
    """The mean over the draws, by exact match."""
    baselines = _repeated(baseline, len(draws))
    mean = summarise(task, examples, draws, baselines, strict=True)
    each = [summarise(task, examples, [a], [b], strict=True) for a, b in zip(draws, baselines, strict=True)]

    def with_spread(name: str, limits: Interval | None, least: float = -1.0) -> Interval:
        assert limits
        return widened(getattr(mean, name), limits, margin([getattr(draw, name) for draw in each]), least)

    factors = {name: with_spread(name, limits) for name, limits in (mean.factor_intervals or {}).items()}
    return mean.model_copy(
        update={
            "interval": with_spread("accuracy", mean.interval, least=0.0),
            "gain_interval": with_spread("gain", mean.gain_interval),
            "factor_intervals": factors or None,
        }
    )


def gain_over_control(task: TaskLike, examples: Sequence[ExampleLike], runs: Runs, draws: Runs) -> Gain:
    """A mask that found nothing is one more draw, so it has to stand out from single draws, not from their mean."""
    gain = summarise(task, examples, _repeated(runs, len(draws)), draws, strict=True).as_gain()
    spread = margin(summarise(task, examples, draws, strict=True).seed_accuracies or (), rivals=len(runs))
    return Gain(gain=gain.gain, gain_interval=widened(gain.gain, gain.gain_interval, spread))


def _repeated(runs: Runs, count: int) -> Runs:
    """Each seed's run, once for each of that seed's draws."""
    return [run for run in runs for _ in range(count // len(runs))]
