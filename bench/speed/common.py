"""The flags and the output that the CPU benchmarks share."""

import argparse
import json
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

from torch import Tensor

from icl_engine.benchmark.models import open_setup
from icl_engine.benchmark.workloads import Setup
from icl_engine.cli import options
from icl_engine.files import write_file
from icl_engine.methods.scores import neuron_scores
from icl_engine.runtime.engine import Engine

FOR_SCORES = 16


def parser_for(description: str | None, prompts: int = 96) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    options.add_task_options(parser, "sample")
    options.add_model_options(parser)
    parser.add_argument("--shape", help="random weights in place of --model")
    parser.add_argument("--prompts", type=int, default=prompts)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--save", type=Path, metavar="FILE", help="write the results as JSON")
    return parser


def setup_from(args: argparse.Namespace) -> AbstractContextManager[Setup]:
    return open_setup(
        options.task_from(args),
        args.model,
        args.shape,
        None,
        args.device,
        args.dtype,
        args.backend,
        args.template_options,
    )


def engine_setup(args: argparse.Namespace, dtype: str = "float32") -> Setup:
    """Return a setup with no transformers beside the engine. Training rows follow the test rows as queries."""
    task, engine = options.task_from(args), Engine.load(args.model, "cpu", dtype)
    return Setup(engine, cast(Any, None), replace(task, test=(*task.test, *task.train[FOR_SCORES:])), None)


def attribution(setup: Setup) -> Tensor:
    """Return neurons' scores from training rows that `engine_setup` makes no queries of."""
    rows = setup.task.train[:FOR_SCORES]
    return neuron_scores(setup.engine, setup.prompts(rows), "attribution", [row.answers for row in rows])


def save(path: Path | None, data: Any) -> None:
    if path:
        write_file(path, json.dumps(data, indent=1) + "\n")
