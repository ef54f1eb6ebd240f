"""The searches, which choose the trials to run. A cell has an accuracy once it has been tried on every prompt."""

import math
from collections.abc import Callable

import numpy as np

from icl_engine.methods.search.trials import UNTRIED, Contest, Trials
from icl_engine.scoring.intervals import paired_interval

RACE_FIRST_PROMPTS, RACE_GROWTH, RACE_FINALISTS = 8, 2, 2
RACE_TOLERANCE = 0.02  # a cell that can gain no more accuracy than this on the leader is dropped


def full(trials: Trials) -> None:
    cells, prompts = trials.outcomes.shape
    trials.run(dict.fromkeys(range(cells), range(prompts)), cells * prompts)


def exact(trials: Trials) -> None:
    """Finish the most promising cell, then try the others only while they can still beat the best."""
    cells, prompts = trials.outcomes.shape
    # Fewer prompts a visit would spend more on the shared prefix than they save.
    least = int(np.clip(3 * trials.prefix_rows / trials.own_rows.mean(), 3, 16))
    opening = _shuffled(prompts)[: max(least, prompts // 16)]
    trials.run(dict.fromkeys(range(cells), opening), cells * prompts)
    while True:
        right, untried, spare = trials.right, trials.untried, _spare_misses(trials)
        open_cells = np.flatnonzero((untried > 0) & (spare >= 0))
        if not len(open_cells):
            return
        rate = right / (prompts - untried)
        needed = np.minimum(untried, (spare + 1) / np.maximum(1 - rate, 0.01))
        leader = open_cells[trials.standing[open_cells].argmax()]
        if rate[leader] > rate[untried == 0].max(initial=0):
            to_try = {leader: np.flatnonzero(trials.outcomes[leader] == UNTRIED)}
        else:
            # Short prompts that good cells miss rule a cell out at the least cost.
            weights = (rate[:, None] + 0.01) * (trials.outcomes != UNTRIED)
            misses = ((weights * (trials.outcomes == 0)).sum(0) + 0.1) / (weights.sum(0) + 0.1)
            order = np.argsort(trials.own_rows / misses, kind="stable")
            counts = np.maximum(least, np.minimum(spare + 1, prompts - untried))
            to_try = {
                cell: order[trials.outcomes[cell, order] == UNTRIED][: counts[cell]] for cell in open_cells
            }
        trials.run(to_try, int(needed[open_cells].sum()))


def _spare_misses(trials: Trials) -> np.ndarray:
    """Return how many more prompts each cell may miss and still win. The earlier cell wins a tie."""
    right, untried = trials.right, trials.untried
    best = int(right.argmax())
    return right + untried - right[best] - (np.arange(len(right)) > best)


def race_rounds(cells: int, prompts: int) -> list[tuple[int, int, int]]:
    """Return for each round of a race the most cells that it keeps, and the prompts seen after it and before it."""
    rounds = []
    kept, seen, before = cells, min(prompts, RACE_FIRST_PROMPTS, max(6, prompts // 8)), 0
    while before < prompts:
        rounds.append((kept, seen, before))
        kept = max(RACE_FINALISTS, math.ceil(kept / RACE_GROWTH))
        seen, before = min(prompts, seen * RACE_GROWTH), seen
    return rounds


def race(trials: Contest) -> None:
    """Run successive halving: each round doubles the prompts, and keeps the better half of the cells, or fewer."""
    cells, prompts = trials.outcomes.shape
    rounds = race_rounds(cells, prompts)
    order, alive = _shuffled(prompts), np.arange(cells)
    for number, (kept, seen, before) in enumerate(rounds):
        if number:
            ranked = alive[np.argsort(-trials.standing[alive], kind="stable")[:kept]]
            alive = np.sort(_contenders(trials, ranked, order[:before]))
        left = sum(count * (stop - start) for count, stop, start in rounds[number:])
        trials.run(dict.fromkeys(alive.tolist(), order[before:seen]), left)
    if trials.right.any() and not trials.right[alive].any():  # a dropped cell is known to beat the finalists
        cell = int(trials.right.argmax())
        trials.run({cell: np.flatnonzero(trials.outcomes[cell] == UNTRIED)}, int(trials.untried[cell]))


def _contenders(trials: Contest, ranked: np.ndarray, seen: np.ndarray) -> list[int]:
    """Return the first cell, and those whose paired 95% interval against it reaches a gain of RACE_TOLERANCE."""
    leader = trials.outcomes[ranked[0], seen]
    gains = [paired_interval(leader, trials.outcomes[cell, seen])[1] for cell in ranked[1:]]
    return [ranked[0], *ranked[1:][np.array(gains) >= RACE_TOLERANCE]]


def loss_bound(trials: Trials, winner: int) -> float:
    """Bound how far a dropped cell may beat the winner on these prompts, by the highest of their paired 95% limits."""
    prompts, bounds = trials.outcomes.shape[1], [0.0]
    for outcomes in trials.outcomes[trials.untried > 0]:
        tried, winning = outcomes != UNTRIED, trials.outcomes[winner]
        known = int(outcomes[tried].sum()) - int(winning[tried].sum())
        at_most = min(paired_interval(winning[tried], outcomes[tried])[1], 1 - winning[~tried].mean())
        bounds.append((known + at_most * (~tried).sum()) / prompts)
    return float(max(bounds))


def _shuffled(prompts: int) -> np.ndarray:
    """Return a fixed random order. Data is often sorted by label, so the first prompts are no fair sample."""
    return np.random.default_rng(0).permutation(prompts)


SEARCHES: dict[str, Callable[[Trials], None]] = {"exact": exact, "full": full, "race": race}
