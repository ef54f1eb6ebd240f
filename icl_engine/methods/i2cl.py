"""Implicit in-context learning (I2CL; Li et al. 2024): the demonstrations' means, mixed into every sublayer.

At every position, a sublayer's output `a` becomes `strength * mean + scale * a`. A tensor of *coefficients* is
[layers, sublayers, 2], with the strength before the scale, and one of means is [layers, sublayers, hidden].
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from icl_engine.execution.local.session import EngineSession
from icl_engine.methods.finders import Found
from icl_engine.methods.teaching import training_examples
from icl_engine.methods.training import TrainingSet
from icl_engine.methods.tuning import (
    BATCH,
    TrainingExample,
    Update,
    adam_step,
    in_jobs,
    shuffled_batches,
    trains_in_16_bits,
)
from icl_engine.methods.vector_jobs import mean_activations
from icl_engine.methods.vectors import questions_of
from icl_engine.model.layers.batch import SUBLAYERS, Tap
from icl_engine.model.step import indices
from icl_engine.model.tape import Tape
from icl_engine.model.transformer import Transformer
from icl_engine.results.run import MixingRecord, VectorRecord
from icl_engine.runtime import memory
from icl_engine.runtime.backward import Target, output_gradients, read_losses, trees
from icl_engine.runtime.engine import Engine
from icl_engine.runtime.interventions.patches import Patch
from icl_engine.runtime.runner import State
from icl_engine.runtime.scheduling.tree import PrefixTree
from icl_engine.tasks.demonstrations.selector import Selector

# These are the settings of the paper's code.
START = (0.1, 1.0)
RATE, BETAS, WEIGHT_DECAY, WARM_UP = 0.01, (0.9, 0.999), 1e-3, 0.05
NOISE = 1e-3  # the standard deviation of each element's noise, as a share of the length of the mixed output
_TAPE_SHARE = 0.8  # of the memory for tuning; the sublayers' own outputs take the rest


def i2cl(session: EngineSession, training: TrainingSet) -> Found:
    shown, seed = training.of_each_label, training.options.seed
    questions = questions_of(session, training, Selector(training.task).plan(shown), ended=False)
    alone = [indices([*each.prompt, *each.answer]) for each in questions]
    means = torch.stack([mean_activations(session, alone, site) for site in SUBLAYERS], 1)
    updates = updates_of(training_examples(session, training, shown), training.options.i2cl_passes, seed)
    state = in_jobs(session, "Fitting I2CL", fit_steps, initial_state(len(means)), updates, means, seed)
    strengths, scales = state["coefficients"].unbind(-1)
    record = VectorRecord(
        category=training.category,
        layer=None,
        mode="add",
        norm=float((strengths[..., None] * means).norm()),
        train_rows=len(shown),
        layers=[],
        mixing=MixingRecord(steps=len(updates), strengths=strengths.tolist(), scales=scales.tolist()),
    )
    return Found(patches_of(state["coefficients"], means), vector=record)


def patches_of(coefficients: Tensor, means: Tensor) -> tuple[Patch, ...]:
    """Return the patches that mix the means in: for each sublayer one that scales, and then one that adds."""
    patches = []
    for layer, index in np.ndindex(*means.shape[:2]):
        (strength, scale), site = coefficients[layer, index], SUBLAYERS[index]
        patches.append(Patch(layer, scale, site, "scale", "all"))
        patches.append(Patch(layer, strength * means[layer, index], site, "add", "all"))
    return tuple(patches)


def initial_state(layers: int) -> State:
    start = torch.tensor(START).repeat(layers, len(SUBLAYERS), 1)
    return {"coefficients": start, "first": start * 0, "second": start * 0, "steps": torch.tensor(0)}


def updates_of(examples: Sequence[TrainingExample], passes: int, seed: int) -> list[Update]:
    """Give each batch its learning rate, which rises over the first steps and falls along a cosine."""
    generator = np.random.default_rng(seed)
    batches = [batch for _ in range(passes) for batch in shuffled_batches(examples, BATCH, generator)]
    count, rising = len(batches), max(1, int(WARM_UP * len(batches)))
    return [
        Update(batch, RATE * min(1, (step + 1) / rising) * (1 + math.cos(math.pi * step / count)) / 2)
        for step, batch in enumerate(batches)
    ]


def fit_steps(engine: Engine, state: State, updates: Sequence[Update], means: Tensor, seed: int) -> State:
    """Take a step of AdamW on the coefficients for each update."""
    done, losses = int(state["steps"]), []
    with engine.computing() as decoder:
        decoder.release()
        room, means = int(_TAPE_SHARE * memory.tuning_bytes(engine.ops)), means.to(engine.device)
        values, first, second = (state[x].to(engine.device) for x in ("coefficients", "first", "second"))
        for step, (batch, rate) in enumerate(updates, done + 1):
            # A step has a seed of its own, so that its noise does not depend on where the jobs are cut.
            own_seed = int(np.random.SeedSequence([seed, step]).generate_state(1)[0])
            noise, total = torch.Generator(engine.device).manual_seed(own_seed), torch.zeros_like(values)
            for members, tree in trees(engine.ops, [target.prompt for target in batch], room):
                targets = [batch[index] for index in members]
                loss, gradient = loss_and_gradient(decoder.model, tree, targets, values, means, noise)
                total += gradient
                losses.append(loss)
            change, first, second = adam_step(total / len(batch), first, second, step, BETAS)
            values = values * (1 - rate * WEIGHT_DECAY) - rate * change
        read_losses(torch.stack(losses))
        found = {"coefficients": values.cpu(), "first": first.cpu(), "second": second.cpu()}
    return found | {"steps": torch.tensor(done + len(updates))}


def loss_and_gradient(
    model: Transformer,
    tree: PrefixTree,
    targets: Sequence[Target],
    coefficients: Tensor,
    means: Tensor,
    noise: torch.Generator | None,
) -> tuple[Tensor, Tensor]:
    """Return the targets' summed negative log-likelihood, and its gradient with respect to the coefficients."""
    unmixed: dict[tuple[int, int], Tensor] = {}
    gradient = torch.zeros_like(coefficients)

    def mix(layer: int, tap: Tap, outputs: Tensor) -> None:
        if tap in SUBLAYERS:
            at = layer, SUBLAYERS.index(tap)
            unmixed[at], (strength, scale) = outputs.clone(), coefficients[at]
            mixed = scale * outputs.float() + strength * means[at]
            if noise:
                draws = torch.randn(mixed.shape, generator=noise, device=mixed.device)
                mixed.addcmul_(draws, mixed.norm(dim=1, keepdim=True), value=NOISE)
            outputs.copy_(mixed)

    def read(layer: int, tap: Tap, grad: Tensor) -> None:
        if tap in SUBLAYERS:
            at, grad = (layer, SUBLAYERS.index(tap)), grad.float()
            gradient[at] = torch.stack([grad.sum(0) @ means[at], (grad * unmixed.pop(at)).sum()])

    tape = Tape(model, tree.step, hook=mix)
    rows, loss, grad_read = output_gradients(tape, tree, targets)
    for _ in tape.backward(rows, grad_read, None, trains_in_16_bits(model.ops), read, coefficients[..., 1]):
        pass
    return loss, gradient
