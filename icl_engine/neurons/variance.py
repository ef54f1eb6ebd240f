"""Statistics of each prompt's own weight gradient, which is G^T H and is never kept."""

from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from icl_engine.model.backends import choose_ops
from icl_engine.model.config import Config
from icl_engine.model.ops import Moments
from icl_engine.model.tape import Tape, saved_per_row
from icl_engine.neurons.targets import Target, loss_and_gradient, trees
from icl_engine.runtime import memory
from icl_engine.runtime.engine import Engine
from icl_engine.runtime.runner import Job, Runner

State = dict[str, Tensor]  # the Moments of a group of layers, stacked


def weight_gradients(
    engine: Engine, targets: Sequence[Target], layers: range, weight: str
) -> Iterator[tuple[int, Tensor, Tensor]]:
    """For each prompt and layer: the layer, G [rows, neurons] and H [rows, hidden].

    Prompts share their prefix's forward pass, but each needs its own backward pass through it.
    """
    with engine.computing() as decoder:
        decoder.release()
        model = decoder.model
        for members, tree in trees(engine, [target.prompt for target in targets]):
            tape = Tape(model, tree.step)
            for place, index in enumerate(members):
                target, path = targets[index], tree.rows_of(place)
                rows = path[target.predicted - 1]
                _, grad_logits = loss_and_gradient(tape.logits(rows), target.tokens[target.predicted])
                for ffn in tape.backward(rows, grad_logits, path):
                    if ffn.layer in layers:
                        x = model.layers[ffn.layer].ffn_input(ffn.middle)
                        gate, up = ffn.gate_up.chunk(2, 1)
                        yield ffn.layer, up if weight == "up" else gate, x
                    if ffn.layer == layers.start:
                        break
            del tape  # before the next is made


def abs_sum_shard(engine: Engine, targets: Sequence[Target], weight: str) -> State:
    total = torch.zeros(engine.config.layers, engine.config.neurons, device=engine.device)
    for layer, grad, x in weight_gradients(engine, targets, range(engine.config.layers), weight):
        total[layer] += (x.float().sum(1) @ grad.float()).abs()
    return {"scores": total.cpu()}


def variance_shard(engine: Engine, targets: Sequence[Target], first: int, stop: int, weight: str) -> State:
    with engine.computing() as decoder:
        decoder.release()
        mean = torch.zeros(stop - first, engine.config.neurons, engine.config.hidden, device=engine.device)
    state = {"mean": mean, "squares": mean.new_zeros(mean.shape[:2]), "count": torch.tensor(0)}
    moments = _unstack(state)
    for layer, grad, x in weight_gradients(engine, targets, range(first, stop), weight):
        engine.ops.update_variance(moments[layer - first], grad, x)
    return state | {"count": torch.tensor(len(targets))}


def _unstack(state: State) -> list[Moments]:
    return [Moments(int(state["count"]), *pair) for pair in zip(state["mean"], state["squares"], strict=True)]


def _merge(engine: Engine, state: State, added: State) -> State:
    device = added["mean"].device  # the CPU, if the shard came from another machine
    ops = engine.ops if device == engine.device else choose_ops(engine.config, device, "float32", "auto")
    state = {name: tensor.to(device) for name, tensor in state.items()}
    for moments, more in zip(_unstack(state), _unstack(added), strict=True):
        ops.merge_variance(moments, more)
    return state | {"count": state["count"] + added["count"].to(device)}


def group_size(config: Config, budget: int, copies: int) -> int:
    """How many layers' running means fit in half the working memory. The tape has the other half."""
    return max(1, min(config.layers, budget // 2 // (copies * config.neurons * config.hidden * 4)))


def plan_groups(engine: Engine, copies: int, longest: int) -> int:
    with engine.computing() as decoder:
        decoder.release()
        budget = memory.working_bytes(engine.ops)
        if engine.device.type == "cpu":
            # Each further group repeats the backward pass, and a CPU has less time to spare than memory.
            return group_size(engine.config, 4 * budget, copies)
        tape = longest * saved_per_row(engine.config) * engine.ops.dtype.itemsize  # may be over its half
        return group_size(engine.config, min(budget, 2 * (budget - tape)), copies)


def variance_scores(runner: Runner, shards: Sequence[Sequence[Target]], weight: str, name: str) -> Tensor:
    """The population variance over prompts, summed over the hidden axis."""
    layers = runner.engine.config.layers
    longest = max(len(target.tokens) for shard in shards for target in shard)
    size = runner.run(Job(plan_groups, (min(2, len(shards)), longest), 0))  # a merge holds two states
    groups = [
        [
            Job(variance_shard, (shard, first, min(layers, first + size), weight), len(shard))
            for shard in shards
        ]
        for first in range(0, layers, size)
    ]
    runner.stage(name, sum(job.work for jobs in groups for job in jobs))
    merge = partial(_merge, runner.engine)
    return torch.cat([runner.fold(jobs, merge, _variance)["scores"] for jobs in groups])


def _variance(state: State) -> State:
    return {"scores": state["squares"].cpu() / int(state["count"])}
