"""The figures of `amplify`, for one run or for a study's seeds together."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from icl_engine.choices import READINGS, ReadingName
from icl_engine.evaluation.readings import runs_of
from icl_engine.results.run import ReadRow, Response, Rivalry
from icl_engine.scoring.control import summarise_control
from icl_engine.scoring.summary import Runs, Summary, summarise
from icl_engine.tasks.task import Example, Task

MASKED = ("amplified", "random")
WITHOUT_A_MODEL = ("embeddings", "majority")
ReadRuns = Mapping[ReadingName, Runs]  # a condition's answers in each reading


def read_runs(responses: Sequence[Response], condition: str) -> ReadRuns:
    own = [response for response in responses if response.condition == condition]
    return {reading: runs_of(own, condition, reading) for reading in READINGS if own[0].has(reading)}


@dataclass(frozen=True)
class Judge:
    task: Task
    test: Sequence[Example]

    def summary(self, row: str, runs: Runs, zero_shot: Runs) -> Summary:
        if row == "random":
            return summarise_control(self.task, self.test, runs, zero_shot)
        summary = summarise(self.task, self.test, runs, zero_shot, strict=True)
        return summary.without_forms() if row in WITHOUT_A_MODEL else summary

    def readings(self, row: str, runs: ReadRuns, zero_shot: ReadRuns) -> dict[ReadingName, Summary] | None:
        """Those but the free one."""
        return {
            name: self.summary(row, runs[name], zero_shot[name]) for name in runs if name != "free"
        } or None

    def rivalry(self, masked: Runs, baselines: Sequence[tuple[ReadRow, ReadRuns]]) -> Rivalry | None:
        """Against the highest score, where each baseline is in the reading that its training rows chose."""
        if self.task.kind != "labels":
            return None
        row, runs = max(
            ((x.read_as(x.chosen_reading), runs) for x, runs in baselines), key=lambda pair: pair[0].accuracy
        )
        gain = summarise(self.task, self.test, masked, runs[row.reading], strict=True).as_gain()
        return Rivalry(**dict(gain), condition=row.condition, reading=row.reading, accuracy=row.accuracy)
