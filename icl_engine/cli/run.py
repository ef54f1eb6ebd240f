"""Run a study of tasks by models by conditions, or list the built-in studies."""

import argparse
from typing import TYPE_CHECKING

from icl_engine.arguments import check_count
from icl_engine.cli import options
from icl_engine.errors import ArgumentError

if TYPE_CHECKING:
    from icl_engine.studies.study_file import StudyFile

_FLAGS = ("test", "train", "seeds", "shots", "methods", "ps", "alphas", "encoder")
_REMOTE_FLAGS = ("api_base", "api", "api_key_env", "concurrency")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("study", nargs="?", metavar="STUDY", help="a built-in name or a YAML study file")
    parser.add_argument(
        "--dry-run", action="store_true", help="check the study and count its prompts; loads no weights"
    )
    parser.add_argument(
        "--data-dir", metavar="DIR", help="the publishers' files; without it built-in tasks download"
    )
    options.add_model_options(
        parser, None, action="append", help="a Hub id or a folder in place of the study's; repeat for several"
    )
    options.add_remote_options(parser)
    words, numbers, fractions = (options.comma_list(kind) for kind in (str, int, float))
    add = parser.add_argument_group(
        "in place of the study's own (a LIST is separated by commas)"
    ).add_argument
    add("--tasks", type=words, metavar="LIST", help="those of its tasks to run")
    add("--test", type=options.row_count, metavar="N", help="test rows of each task, or all")
    add(
        "--train",
        type=options.row_count,
        metavar="N",
        help="rows to find a mask on, or to draw demonstrations from",
    )
    add("--seed", type=int, help="for splits and samples, and the first of the default seeds")
    add("--seeds", type=numbers, metavar="LIST", help="averaged wherever a choice is random")
    add("--shots", type=numbers, metavar="LIST", help="demonstrations in a prompt")
    add("--methods", type=words, metavar="LIST", help="of finding a mask")
    add("--ps", type=fractions, metavar="LIST", help="for the methods with a grid")
    add("--alphas", type=fractions, metavar="LIST", help="for the methods with a grid")
    add("--encoder", metavar="MODEL", help="the sentence-transformers model for retrieval")
    options.add_run_options(parser)


def _study_from(args: argparse.Namespace) -> "StudyFile":
    from icl_engine.studies.study_file import ModelEntry, read_study

    remote = options.given(args, _REMOTE_FLAGS)
    if remote and not args.model:
        raise ArgumentError(f"--{next(iter(remote)).replace('_', '-')} needs --model, the name of the model")
    if args.seed is not None:
        check_count("seed", args.seed, 0)
    flags = options.given(args, _FLAGS)
    flags |= {name: tuple(dict.fromkeys(value)) for name, value in flags.items() if isinstance(value, list)}
    models = [ModelEntry.model_construct(model=name, **remote) for name in args.model or ()]
    return read_study(args.study).changed(models, args.seed, flags)


def _list_studies(as_json: bool) -> None:
    from icl_engine.studies.study_file import builtin_studies, read_study

    studies = [{"name": name, "about": read_study(name).about} for name in builtin_studies()]
    if as_json:
        options.print_json({"studies": studies})
    else:
        print("\n".join(f"{study['name']}\n    {study['about']}" for study in studies))


def run(args: argparse.Namespace) -> None:
    if args.study is None:
        _list_studies(args.json)
        return
    from icl_engine.report.terminal import print_results
    from icl_engine.studies.plan import Plan
    from icl_engine.studies.study import run_study

    study, ray = _study_from(args), options.cluster_from(args)
    plan = Plan(study, args.data_dir, args.tasks or (), "auto" if ray else args.device)
    if args.dry_run:
        (options.print_json if args.json else print_results)(plan.count())
        return
    folder = options.run_folder(args, str(study.name))
    options.show(args, run_study(plan, folder, args.device, args.dtype, ray, progress=True).data, folder)
