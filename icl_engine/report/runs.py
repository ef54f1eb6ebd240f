"""Reading run folders, and refusing those that are damaged or of a newer format."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from pydantic import ValidationError

from icl_engine.errors import StorageError
from icl_engine.files import PathLike
from icl_engine.report.figures import Data, rows_of
from icl_engine.report.schema import RESULTS, Response

NEWEST_FORMAT = 1


class Example(NamedTuple):
    text: str
    answers: tuple[str, ...]
    group: str


@dataclass(frozen=True)
class Run:
    name: str
    data: Data
    examples: tuple[Example, ...]  # in the run's order
    responses: dict[str, dict[int | None, list[Response]]]  # by condition and seed, one for each example

    @cached_property
    def order(self) -> list[int]:
        """Sorts the examples, so that two runs pair up however they were shuffled."""
        return sorted(range(len(self.examples)), key=self.examples.__getitem__)

    @cached_property
    def test_set(self) -> tuple[Example, ...]:
        """Equal for runs on the same examples."""
        return tuple(self.examples[index] for index in self.order)


def read_results(folder: PathLike) -> Data:
    path = Path(folder) / "results.json"
    if not path.is_file():
        raise StorageError(
            f"{folder} has no results.json: it is not a run folder, or its run has not finished"
        )
    try:
        data = json.loads(path.read_bytes())
        version = data.get("format_version") if isinstance(data, dict) else None
        if not isinstance(version, int):
            raise ValueError("it has no format_version")
        if version > NEWEST_FORMAT:
            raise StorageError(
                f"{path} has format version {version}, and this icl-engine reads up to {NEWEST_FORMAT}: upgrade it"
            )
        RESULTS.validate_python(data, strict=True)
    except (OSError, ValueError, RecursionError) as error:
        raise StorageError(f"cannot use {path}: {_cause(error)}") from error
    return data


def read_run(folder: PathLike, data: Data, name: str) -> Run:
    """`data` is the folder's results, which say what responses it must hold."""
    path, number = Path(folder) / "responses.jsonl", 0
    responses: dict[str, dict[int | None, list[Response]]] = {}
    try:
        with path.open("rb") as file:
            for line in file:
                number += 1
                response = Response.model_validate(json.loads(line), strict=True)
                responses.setdefault(response.condition, {}).setdefault(response.seed, []).append(response)
    except (OSError, ValueError, RecursionError) as error:
        raise StorageError(
            f"cannot use {path}{f', line {number}' * bool(number)}: {_cause(error)}"
        ) from error
    rows = rows_of(data)
    expected = Counter({row["condition"]: len(row.get("seeds", [None])) for row in rows})
    indices = list(range(rows[0]["n"] + rows[0]["missing"]))
    if expected != Counter({condition: len(seeds) for condition, seeds in responses.items()}) or any(
        [response.index for response in each] != indices
        for seeds in responses.values()
        for each in seeds.values()
    ):
        raise StorageError(f"cannot use {path}: it does not hold the responses that results.json describes")
    first = next(iter(responses[rows[0]["condition"]].values()))
    return Run(name, data, tuple(Example(x.text, tuple(x.answers), x.group) for x in first), responses)


def run_names(folders: Sequence[PathLike]) -> list[str]:
    names = [Path(folder).resolve().name for folder in folders]
    return names if len(set(names)) == len(names) else [f"{name} ({i})" for i, name in enumerate(names, 1)]


def _cause(error: Exception) -> str:
    if isinstance(error, ValidationError):
        first = error.errors(include_input=False)[0]
        return f"it is damaged at {'.'.join(map(str, first['loc'])) or 'the top'} ({first['msg']})"
    return str(error.strerror) if isinstance(error, OSError) else f"it is damaged ({error})"
