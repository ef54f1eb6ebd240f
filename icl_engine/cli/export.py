"""Write a run, or a mask alone, as a Hugging Face checkpoint or a PEFT IA3 adapter."""

import argparse
from pathlib import Path

from icl_engine.cli import options
from icl_engine.errors import ArgumentError
from icl_engine.revisions import revision_to_reopen


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("mask", type=Path, metavar="RUN|MASK", help="a run folder, whose prompt goes along, or a mask file")
    add("--condition", help="a row of the run's table (default: amplified, or the one that scored highest)")
    add("--group", metavar="NAME", help="where the run's task has groups")
    add("--format", default="checkpoint", help="checkpoint (default) or ia3")
    add("--model", help="a Hub id or a folder (default: the model that the mask was made for)")
    options.add_revision_option(parser, "the commit that the run or the mask records")
    add(
        "--dtype",
        default="auto",
        help="auto keeps the masked logits; bfloat16 and float16 are smaller, and round the weights; or float32",
    )
    add(
        "--out",
        type=Path,
        metavar="DIR",
        help="a new or empty folder (default: in the run folder, or beside the mask)",
    )
    options.add_json_option(parser)


def run(args: argparse.Namespace) -> None:
    model, folder, note = _export_run(args) if args.mask.is_dir() else (*_export_mask(args), None)
    files = {file.name: file.stat().st_size for file in sorted(folder.iterdir())}
    if args.json:
        options.print_json(
            {"format": args.format, "model": model, "out": str(folder), "files": files, "note": note}
        )
    else:
        print(f"Wrote {folder} ({sum(files.values()) / 1e6:,.1f} MB)", *filter(None, [note]), sep="\n")


def _export_run(args: argparse.Namespace) -> tuple[str, Path, str | None]:
    from icl_engine.experiments.results import chosen_of, load_run, or_the_mask
    from icl_engine.predict.predictor import engine_of
    from icl_engine.predict.run_export import export_run
    from icl_engine.report.findings.predictions import not_the_best

    finished = load_run(args.mask)
    chosen = chosen_of(finished, or_the_mask(finished, args.condition))
    if chosen.record.backend == "remote" and not args.model:
        raise ArgumentError(
            f"the run asked the remote model {chosen.record.model}: name its weights with --model"
        )
    engine = engine_of(chosen, args.model, "cpu", revision=args.revision)
    out = args.out or args.mask / args.format
    folder = export_run(chosen, engine, args.group, out, args.format, args.dtype)
    return engine.name, folder, not_the_best(chosen.record, chosen.row)


def _export_mask(args: argparse.Namespace) -> tuple[str, Path]:
    from icl_engine.model.checkpoint.checkpoint import Checkpoint
    from icl_engine.predict.mask_export import export
    from icl_engine.runtime.interventions.mask import Mask

    if args.condition or args.group:
        raise ArgumentError(f"--condition and --group go with a run folder, and {args.mask} is none")
    mask = Mask.load(args.mask)
    if not (model := args.model or mask.model):
        raise ArgumentError(f"{args.mask} does not name its model: give --model")
    out = args.out or args.mask.with_name(f"{args.mask.stem}-{args.format}")
    checkpoint = Checkpoint(model, revision_to_reopen(model, args.revision, mask))
    return model, export(mask, checkpoint, out, args.format, args.dtype)
