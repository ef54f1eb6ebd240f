"""Each CPU kernel beside its plain PyTorch reference, on a model's sizes. Outputs are checked first."""

from collections.abc import Callable, Sequence
from functools import partial
from statistics import median
from typing import Any

import numpy as np
import torch
from common import parser_for, save, setup_from
from torch import Tensor

from icl_engine.benchmark.machine import library_products, sustained
from icl_engine.benchmark.suite import describe
from icl_engine.benchmark.workloads import disagreement
from icl_engine.model.ops import Gains, Moments, Ops
from icl_engine.model.reference import ReferenceOps
from icl_engine.model.step import indices
from icl_engine.runtime.tree import MaskedPrompt, PrefixTree

Call = Callable[[], Tensor]
ROWS = 512


def kernel_calls(ops: Ops) -> dict[str, Call]:
    """The same inputs for any backend: 16 prompts that share their first 64 tokens."""
    torch.manual_seed(0)
    config, random = ops.config, torch.randn
    step = PrefixTree(
        [MaskedPrompt(0, indices(np.r_[np.zeros(64), np.full(28, i + 1)])) for i in range(16)]
    ).step
    x, update, scale = random(ROWS, config.hidden), random(ROWS, config.hidden), random(config.hidden)
    gate_up, grad = random(ROWS, 2 * config.neurons), random(ROWS, config.neurons)
    gains = Gains(torch.rand(16, config.neurons), torch.arange(ROWS, dtype=torch.int32) % 16)
    weight = ops.pack(random(2 * config.neurons, config.hidden).bfloat16())
    qkv, cache = random(ROWS, config.qkv_width), random(2, config.kv_heads, ROWS, config.head_dim)
    angles, slots, written = (
        random(ROWS, config.head_dim // 2),
        ops.upload(step.slots),
        torch.empty_like(cache),
    )
    rotation, rotated = torch.cat([angles.cos(), angles.sin()], 1), qkv.clone()
    plan, backward_plan = (
        ops.plan_attention(step.spans, step.positions),
        ops.plan_backward(step.spans, step.positions),
    )
    spec, head_norm = config.specs[0], random(config.heads + config.kv_heads, config.head_dim)
    attended = ops.attention(qkv, cache, plan, spec)
    residual, total = x.clone(), torch.zeros_like(x)
    moments = Moments(1, random(config.neurons, config.hidden), torch.zeros(config.neurons))

    def into(output: Tensor, kernel: Callable[..., None], *arguments: Any) -> Tensor:
        kernel(*arguments)
        return output

    return {
        "linear_backward": partial(ops.linear_backward, gate_up, weight),
        "add_norm": partial(ops.add_norm, residual, update, scale),
        "norm_backward": partial(into, total, ops.norm_backward, update, x, scale, total),
        "norm_heads": partial(ops.norm_heads, qkv, head_norm, "each-head"),
        "rope_store": partial(into, written, ops.rope_store, rotated, rotation, slots, written),
        "attention": lambda: ops.attention(qkv, cache, plan, spec).output,
        "attention_backward": partial(
            ops.attention_backward, attended.output, qkv, cache, backward_plan, spec, attended, rotation
        ),
        "swiglu": partial(ops.swiglu, gate_up, gains, spec.activation),
        "swiglu_backward": lambda: ops.swiglu_backward(grad, gate_up, gains, spec.activation)[0],
        "update_variance": partial(into, moments.squares, ops.update_variance, moments, grad, x),
    }


def compare(name: str, ours: Call, peers: dict[str, Call], rounds: int) -> dict[str, Any]:
    found = ours()
    if any((found - peer()).norm() > 1e-4 * found.norm() for peer in peers.values()):
        raise disagreement(name)
    times = np.array(
        [[sustained(call, found.device) for call in (ours, *peers.values())] for _ in range(rounds)]
    )
    ratios = dict(zip(peers, np.median(times[:, 1:] / times[:, :1], axis=0).tolist(), strict=True))
    print(
        f"{name:22}{median(times[:, 0]) * 1e6:9.0f} µs",
        *(f"{ratio:6.2f} x {peer}" for peer, ratio in ratios.items()),
    )
    return {"kernel": name, "seconds": median(times[:, 0]), "ratios": ratios}


def main(argv: Sequence[str] | None = None) -> None:
    args, results = parser_for(__doc__).parse_args(argv), []
    with setup_from(args) as setup:
        ops, config = setup.engine.ops, setup.engine.config
        weight = torch.randn(2 * config.neurons, config.hidden).bfloat16()
        for rows in (16, ROWS):
            x = torch.randn(rows, config.hidden)
            ours = partial(ops.linear, x, ops.pack(weight))
            results.append(
                compare(f"linear, {rows} rows", ours, library_products(x, weight.float()), args.rounds)
            )
        references = kernel_calls(ReferenceOps(config, ops.device, torch.float32))
        results += [
            compare(name, call, {"torch": references[name]}, args.rounds)
            for name, call in kernel_calls(ops).items()
        ]
        save(args.save, describe(setup, results))


if __name__ == "__main__":
    main()
