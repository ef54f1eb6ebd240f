"""rerun.json: how a repeated run's inputs and results compare with the original's."""

from typing import Literal

from icl_engine.records import Record
from icl_engine.scoring.intervals import Interval

RERUN = "rerun.json"
Input = Literal["data", "model", "encoder", "options", "versions", "device", "dtype", "backend"]


class Difference(Record):
    input: Input
    detail: str  # a sentence that names what differs


class ScoreChange(Record):
    run: str | None  # its folder within the original study
    row: str
    before: float
    interval: Interval | None  # of the original's score
    after: float

    @property
    def change(self) -> float:
        return self.after - self.before

    @property
    def is_within_interval(self) -> bool:
        return self.interval is not None and self.interval[0] <= self.after <= self.interval[1]


class Agreement(Record):
    agrees: bool  # whether every response and every score of the original came out the same
    responses: int  # of the original
    differing: int  # of those: their text, a label or a score is another now
    missing: int  # of those: the repeat has no response to that text under that condition
    added: int  # the repeat's responses to texts that the original did not test
    probability_change: float  # the largest, over the ranked labels of all responses
    score_changes: list[ScoreChange]  # the largest first
    added_conditions: list[str]  # which only the repeat has, and which are not compared


class Rerun(Record):
    """What `rerun` found. `agreement` is None after a dry run."""

    format_version: int
    kind: Literal["rerun"]
    versions: dict[str, str]
    run: str  # the original's folder
    out: str | None
    differences: list[Difference]
    unchecked: list[str]  # the inputs that cannot be compared, each with the cause
    agreement: Agreement | None
