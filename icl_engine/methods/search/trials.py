"""Trying cells of the grid on prompts, and keeping what is known so far."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from torch import Tensor

from icl_engine.execution.responses import response_text
from icl_engine.model.step import Indices
from icl_engine.runtime.decoder import ScoresCallback
from icl_engine.runtime.engine import Engine
from icl_engine.runtime.interventions.gains import CallGains, TopGains
from icl_engine.runtime.interventions.mask import top_count
from icl_engine.runtime.runner import Job, Runner
from icl_engine.runtime.sampling import Decoding
from icl_engine.runtime.scheduling.cutting import in_groups
from icl_engine.runtime.scheduling.tree import MaskedPrompt
from icl_engine.scoring.parsing.matching import can_still_match, exact_match
from icl_engine.scoring.parsing.thinking import without_thinking
from icl_engine.tokenizer.stops import before_each_begun_stop, before_stop

UNTRIED = -1


class Trial(NamedTuple):
    cell: tuple[float, float]  # p and alpha
    prompt: Indices
    answers: tuple[str, ...]


def run_trials(engine: Engine, ranked: Tensor, trials: Sequence[Trial], decoding: Decoding) -> list[bool]:
    rows = {cell: row for row, cell in enumerate(dict.fromkeys(trial.cell for trial in trials))}
    masked = [MaskedPrompt(rows[trial.cell], trial.prompt) for trial in trials]
    gains = TopGains(ranked, [top_count(ranked, p) for p, _ in rows], [alpha for _, alpha in rows])
    return greedy_matches(engine, masked, gains, [trial.answers for trial in trials], decoding)


def greedy_matches(
    engine: Engine,
    prompts: Sequence[MaskedPrompt],
    gains: CallGains,
    answers: Sequence[tuple[str, ...]],
    decoding: Decoding,
    scored: ScoresCallback | None = None,
) -> list[bool]:
    """Tell whether each greedy response is an exact match. One that can no longer match stops at once."""
    ends, stops = set(engine.end_tokens), (*decoding.stop, *engine.end_texts)

    def text(index: int, tokens: list[int]) -> str:
        return response_text(
            engine, prompts[index].tokens, [token for token in tokens if token not in ends], stops
        )

    def go_on(index: int, tokens: list[int]) -> bool:
        if tokens[-1] in ends:
            return False
        so_far = text(index, tokens)
        readings = (so_far, *before_each_begun_stop(so_far, stops))
        return before_stop(so_far, stops) == so_far and any(
            can_still_match(x, answers[index]) for x in readings
        )

    with engine.computing() as decoder:
        generated = decoder.generate(prompts, gains, decoding, go_on, scored)
    return [
        exact_match(without_thinking(before_stop(text(index, tokens), stops)), answers[index])
        for index, tokens in enumerate(generated)
    ]


@dataclass(eq=False)
class Trials:
    """Runs the trials of a search. `outcomes` [cells, prompts] holds 1 for right, 0 for wrong, or UNTRIED."""

    runner: Runner
    prompts: Sequence[Indices]
    answers: Sequence[tuple[str, ...]]
    ranked: Tensor
    cells: Sequence[tuple[float, float]]
    columns: int  # the grid has a column for each alpha
    decoding: Decoding

    def __post_init__(self) -> None:
        self.outcomes = np.full((len(self.cells), len(self.prompts)), UNTRIED, np.int8)
        first = MaskedPrompt(0, self.prompts[0])
        # The shared prefix is computed again each time that a cell is visited.
        self.prefix_rows = min(MaskedPrompt(0, tokens).shared(first) for tokens in self.prompts)
        self.own_rows = np.array([len(tokens) - self.prefix_rows + 1 for tokens in self.prompts])

    @property
    def right(self) -> np.ndarray:
        return (self.outcomes == 1).sum(1)

    @property
    def untried(self) -> np.ndarray:
        return (self.outcomes == UNTRIED).sum(1)

    def run(self, to_try: Mapping[int, Sequence[int] | np.ndarray], trials_left: int) -> None:
        """Try each cell on its prompts. `trials_left` estimates what the search has left to run, these included."""
        self.runner.stage("Searching the grid", trials_left)
        pairs = [(cell, prompt) for cell, prompts in to_try.items() for prompt in prompts]
        masked = [MaskedPrompt(cell, self.prompts[prompt]) for cell, prompt in pairs]
        # A batch of this many rows takes a few seconds.
        groups = in_groups(masked, 131072 if self.runner.on_gpu else 8192, len(pairs))
        batches, jobs = [[pairs[index] for index in group] for group in groups], []
        for batch in batches:
            trials = [Trial(self.cells[cell], self.prompts[i], self.answers[i]) for cell, i in batch]
            jobs.append(Job(run_trials, (self.ranked, trials, self.decoding), len(batch)))
        for batch, results in zip(batches, self.runner.map(jobs), strict=True):
            self.outcomes[tuple(zip(*batch, strict=True))] = results
