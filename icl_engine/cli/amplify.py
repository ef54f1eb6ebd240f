"""Find a mask on training rows, and test it beside zero-shot, few-shot and random masks."""

import argparse
from pathlib import Path

from icl_engine.cli import flags, options
from icl_engine.errors import ArgumentError
from icl_engine.methods.options import AmplifyOptions
from icl_engine.options import options_of

_OF_ANOTHER_TASK = ("test_file", "test_sheet", "kind", "data_dir")


class _UsualText(str):
    """A flag's default, which --from has to tell from the same value given by the user."""


class _UsualNumber(int):
    """A flag's default, as `_UsualText` is."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_task_options(parser, "sample")
    options.add_revision_option(options.add_model_options(parser))
    flags.add_flags(parser, options_of(AmplifyOptions, without=["seed"]))  # the task's --seed serves both
    parser.add_argument(
        "--from",
        dest="earlier",
        type=Path,
        metavar="RUN",
        help="train again with this run's settings and test rows; TASK is then a table of corrected predictions",
    )
    options.add_run_options(parser)
    parser.set_defaults(
        task=_UsualText("sample"), model=_UsualText(options.DEFAULT_MODEL), seed=_UsualNumber(0)
    )


def run(args: argparse.Namespace) -> None:
    for name, value in vars(args).items():
        # With --from, the run's own settings are the defaults.
        if isinstance(value, _UsualText | _UsualNumber):
            setattr(
                args, name, None if args.earlier else str(value) if isinstance(value, str) else int(value)
            )
    if args.earlier:
        _run_again(args)
        return
    task = options.task_from(args)

    from icl_engine.experiments.amplify.amplification import amplify

    folder, given = options.run_folder(args, task.name), flags.given(args, options_of(AmplifyOptions))
    engine, ray = options.engine_from(args), options.cluster_from(args)
    options.show(args, amplify(engine, task, out=folder, progress=True, ray=ray, **given).record, folder)


def _run_again(args: argparse.Namespace) -> None:
    if args.task is None:
        raise ArgumentError(
            "--from needs a table of corrected predictions: icl-engine amplify TABLE --from RUN"
        )
    if flag := next((name for name in _OF_ANOTHER_TASK if getattr(args, name)), None):
        raise ArgumentError(
            f"--from takes the task and its test rows from the run, so it takes no --{flag.replace('_', '-')}"
        )

    from icl_engine.experiments.amplify.again import amplify_from, earlier_run
    from icl_engine.experiments.results import chosen_of
    from icl_engine.predict.predictor import checkpoint_of

    chosen = chosen_of(earlier_run(args.earlier), None)
    folder = options.run_folder(args, Path(args.task).stem)
    if args.template_options is None:
        args.template_options = chosen.record.config["model_identity"].get("template_options")
    table = {
        name: getattr(args, name)
        for name in ("input", "answer", "instruction", "encoding", "sheet", "delimiter")
    }
    results = amplify_from(
        args.earlier,
        args.task,
        model=options.engine_on(checkpoint_of(chosen, args.model, args.revision), args),
        out=folder,
        progress=True,
        ray=options.cluster_from(args),
        **table,
        **flags.given(args, options_of(AmplifyOptions)),
    )
    options.show(args, results.record, folder)
