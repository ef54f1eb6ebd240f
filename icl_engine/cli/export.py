"""Fold a mask into a Hugging Face checkpoint, or write it as a PEFT IA3 adapter."""

import argparse
from pathlib import Path

from icl_engine.cli import options
from icl_engine.errors import ArgumentError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("mask", type=Path, metavar="MASK", help="a mask file, such as a run's mask.safetensors")
    add("--format", default="checkpoint", help="checkpoint (default) or ia3")
    add("--model", help="a Hub id or a folder (default: the model that the mask was made for)")
    add(
        "--dtype",
        default="auto",
        help="auto keeps the masked logits; bfloat16 and float16 are smaller, and round the weights; or float32",
    )
    add("--out", type=Path, metavar="DIR", help="a new or empty folder (default: beside the mask)")
    options.add_json_option(parser)


def run(args: argparse.Namespace) -> None:
    from icl_engine.model.checkpoint import Checkpoint
    from icl_engine.neurons.export import export
    from icl_engine.neurons.mask import Mask

    mask = Mask.load(args.mask)
    if not (model := args.model or mask.model):
        raise ArgumentError(f"{args.mask} does not name its model: give --model")
    out = args.out or args.mask.with_name(f"{args.mask.stem}-{args.format}")
    folder = export(mask, Checkpoint(model), out, args.format, args.dtype)
    files = {file.name: file.stat().st_size for file in sorted(folder.iterdir())}
    if args.json:
        options.print_json({"format": args.format, "model": model, "out": str(folder), "files": files})
    else:
        print(f"Wrote {folder} ({sum(files.values()) / 1e6:,.1f} MB)")
