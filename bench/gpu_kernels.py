"""The masked FFN, the kernels of a tape and the variance update, each checked and then timed beside eager PyTorch."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from gpu_timing import Machine, Row, require, require_close
from torch import Tensor
from torch.nn.functional import linear, silu
from trees import grid_cell

from icl_engine.model.backends.cuda import bucket
from icl_engine.model.backends.ops import Gains, Moments, Ops
from icl_engine.model.backends.reference import ReferenceOps
from icl_engine.model.step import Step

MASKS = 128


def eager_ffn(x: Tensor, gate_up: Tensor, down: Tensor, gains: Tensor | None = None) -> Tensor:
    gate, up = gate_up.chunk(2)
    active = silu(linear(x, gate)) * linear(x, up)
    return linear(active if gains is None else active * gains, down)


def ffn(machine: Machine, shape: str) -> Iterator[Row]:
    config, target = machine.config(shape), machine.target
    ops = target.ops(config)
    gate_up = machine.random(2 * config.neurons, config.hidden) * config.hidden**-0.5
    down = machine.random(config.hidden, config.neurons) * config.neurons**-0.5

    def ours(x: Tensor, gains: Gains | None) -> Tensor:
        return ops.linear(ops.gated(x, gate_up, gains, "silu"), down)

    for rows in [4] if machine.rehearse else [16, 128, 1024, 4096]:
        x, masks = machine.random(rows, config.hidden), min(rows, MASKS)
        lines = (torch.arange(rows, device=target.device) * masks // rows).int()  # side by side, as in a tree
        many = Gains(target.gains(masks, rows, config.neurons).table, lines)
        cases = {"no mask": None, "one mask": target.gains(1, rows, config.neurons), "many masks": many}
        runs = {name: partial(ours, x, gains) for name, gains in cases.items()}
        runs["eager"], errors = partial(eager_ffn, x, gate_up, down), {}
        for name, run in runs.items():
            gains = cases.get(name)
            exact = eager_ffn(x.float(), gate_up.float(), down.float(), gains and gains.table[gains.rows])
            errors[name] = require_close(name, run(), exact, 2 * target.tolerance)

        seconds, details = machine.time(runs, kernels=True)
        details |= {"errors": errors, "fused": ops.fused_wins.get((bucket(rows), True))}
        speed_up = seconds["eager"] / seconds["one mask"]
        yield machine.row(f"masked FFN, {rows} rows: speed over eager unmasked", speed_up, ">=", 1, details)
        if masks == MASKS or machine.rehearse:
            cost = seconds["many masks"] / seconds["no mask"] - 1
            yield machine.row(f"masked FFN, {rows} rows: cost of {masks} masks", cost, "<", 0.03, details)


def tape_runs(ops: Ops, step: Step, drawn: list[Tensor]) -> dict[str, Callable[[], Tensor]]:
    """Return each kernel's call on copies of `drawn`. Norms work in place, so only first results compare."""
    config, spec, rows = ops.config, ops.config.specs[0], len(step.tokens)
    qkv, grad_qkv, x, grad, total = (each.to(ops.dtype, copy=True) for each in drawn)
    weight = torch.linspace(0.5, 1.5, config.qkv_width, device=ops.device)
    head_weight = weight.view(-1, config.head_dim)[: -config.kv_heads]
    angles = ops.upload(step.positions)[:, None] * torch.tensor(spec.rope.frequencies, device=ops.device)
    rotation = torch.cat([angles.cos(), angles.sin()], 1)
    cache = qkv.new_empty(2, config.kv_heads, rows, config.head_dim)
    ops.rope_store(qkv, rotation, ops.upload(step.slots), cache)
    forward = partial(ops.attention, qkv, cache, ops.plan_attention(step.spans, step.positions), spec)
    plan = ops.plan_backward(step.spans, step.positions)

    def through_norm() -> Tensor:
        ops.norm_backward(grad, x, weight[: config.hidden], total)
        return total

    def through_head_norms() -> Tensor:
        ops.norm_heads_backward(grad_qkv, qkv, head_weight, "each-head")
        return grad_qkv

    return {
        "attention": lambda: forward().output,
        "attention backward": partial(
            ops.attention_backward, grad, qkv, cache, plan, spec, forward(), rotation
        ),
        "norm backward": through_norm,
        "head norms backward": through_head_norms,
    }


def tape(machine: Machine, shape: str) -> Iterator[Row]:
    """Time the kernels of a backward pass, on a tuning batch and on one long prompt."""
    config, target = machine.config(shape), machine.target

    def in_each_layer(run: Callable[[], Tensor]) -> None:
        for _ in range(config.layers):
            run()

    for tree in [(2, 3, 1, 2)] if machine.rehearse else [(8, 64, 16, 48), (1, 900, 100, 100)]:
        step = grid_cell(*tree).step
        rows = len(step.tokens)
        drawn = [machine.random(rows, width) for width in [config.qkv_width] * 2 + [config.hidden] * 3]
        backends = (
            target.ops(config),
            ReferenceOps(config, target.device, target.dtype),
            target.reference(config),
        )
        ours, eager, exact = (tape_runs(ops, step, drawn) for ops in backends)
        for name, run in ours.items():
            distance = require_close(name, run(), exact[name](), 4 * target.tolerance)
            # With their launches, as a tape runs them: it has no graph.
            runs = {"kernel": partial(in_each_layer, run), "eager": partial(in_each_layer, eager[name])}
            seconds, details = machine.time(runs)
            details |= {"errors": {"kernel": distance}}
            yield machine.row(
                f"{name}, {rows} rows: speed over eager",
                seconds["eager"] / seconds["kernel"],
                ">=",
                1,
                details,
            )


def variance(machine: Machine, shape: str) -> Iterator[Row]:
    """Time the variance update alone: it reads a sample and the mean, and writes the mean."""
    config, target = machine.config(shape), machine.target
    ops = target.ops(config)
    require(machine.rehearse or ops.variance_kernel is not None, "the CUDA kernel is missing")
    mean, sample = (machine.random(config.neurons, config.hidden).float() for _ in range(2))
    zeros = mean.new_zeros(config.neurons)
    states = {name: Moments(3, mean.clone(), zeros.clone()) for name in ("kernel", "eager")}
    runs = {
        name: partial(each.merge_variance, states[name], Moments(1, sample, zeros))
        for name, each in {"kernel": ops, "eager": target.reference(config)}.items()
    }
    for run in runs.values():
        run()
    require_close("the mean", states["kernel"].mean, states["eager"].mean, 1e-5)
    require_close("the sum of squares", states["kernel"].squares, states["eager"].squares, 1e-5)

    seconds, details = machine.time(runs, kernels=True)
    share = 3 * mean.nbytes / seconds["kernel"] / machine.bandwidth
    yield machine.row("variance update: share of bandwidth", share, ">=", 0.8, details)
