"""Trying cells of the grid on prompts, and keeping what is known so far."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from icl_engine.methods.search.matches import greedy_matches
from icl_engine.model.step import Indices
from icl_engine.runtime.engine import Engine
from icl_engine.runtime.interventions.gains import TopGains
from icl_engine.runtime.interventions.mask import top_count
from icl_engine.runtime.runner import Job, Runner
from icl_engine.runtime.sampling import Decoding
from icl_engine.runtime.scheduling.cutting import in_groups
from icl_engine.runtime.scheduling.tree import MaskedPrompt

Pair = tuple[int, int]  # a cell and a prompt
UNTRIED = -1


class Trial(NamedTuple):
    cell: tuple[float, float]  # p and alpha
    prompt: Indices
    answers: tuple[str, ...]


def masked_prompts(ranked: Tensor, trials: Sequence[Trial]) -> tuple[list[MaskedPrompt], TopGains]:
    rows = {cell: row for row, cell in enumerate(dict.fromkeys(trial.cell for trial in trials))}
    masked = [MaskedPrompt(rows[trial.cell], trial.prompt) for trial in trials]
    return masked, TopGains(ranked, [top_count(ranked, p) for p, _ in rows], [alpha for _, alpha in rows])


def run_trials(engine: Engine, ranked: Tensor, trials: Sequence[Trial], decoding: Decoding) -> list[bool]:
    masked, gains = masked_prompts(ranked, trials)
    return greedy_matches(engine, masked, gains, [trial.answers for trial in trials], decoding)


class Contest(ABC):
    """Candidates that are tried on prompts. `outcomes` [candidates, prompts] holds a score from 0 to 1, or UNTRIED."""

    outcomes: np.ndarray

    @property
    def right(self) -> np.ndarray:
        return self.outcomes.clip(0).sum(1)

    @property
    def untried(self) -> np.ndarray:
        return (self.outcomes == UNTRIED).sum(1)

    @property
    def standing(self) -> np.ndarray:
        """An estimate of each candidate's accuracy, from its trials so far."""
        return self.right / (self.outcomes.shape[1] - self.untried)

    @abstractmethod
    def run(self, to_try: Mapping[int, Sequence[int] | np.ndarray], trials_left: int) -> None:
        """Try each candidate on its prompts. `trials_left` estimates what is left to run, these included."""


@dataclass(eq=False)
class Trials(Contest):
    """Runs the trials of a search, whose candidates are the cells of a grid. A right answer scores 1."""

    runner: Runner
    prompts: Sequence[Indices]
    answers: Sequence[tuple[str, ...]]
    ranked: Tensor
    cells: Sequence[tuple[float, float]]
    columns: int  # the grid has a column for each alpha
    decoding: Decoding

    def __post_init__(self) -> None:
        self.outcomes = np.full((len(self.cells), len(self.prompts)), UNTRIED, np.int8)
        self.rechecked = 0  # how many screened trials were computed again in float32
        first = MaskedPrompt(0, self.prompts[0])
        # A visit to a cell computes the shared prefix again, unless the engine has had room to keep it.
        self.prefix_rows = min(MaskedPrompt(0, tokens).shared(first) for tokens in self.prompts)
        self.own_rows = np.array([len(tokens) - self.prefix_rows + 1 for tokens in self.prompts])

    @property
    def standing(self) -> np.ndarray:
        """Each cell's accuracy so far, drawn a little towards that of its neighbours, which are much like it."""
        right, tried = self.right, self.outcomes.shape[1] - self.untried
        padded = np.pad((right / tried).reshape(-1, self.columns), 1, mode="edge")
        around = (padded[:-2, 1:-1] + padded[2:, 1:-1] + padded[1:-1, :-2] + padded[1:-1, 2:]).ravel() / 4
        return (right + 4 * around) / (tried + 4)

    def search(self, search: Callable[["Trials"], None]) -> None:
        search(self)

    def run(self, to_try: Mapping[int, Sequence[int] | np.ndarray], trials_left: int) -> None:
        self.runner.stage("Searching the grid", trials_left)
        self._try([(int(cell), int(prompt)) for cell, prompts in to_try.items() for prompt in prompts])

    def _try(self, pairs: list[Pair]) -> None:
        def job(batch: list[Pair]) -> Job:
            return Job(run_trials, (self.ranked, self._trials(batch), self.decoding), len(batch))

        for pair, is_right in self._results(pairs, job):
            self.outcomes[pair] = is_right

    def _trials(self, pairs: list[Pair]) -> list[Trial]:
        return [Trial(self.cells[cell], self.prompts[i], self.answers[i]) for cell, i in pairs]

    def _results(self, pairs: list[Pair], job: Callable[[list[Pair]], Job]) -> Iterator[tuple[Pair, Any]]:
        """Cut the pairs into batches, run a job for each, and yield each pair with its result."""
        masked = [MaskedPrompt(cell, self.prompts[prompt]) for cell, prompt in pairs]
        # A batch of this many rows takes a few seconds. The prefix that all prompts share does not count.
        groups = in_groups(masked, (131072 if self.runner.on_gpu else 8192) + self.prefix_rows, len(pairs))
        batches = [[pairs[index] for index in group] for group in groups]
        for batch, results in zip(batches, self.runner.map(list(map(job, batches))), strict=True):
            yield from zip(batch, results, strict=True)
