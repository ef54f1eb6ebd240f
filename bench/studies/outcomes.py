"""The recorded runs of a study: how each test row was answered, and no text of it."""

import re
from itertools import chain
from pathlib import Path

from pydantic import Field

from icl_engine.files import write_file
from icl_engine.records import Record
from icl_engine.results.responses import Response
from icl_engine.tasks.task import Example, Task

RESULTS = Path(__file__).parents[1] / "results/studies"
STUDY_FILES = Path(__file__).with_name("files")
RIGHT = "R"
# The letter that stands for a wrong answer of each category. An open task's answers have the category None.
WRONG = {"isif": "w", "isoof": "f", "oos": "o", None: "w"}
# A rough test of the passive voice: a form of "be", at most one adverb, and a word that ends as participles do.
_PASSIVE = re.compile(
    r"\b(?:is|are|was|were|be|been|being) (?:\w+ly |not )?"
    r"(?:\w{2,}(?:ed|en|wn|ught)|made|told|sent|held|left|found|lost|paid|put|done|kept|felt|met|won)\b"
)


class RecordedRun(Record):
    model: str
    task: str
    method: str | None  # None for a decompose run
    seed: int
    shots: int = 5  # of the prompts from which a method scored the neurons
    outcomes: dict[str, list[str]]  # by row: a letter for each test row, under each seed or draw
    # Where an answer is not simply right or wrong: by row and measure, a number for each draw and test row.
    measures: dict[str, dict[str, list[list[float]]]] = Field(default_factory=dict)
    majority: float | None
    p: float | None = None
    alpha: float | None = None
    strongest_baseline: str | None = None
    version: str
    machine: str
    dtype: str
    seconds: int  # the time for the model and task, divided among their runs

    @property
    def test_rows(self) -> int:
        numbers = (draws for by_measure in self.measures.values() for draws in by_measure.values())
        return len(next(chain(self.outcomes.values(), numbers))[0])


def letter(response: Response) -> str:
    if response.score is None:
        raise ValueError(f"{response.condition} has no response to test row {response.index}")
    return RIGHT if response.score else WRONG[response.category]


def measures(task: Task, example: Example, response: Response) -> dict[str, float]:
    """Return the numbers that are recorded of a response to a span task or a generation task."""
    judged = task.scorer.judge(example, response.response or "")
    if task.kind == "spans":
        return dict(zip(("right", "wrong", "ifoos", "gold", "oof"), map(float, judged.counts), strict=True))
    is_passive = bool(_PASSIVE.search(response.response or ""))
    return {"score": round(judged.score, 3), "passive": float(is_passive)}


def file_of(study: str) -> Path:
    return RESULTS / f"{study}.jsonl"


def read_runs(path: Path) -> list[RecordedRun]:
    lines = path.read_text().splitlines() if path.exists() else []
    return [RecordedRun.model_validate_json(line) for line in lines]


def write_runs(path: Path, runs: list[RecordedRun]) -> None:
    write_file(path, "".join(run.model_dump_json(exclude_defaults=True) + "\n" for run in runs))
