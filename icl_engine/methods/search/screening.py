"""A search whose trials run in a cheap type, and again in float32 wherever rounding could have changed the outcome."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np

from icl_engine.methods.search.margins import Margins
from icl_engine.methods.search.screening_jobs import (
    Choice,
    Rechecked,
    Screened,
    recheck_trials,
    screen_trials,
)
from icl_engine.methods.search.trials import UNTRIED, Pair, Trials
from icl_engine.runtime.runner import Job
from icl_engine.runtime.scheduling.passes import beginnings

FLOAT32 = "float32"
FIRST_TOKENS = 16  # so many of the prefix that all prompts share are computed in float32
AUDITED_SHARE = 0.02
# So many of a cell's first trials, the nearest to a tie, are computed again to measure its errors.
MEASURED_SHARE = 1 / 12
OPENING = 16  # a cell's type is chosen anew after so many trials, if it has at least as many more to run
# These serve only to choose a type: its errors beside int8's, and the share of trials near a tie before any is seen.
RELATIVE_ERRORS, EXPECTED_DOUBT, EXPECTED_TRIALS = {"int8": 1.0, "bfloat16": 0.25}, 0.1, 2
RESPONSE_ROWS = 3  # about what a trial's last token, its logits and its response cost, all in float32


@dataclass(eq=False)
class ScreenedTrials(Trials):
    """Gives a search the outcomes of float32. `times` has each cheap type's time, as a share of float32's."""

    times: Mapping[str, float]

    def __post_init__(self) -> None:
        super().__post_init__()
        shape = self.outcomes.shape
        self.known = self.outcomes.copy()  # these outlast `outcomes` when the search starts again
        self.leads = np.full(shape, np.nan)  # of the screened trials
        self.unchecked = {dtype: np.zeros(shape, bool) for dtype in self.times}
        self.choices: dict[Pair, list[Choice]] = {}  # of the unchecked trials
        self.margins = {dtype: Margins(len(self.cells), self.columns) for dtype in self.times}
        self.audited = np.random.default_rng(0).random(shape) < AUDITED_SHARE
        self.first_position = min(self.prefix_rows, FIRST_TOKENS)
        # Prompts that have no middle, or whose last token is in another's middle, are left to float32.
        self.is_draftable = np.array([len(each) > self.first_position + 1 for each in self.prompts])
        self.is_draftable[beginnings(self.prompts)] = False
        self.was_misled = False

    def search(self, search: Callable[[Trials], None]) -> None:
        """Run the search, and again from the known outcomes if one that it had read was corrected later."""
        search(self)
        while self.was_misled:
            self.outcomes[:], self.was_misled = UNTRIED, False
            search(self)

    def _try(self, pairs: list[Pair]) -> None:
        waiting: dict[int, list[int]] = {}
        for cell, prompt in pairs:
            if self.known[cell, prompt] == UNTRIED:
                waiting.setdefault(cell, []).append(prompt)
        is_new = np.isnan(self.leads).all(1)
        opening = {x: own[:OPENING] for x, own in waiting.items() if is_new[x] and len(own) >= 2 * OPENING}
        for part in (opening, {x: own[len(opening.get(x, ())) :] for x, own in waiting.items()}):
            self._screen(part)
            for dtype in self.times:
                while doubtful := self._doubtful(dtype):
                    self._recheck(doubtful, dtype)
        for pair in pairs:
            self.outcomes[pair] = self.known[pair]

    def _screen(self, to_try: Mapping[int, list[int]]) -> None:
        by_type: dict[str, list[Pair]] = {}
        margins = {dtype: each.by_cell() for dtype, each in self.margins.items()}
        for cell, prompts in to_try.items():
            dtype = self._cheapest(cell, prompts, {dtype: each[cell] for dtype, each in margins.items()})
            for prompt in prompts:
                by_type.setdefault(dtype if self.is_draftable[prompt] else FLOAT32, []).append((cell, prompt))
        for pair, (is_right, _) in self._results(by_type.pop(FLOAT32, []), self._float32_job):
            self.known[pair] = is_right
        for dtype, pairs in by_type.items():
            for pair, result in self._results(pairs, partial(self._screening_job, dtype)):
                self.known[pair], self.leads[pair], choices = Screened(*result)
                self.choices[pair] = [Choice(*choice) for choice in choices]
                self.unchecked[dtype][pair] = True

    def _cheapest(self, cell: int, prompts: list[int], margins: Mapping[str, float]) -> str:
        """Return the type in which these trials are expected to take least, counted in rows of float32."""
        count, leads = len(prompts), self.leads[cell]
        rows = self.own_rows[prompts].sum() + (RESPONSE_ROWS - 2) * count  # `own_rows` counts two of them
        in_int8 = np.fmax.reduce([np.nan, *(each / RELATIVE_ERRORS[x] for x, each in margins.items())])
        precise = self.first_position + RESPONSE_ROWS * count

        def cost(dtype: str) -> float:
            if dtype == FLOAT32:
                return self.prefix_rows + rows
            error = RELATIVE_ERRORS[dtype]
            doubtful = (leads < in_int8 * error).sum() + EXPECTED_DOUBT * error * EXPECTED_TRIALS
            share = min(1, AUDITED_SHARE + doubtful / (np.isfinite(leads).sum() + EXPECTED_TRIALS))
            if not self.margins[dtype].measured[cell]:
                share = max(share, MEASURED_SHARE, 1 / count)
            again = share * rows + min(1, share * count) * self.prefix_rows
            return precise + self.times[dtype] * (self.prefix_rows + rows - precise) + again

        return min([FLOAT32, *self.times], key=cost)

    def _doubtful(self, dtype: str) -> list[Pair]:
        """Return the next trials of a type to compute again: audited ones, and those within their cell's margin."""
        unchecked, margins = self.unchecked[dtype], self.margins[dtype]
        leads = np.where(unchecked, self.leads, np.inf)
        doubtful, measured = unchecked & self.audited, margins.measured
        near = (unchecked & (leads <= margins.by_cell()[:, None])).sum(1)
        # The nearest go first, a part at a time, since a margin narrows as more errors are measured.
        first = np.ceil(MEASURED_SHARE * unchecked.sum(1)).astype(int)
        counts = np.where(measured > 0, np.minimum(near, 2 * measured + 4), first)
        for cell in np.flatnonzero(counts):
            doubtful[cell, np.argsort(leads[cell], kind="stable")[: counts[cell]]] = True
        return [(cell, prompt) for cell, prompt in np.argwhere(doubtful).tolist()]

    def _recheck(self, pairs: list[Pair], dtype: str) -> None:
        margins, corrected = self.margins[dtype], []
        before = margins.by_cell()
        self.rechecked += len(pairs)
        for pair, result in self._results(pairs, self._float32_job):
            is_right, errors = Rechecked(*result)
            margins.add(pair[0], errors)
            if is_right != self.known[pair]:
                corrected.append(pair)
                self.was_misled |= bool(self.outcomes[pair] != UNTRIED)
            self.known[pair], self.unchecked[dtype][pair] = is_right, False
            del self.choices[pair]
        if any(self.leads[pair] > before[pair[0]] for pair in corrected):  # the margin would have let it pass
            margins.widen()

    def _screening_job(self, dtype: str, batch: list[Pair]) -> Job:
        arguments = self.ranked, self._trials(batch), self.decoding, dtype, self.first_position
        return Job(screen_trials, arguments, len(batch))

    def _float32_job(self, batch: list[Pair]) -> Job:
        choices = [self.choices.get(pair, []) for pair in batch]
        arguments = self.ranked, self._trials(batch), self.decoding, choices
        return Job(recheck_trials, arguments, choices.count([]))
