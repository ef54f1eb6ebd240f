"""The flags that commands share, and what they load."""

import argparse
import hashlib
import json
import re
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from icl_engine.choices import BACKENDS
from icl_engine.cli.flags import json_object

if TYPE_CHECKING:
    from icl_engine.execution.ray.cluster import Cluster
    from icl_engine.model.checkpoint.checkpoint import Checkpoint
    from icl_engine.results.folder import AnyResults
    from icl_engine.results.study import DryRun
    from icl_engine.runtime.engine import Engine
    from icl_engine.tasks.readers.sources import Source
    from icl_engine.tasks.task import Task

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DATA_DIR_HELP = "the publishers' files; without it built-in tasks download"
MODEL_HELP = f"a Hub id or a folder (default: {DEFAULT_MODEL})"
REVISION_HELP = "a branch, a tag or a commit of a model on the Hub"
DELIMITER_HELP = "between a text file's cells, or the word tab (default: the one that its header has)"
BACKEND_HELP = "auto takes the compiled one of the device, or torch on a GPU that the kernels do not serve"
RAY_HELP = "spread the work over the Ray cluster at HOST:PORT, or auto"
_NOT_OF_THE_RUN = ("handler", "json", "out", "ray", "concurrency", "api_key_env", "dry_run")


class _Joined(argparse.Action):
    """Joins the values of a repeated flag with commas, where argparse would keep the last alone."""

    def __call__(
        self, parser: Any, namespace: argparse.Namespace, value: Any, flag: str | None = None
    ) -> None:
        earlier = getattr(namespace, self.dest)
        setattr(namespace, self.dest, value if earlier is None else f"{earlier},{value}")


def add_task_options(parser: argparse.ArgumentParser, default: str | None) -> None:
    about = "a built-in name, a table, a YAML task file or a Super-NaturalInstructions JSON file"
    parser.add_argument(
        "task",
        nargs="?",
        default=default,
        metavar="TASK",
        help=about + (f" (default: {default})" if default else ""),
    )
    group = parser.add_argument_group("task")
    add_loading_options(group)
    group.add_argument(
        "--seed", type=int, default=0, help="for splits, samples and demonstrations (default: 0)"
    )


def add_loading_options(group: "argparse._ActionsContainer") -> None:
    """Add a flag for each argument of `load_task`, but for the task itself and the seed."""
    add = group.add_argument
    add("--data-dir", metavar="DIR", help=DATA_DIR_HELP)
    add("--input", action="append", metavar="COL", help="a table's input column; repeat for several")
    add(
        "--answer",
        action=_Joined,
        metavar="COL",
        help="a table's answer column, or for multi-label one for each label",
    )
    add("--test-file", metavar="TABLE", help="the test rows (default: half of the table)")
    add("--sheet", metavar="NAME", help="of an Excel workbook (default: the first)")
    add("--test-sheet", metavar="NAME", help="the sheet that has the test rows")
    add("--kind", help="labels, multi-label, open or generation (default: by how often the answers repeat)")
    add("--delimiter", metavar="CHAR", help=DELIMITER_HELP)
    add("--instruction", metavar="TEXT", help="in place of the task's own")
    add("--encoding", default="utf-8", help="of the task's files (default: utf-8)")


def add_model_options(parser: argparse.ArgumentParser, **model_flag: Any) -> "argparse._ArgumentGroup":
    """Add a group of the flags that choose a model. `model_flag` overrides argparse's settings for --model itself."""
    group = parser.add_argument_group("model")
    model_flag = {"default": DEFAULT_MODEL, "help": MODEL_HELP} | model_flag
    group.add_argument("--model", **model_flag)
    add_device_options(group)
    group.add_argument(
        "--template-options",
        type=json_object,
        metavar="JSON",
        help="""variables for the chat template, such as '{"enable_thinking": true, "date": "2025-06-01"}'""",
    )
    return group


def add_revision_option(group: "argparse._ActionsContainer", unset: str = "main") -> None:
    group.add_argument("--revision", help=f"{REVISION_HELP} (default: {unset})")


def add_device_options(group: "argparse._ActionsContainer") -> None:
    group.add_argument("--device", default="auto", help="auto, cpu, cuda or cuda:N")
    group.add_argument(
        "--dtype",
        default="auto",
        help="auto (float32 on a CPU; on a GPU bfloat16, or float16 if it has none), float32, bfloat16, "
        "on a CPU int8, or on a GPU float16",
    )
    group.add_argument("--backend", default="auto", choices=BACKENDS, help=BACKEND_HELP)


def add_json_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON object in place of the table")


def add_run_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--out",
        type=Path,
        metavar="DIR",
        help="the run folder (default: under runs/, named after the command)",
    )
    parser.add_argument("--ray", metavar="ADDRESS", help=RAY_HELP)
    add_json_option(parser)


def source_from(args: argparse.Namespace) -> "Source":
    from icl_engine.tasks.loading import find_source
    from icl_engine.tasks.table_task import TableOptions

    options = TableOptions(**{name: getattr(args, name) for name in TableOptions._fields})
    return find_source(args.task, args.data_dir, options)


def task_from(args: argparse.Namespace) -> "Task":
    from icl_engine.tasks.loading import task_of

    return task_of(source_from(args), args.instruction)


def engine_from(args: argparse.Namespace, name: str | None = None) -> "Engine":
    """Open the engine. Its weights load when first needed, so bad input is refused before they do.

    `name` is another model than --model, so --revision does not apply to it.
    """
    from icl_engine.model.checkpoint.checkpoint import Checkpoint

    return engine_on(Checkpoint(name) if name else Checkpoint(args.model, args.revision), args)


def engine_on(checkpoint: "Checkpoint", args: argparse.Namespace) -> "Engine":
    from icl_engine.runtime.engine import Engine

    # Under Ray this engine only tokenises, and the device, dtype and backend are the workers'.
    if getattr(args, "ray", None):
        return Engine(checkpoint, "cpu", template_options=args.template_options)
    return Engine(checkpoint, args.device, args.dtype, args.backend, args.template_options)


def cluster_from(args: argparse.Namespace) -> "Cluster | None":
    from icl_engine.execution.ray.cluster import Cluster

    return None if args.ray is None else Cluster(args.ray, args.device, args.dtype, args.backend)


def run_folder(args: argparse.Namespace, subject: str) -> Path:
    """Name the run folder after the flags, so that the same command resumes and another overwrites nothing."""
    if args.out:
        return args.out
    flags = {
        name: value for name, value in vars(args).items() if value is not None and name not in _NOT_OF_THE_RUN
    }
    if flags.get("backend") == "auto":  # a released command keeps its folder's name
        del flags["backend"]
    digest = hashlib.sha256(json.dumps(flags, sort_keys=True, default=str).encode()).hexdigest()
    return Path("runs") / "-".join([args.command, re.sub(r"\W+", "-", subject)[:40], digest[:8]])


def print_json(value: Any) -> None:
    print(json.dumps(value, allow_nan=False))


def show(args: argparse.Namespace, data: "AnyResults | DryRun", folder: Path | None = None) -> None:
    from icl_engine.report.terminal import print_results

    if args.json:
        print_json(data.as_json())
    else:
        print_results(data)
    if folder:
        print(f"Report: {folder / 'report.html'}", file=sys.stderr)
