"""A run folder, arranged for its page."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from icl_engine.choices import ORIGINAL
from icl_engine.files import PathLike
from icl_engine.report.figures import grouped
from icl_engine.results.folder import read_responses
from icl_engine.results.responses import Response
from icl_engine.results.row import Row
from icl_engine.results.run import RunResults
from icl_engine.scoring.draws import Draws
from icl_engine.scoring.scorers.base import Judgement


class Example(NamedTuple):
    text: str
    answers: tuple[str, ...]
    group: str
    pairs: tuple[tuple[str, str], ...] = ()


@dataclass(frozen=True)
class Run:
    name: str
    data: RunResults
    examples: tuple[Example, ...]  # in the run's order
    # By row name, seed and order: one for each example.
    responses: dict[str, dict[tuple[int | None, int | None], list[Response]]]
    is_rescored: bool = False  # by exact match

    @cached_property
    def order(self) -> list[int]:
        """The indices that sort the examples, so that two runs pair up however they were shuffled."""
        return sorted(range(len(self.examples)), key=self.examples.__getitem__)

    @cached_property
    def test_set(self) -> tuple[Example, ...]:
        """The examples in sorted order, which is equal for runs on the same examples."""
        return tuple(self.examples[index] for index in self.order)

    def draws(self, row: Row, judged: Iterable[Sequence[Judgement | None]]) -> Draws:
        """Gather the judgements of each of a row's passes, in the order of `test_set`."""
        passes = [[each[index] for index in self.order] for each in judged]
        if row.setting:
            return Draws(passes, row.orders, row.samples_orders)
        return Draws(passes, len(passes))  # the draws of a control

    @cached_property
    def scores(self) -> dict[str, Draws]:
        """The stored score of every response, by the name of its row."""

        def stored(response: Response) -> Judgement | None:
            return None if response.score is None else Judgement(response.score, (response.score,))

        return {
            row.name: self.draws(row, (list(map(stored, each)) for each in self.responses[row.name].values()))
            for row in self.data.rows
        }


def read_run(folder: PathLike, data: RunResults, name: str) -> Run:
    stored = grouped(read_responses(folder, data), lambda response: response.condition)
    responses = {
        row.name: grouped(
            (each.read_as(row.reading) for each in stored[row.condition]), lambda each: each.draw
        )
        for row in data.rows
    }
    # Where it can, the page shows the task's own labels as the answers.
    plainest = min(data.rows, key=lambda row: row.label_words != ORIGINAL)
    first = next(iter(responses[plainest.name].values()))
    return Run(name, data, tuple(Example(x.text, tuple(x.answers), x.group) for x in first), responses)


def run_names(folders: Sequence[PathLike]) -> list[str]:
    names = [Path(folder).resolve().name for folder in folders]
    return names if len(set(names)) == len(names) else [f"{name} ({i})" for i, name in enumerate(names, 1)]
