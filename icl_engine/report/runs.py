"""A run folder, arranged for its page."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from icl_engine.choices import ORIGINAL
from icl_engine.files import PathLike
from icl_engine.report.figures import grouped
from icl_engine.results.folder import read_responses
from icl_engine.results.run import DecomposeRow, Response, RunResults


class Example(NamedTuple):
    text: str
    answers: tuple[str, ...]
    group: str


@dataclass(frozen=True)
class Run:
    name: str
    data: RunResults
    examples: tuple[Example, ...]  # in the run's order
    # By row name, seed and order: one for each example.
    responses: dict[str, dict[tuple[int | None, int | None], list[Response]]]

    @cached_property
    def order(self) -> list[int]:
        """Sorts the examples, so that two runs pair up however they were shuffled."""
        return sorted(range(len(self.examples)), key=self.examples.__getitem__)

    @cached_property
    def test_set(self) -> tuple[Example, ...]:
        """Equal for runs on the same examples."""
        return tuple(self.examples[index] for index in self.order)


def read_run(folder: PathLike, data: RunResults, name: str) -> Run:
    stored = grouped(read_responses(folder, data), lambda response: response.condition)
    responses = {
        row.name: grouped(
            (each.read_as(row.reading) for each in stored[row.condition]), lambda each: each.run
        )
        for row in data.every_row
    }
    # Where it can, the page shows the task's own labels as the answers.
    plainest = min(
        data.every_row, key=lambda row: isinstance(row, DecomposeRow) and row.label_words != ORIGINAL
    )
    first = next(iter(responses[plainest.name].values()))
    return Run(name, data, tuple(Example(x.text, tuple(x.answers), x.group) for x in first), responses)


def run_names(folders: Sequence[PathLike]) -> list[str]:
    names = [Path(folder).resolve().name for folder in folders]
    return names if len(set(names)) == len(names) else [f"{name} ({i})" for i, name in enumerate(names, 1)]
