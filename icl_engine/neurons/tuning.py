"""Free gains, trained with the weights frozen: IA3 on the FFN."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from icl_engine.errors import ArgumentError
from icl_engine.neurons.targets import Target, gain_gradient
from icl_engine.runtime.engine import Engine
from icl_engine.runtime.runner import Job, Runner

RATE, BATCH, BETAS = 0.02, 8, (0.9, 0.999)
STEPS_A_CHECK = 4  # Adam steps between looks at the held-out rows
PATIENCE, MOST_PASSES, LEAST_CHECKS = 2, 6, 8
HELD_OUT_SHARE, MOST_HELD_OUT = 0.2, 64

State = dict[str, Tensor]


@dataclass(frozen=True)
class Tuning:
    gains: Tensor
    steps: int  # up to the kept gains
    held_out_losses: list[float]  # per row: before tuning, then at each check


def tune_steps(
    engine: Engine,
    state: State,
    batches: Sequence[Sequence[Target]],
    held_out: Sequence[Target],
    rate: float,
    betas: tuple[float, float],
) -> State:
    """An Adam step on each batch, then the held-out loss."""
    gains, first, second, step = state["gains"], state["first"], state["second"], int(state["step"])
    for batch in batches:
        gradient, step = gain_gradient(engine, batch, gains)[1] / len(batch), step + 1
        first, second = first.lerp(gradient, 1 - betas[0]), second.lerp(gradient.square(), 1 - betas[1])
        gains = gains - rate * (first / (1 - betas[0] ** step)) / (
            (second / (1 - betas[1] ** step)).sqrt() + 1e-8
        )
    loss = gain_gradient(engine, held_out, gains, backward=False)[0] / len(held_out)
    return {
        "gains": gains,
        "first": first,
        "second": second,
        "step": torch.tensor(step),
        "loss": torch.tensor(loss),
    }


def _held_out(rows: list[int], labels: Sequence[str]) -> list[int]:
    left, spare = Counter(labels), []
    for row in rows if labels else ():
        left[labels[row]] -= 1
        if left[labels[row]]:
            spare.append(row)
    return (spare or rows)[: int(np.clip(round(HELD_OUT_SHARE * len(rows)), 1, MOST_HELD_OUT))]


def tune(runner: Runner, targets: Sequence[Target], seed: int, labels: Sequence[str] = ()) -> Tuning:
    """Raise the targets' log-likelihood, and keep the gains that did best on rows held out of them.

    Given the targets' `labels`, no label's last row is held out.
    """
    if len(targets) < 2:
        raise ArgumentError("tuning needs at least 2 training rows: one to learn from, and one held out")
    generator = np.random.default_rng(seed)
    shuffled = generator.permutation(len(targets)).tolist()
    held = _held_out(shuffled, labels)
    held_out, learned = [targets[i] for i in held], [targets[i] for i in shuffled if i not in held]

    size = min(BATCH, len(learned))
    checks = max(LEAST_CHECKS, MOST_PASSES * len(learned) // (size * STEPS_A_CHECK))
    order = np.concatenate(
        [
            generator.permutation(len(learned))
            for _ in range(checks * STEPS_A_CHECK * size // len(learned) + 1)
        ]
    )
    schedule = order[: checks * STEPS_A_CHECK * size].reshape(checks, STEPS_A_CHECK, size)

    ones = torch.ones(runner.engine.config.layers, runner.engine.config.neurons)
    start = {"gains": ones, "first": ones * 0, "second": ones * 0, "step": torch.tensor(0)}
    runner.stage("Tuning gains", checks)
    state = best = runner.run(Job(tune_steps, (start, [], held_out, RATE, BETAS), 0))
    losses = [float(state["loss"])]
    for rows in schedule:
        batches = [[learned[i] for i in batch] for batch in rows]
        state = runner.run(Job(tune_steps, (state, batches, held_out, RATE, BETAS)))
        losses.append(float(state["loss"]))
        best = state if state["loss"] < best["loss"] else best
        if state["step"] - best["step"] >= PATIENCE * STEPS_A_CHECK:
            break
    return Tuning(best["gains"], int(best["step"]), losses)
