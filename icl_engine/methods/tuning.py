"""Training a gain for every neuron while the weights stay frozen, which is IA3 on the FFN."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from icl_engine.errors import ArgumentError
from icl_engine.model.backends.ops import Ops
from icl_engine.model.config import Config
from icl_engine.runtime.backward import Target, read_losses
from icl_engine.runtime.engine import Engine
from icl_engine.runtime.runner import Job, Runner, State
from icl_engine.runtime.targets import GainGradients
from icl_engine.scoring.rarity import label_weights

RATE, BETAS = 0.03, (0.6, 0.999)
BATCH, LEAST_STEPS = 8, 30
# There are fewer passes with more than a few rows, or with extra ones.
PASSES, FEWER_PASSES, FEW_ROWS = 5, 3, 150
# Beyond this many rows over all passes, there are fewer passes. From half as many, batches are doubled.
MANY_DRAWS = 2000
LEAST_STEPS_A_JOB, MOST_JOBS = 4, 16  # each job stores the gains and both of Adam's moments


class TrainingExample(NamedTuple):
    target: Target
    label: str = ""  # each batch gets an even share of every label


class Update(NamedTuple):
    batch: list[Target]
    rate: float


@dataclass(frozen=True)
class Tuning:
    gains: Tensor
    steps: int
    held_out_losses: list[float]  # the loss per row of each batch in the first pass, before its own update


def initial_state(config: Config) -> State:
    ones = torch.ones(config.layers, config.neurons)
    return {"gains": ones, "first": ones * 0, "second": ones * 0, "losses": torch.zeros(0)}


def trains_in_16_bits(ops: Ops) -> bool:
    """Tell whether the backward pass may multiply 16-bit integers, which are faster and finer than bfloat16."""
    return ops.dtype == torch.bfloat16


def adam_step(
    gradient: Tensor, first: Tensor, second: Tensor, step: int, betas: tuple[float, float]
) -> tuple[Tensor, Tensor, Tensor]:
    """Return what Adam takes off the values at a rate of 1, and its two moments after the step, which counts from 1."""
    first, second = first.lerp(gradient, 1 - betas[0]), second.lerp(gradient.square(), 1 - betas[1])
    spread = (second / (1 - betas[1] ** step)).sqrt() + 1e-8
    return first / (1 - betas[0] ** step) / spread, first, second


def in_jobs(
    runner: Runner,
    stage: str,
    take_steps: Callable[..., State],
    state: State,
    updates: Sequence[Update],
    *arguments: Any,
) -> State:
    """Run `take_steps(engine, state, updates, *arguments)` on a few updates at a time, so that a run can resume."""
    runner.stage(stage, len(updates))
    size = max(LEAST_STEPS_A_JOB, -(-len(updates) // MOST_JOBS))
    for done in range(0, len(updates), size):
        some = updates[done : done + size]
        state = runner.run(Job(take_steps, (state, some, *arguments), len(some)))
    return state


def tune_steps(engine: Engine, state: State, updates: Sequence[Update], betas: tuple[float, float]) -> State:
    """Take a step of Adam for each update, on the gradient scaled to length 1.

    The first gradients, which teach the answers' form, are so large that Adam would otherwise all but stop after them.
    """
    earlier, totals = state["losses"].tolist(), []
    with engine.computing() as decoder:
        gradients = GainGradients(engine, decoder, trains_in_16_bits(engine.ops))
        gains, first, second = (state[name].to(engine.device) for name in ("gains", "first", "second"))
        for step, (batch, rate) in enumerate(updates, len(earlier) + 1):
            total, gradient = gradients.of(batch, gains)
            totals.append(total)
            gradient = gradient / gradient.norm().clamp(min=1e-20)
            change, first, second = adam_step(gradient, first, second, step, betas)
            gains = gains - rate * change
        read = read_losses(torch.stack(totals))
        losses = torch.tensor(
            earlier + [total / len(each.batch) for total, each in zip(read, updates, strict=True)]
        )
        return {"gains": gains.cpu(), "first": first.cpu(), "second": second.cpu(), "losses": losses}


def shuffled_batches(
    examples: Sequence[TrainingExample], size: int, generator: np.random.Generator
) -> list[list[Target]]:
    """Cut the targets into batches of up to `size`. Each label is spread evenly, so that no batch favours one."""
    by_label = defaultdict(list)
    for index in generator.permutation(len(examples)):
        by_label[examples[index].label].append(examples[index].target)
    placed = []
    for targets in by_label.values():
        shift = generator.random()
        placed += [((shift + index) / len(targets), target) for index, target in enumerate(targets)]
    placed.sort(key=lambda pair: pair[0])
    parts = np.array_split(np.arange(len(placed)), -(-len(placed) // size))
    return [[placed[index][1] for index in part] for part in parts]


def passes_over(
    examples: Sequence[TrainingExample], extra: Sequence[TrainingExample], seed: int, share: float = 1.0
) -> list[list[list[Target]]]:
    """Return the batches of each pass. A pass has all the `examples`, and its own part of the `extra` ones.

    It has those of a rare label several times. A fold of cross-validation has only a `share` of a run's examples,
    and makes about as many passes over them as the run does.
    """
    generator, weights = np.random.default_rng(seed), label_weights(x.label for x in examples)
    examples = [each for each in examples for _ in range(weights[each.label])]
    usual = FEWER_PASSES if extra or len(examples) > share * FEW_ROWS else PASSES
    count = max(1, min(usual, int(share * MANY_DRAWS) // len(examples)))
    size = BATCH if count * len(examples) + len(extra) < share * MANY_DRAWS // 2 else 2 * BATCH
    passes: list[list[list[Target]]] = []
    while len(passes) < count or sum(map(len, passes)) < round(share * LEAST_STEPS):
        passes.append(shuffled_batches([*examples, *extra[len(passes) % count :: count]], size, generator))
    return passes


def updates_of(passes: Sequence[Sequence[list[Target]]]) -> list[Update]:
    """Give each batch its learning rate. The rate falls to 0, so that the last few rows do not decide the gains."""
    batches = [batch for each in passes for batch in each]
    return [Update(batch, RATE * (1 - step / len(batches))) for step, batch in enumerate(batches)]


def tune(
    runner: Runner,
    examples: Sequence[TrainingExample],
    seed: int,
    extra: Sequence[TrainingExample] = (),
    share: float = 1.0,
) -> Tuning:
    """Raise the targets' log-likelihood. The `extra` examples, which a teacher labelled, are not repeated."""
    if len(examples) + len(extra) < 2:
        raise ArgumentError("tuning needs at least 2 training rows")
    passes = passes_over(examples, extra, seed, share)
    updates = updates_of(passes)
    state = in_jobs(runner, "Tuning gains", tune_steps, initial_state(runner.engine.config), updates, BETAS)
    return Tuning(state["gains"], len(updates), state["losses"][: len(passes[0])].tolist())
