"""Measure throughput on this machine, beside transformers with hooks."""

import argparse

from icl_engine.arguments import check_choice, check_count
from icl_engine.cli import options
from icl_engine.cli.flags import comma_list
from icl_engine.errors import ArgumentError

_WORKLOADS = [
    "grid",
    "shared",
    "retrieved",
    "scoring",
    "generation",
    "likelihood",
    "patch-layers",
    "patch-heads",
    "knock-out",
]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_task_options(parser, "sample")
    options.add_model_options(parser)
    add = parser.add_argument_group("benchmark").add_argument
    add("--shape", help="random weights in place of --model: llama-2-7b, mistral-7b or tiny")
    add("--layers", type=int, metavar="N", help="keep this many of the shape's layers")
    add(
        "--workloads",
        type=comma_list(str),
        default=_WORKLOADS,
        metavar="LIST",
        help=f"default: {','.join(_WORKLOADS)}",
    )
    add(
        "--prompts",
        type=int,
        default=12,
        metavar="N",
        help="scoring, generation and the sweeps take a share of them (default: 12)",
    )
    add("--rounds", type=int, default=2, metavar="N", help="times that each side runs (default: 2)")
    options.add_json_option(parser)


def run(args: argparse.Namespace) -> None:
    for name in args.workloads:
        check_choice("workloads", name, _WORKLOADS)
    check_count("prompts", args.prompts)
    check_count("rounds", args.rounds)
    if args.layers is not None:
        check_count("layers", args.layers)
        if not args.shape:
            raise ArgumentError("--layers needs --shape")
    task = options.task_from(args)

    from icl_engine.benchmark.models import open_setup
    from icl_engine.benchmark.suite import run_suite
    from icl_engine.report.speed import print_speed

    with open_setup(
        task,
        args.model,
        args.shape,
        args.layers,
        args.device,
        args.dtype,
        args.backend,
        args.template_options,
    ) as setup:
        data = run_suite(setup, args.workloads, args.prompts, args.rounds, shown=True)
    (options.print_json if args.json else print_speed)(data)
