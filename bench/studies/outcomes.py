"""The recorded runs of a study: how each test row was answered, and no text of it."""

from pathlib import Path

from icl_engine.files import write_file
from icl_engine.records import Record
from icl_engine.results.responses import Response

RESULTS = Path(__file__).parents[1] / "results/studies"
RIGHT = "R"
# The letter that stands for a wrong answer of each category. An open task's answers have the category None.
WRONG = {"isif": "w", "isoof": "f", "oos": "o", None: "w"}


class RecordedRun(Record):
    model: str
    task: str
    method: str | None  # None for a decompose run
    seed: int
    outcomes: dict[str, list[str]]  # by row: a letter for each test row, under each seed or draw
    majority: float | None
    p: float | None = None
    alpha: float | None = None
    strongest_baseline: str | None = None
    version: str
    machine: str
    dtype: str
    seconds: int  # the time for the model and task, divided among their runs


def letter(response: Response) -> str:
    if response.score is None:
        raise ValueError(f"{response.condition} has no response to test row {response.index}")
    return RIGHT if response.score else WRONG[response.category]


def file_of(study: str) -> Path:
    return RESULTS / f"{study}.jsonl"


def read_runs(path: Path) -> list[RecordedRun]:
    lines = path.read_text().splitlines() if path.exists() else []
    return [RecordedRun.model_validate_json(line) for line in lines]


def write_runs(path: Path, runs: list[RecordedRun]) -> None:
    write_file(path, "".join(run.model_dump_json(exclude_defaults=True) + "\n" for run in runs))
