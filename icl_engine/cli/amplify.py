"""Find a mask on training rows, and test it beside zero-shot, few-shot and a random mask."""

import argparse

from icl_engine.cli import options

_FLAGS = ("method", "search", "shots", "train", "test", "seed", "statistic", "weight", "ps", "alphas")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_task_options(parser, "sample")
    options.add_model_options(parser)
    add = parser.add_argument_group("experiment").add_argument
    add(
        "--method",
        help="tuned (default), distilled, attribution, final-word (the paper's), cgvst, lape, random or random-fixed",
    )
    add("--search", help="for a method with a grid: exact (default), full or race")
    add("--shots", type=int, metavar="K", help="demonstrations in a few-shot prompt (default: 5)")
    add("--train", type=options.row_count, metavar="N", help="training rows, or all (default: 48)")
    add("--test", type=options.row_count, metavar="N", help="test rows, or all (default: 200)")
    add("--ps", type=options.comma_list(float), metavar="LIST", help="in place of the method's grid")
    add("--alphas", type=options.comma_list(float), metavar="LIST", help="in place of the method's grid")
    add("--statistic", help="for final-word and cgvst: variance (default) or abs-sum")
    add("--weight", help="for final-word and cgvst: gate (default) or up")
    options.add_run_options(parser)


def run(args: argparse.Namespace) -> None:
    task = options.task_from(args)

    from icl_engine.studies.amplification import amplify

    folder = options.run_folder(args, task.name)
    engine, ray = options.engine_from(args), options.cluster_from(args)
    results = amplify(engine, task, out=folder, progress=True, ray=ray, **options.given(args, _FLAGS))
    options.show(args, results.data, folder)
