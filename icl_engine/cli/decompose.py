"""Split what demonstrations buy into label space, format and discrimination."""

import argparse
from typing import TYPE_CHECKING

from icl_engine.cli import options
from icl_engine.errors import ArgumentError

if TYPE_CHECKING:
    from icl_engine.studies.sessions import Model

_FLAGS = ("settings", "demos", "shots", "seeds", "styles", "test", "train", "seed", "encoder", "rewrites")
_ASKING_FLAGS = ("placement", "max_new_tokens", "temperature", "top_k", "top_p")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_task_options(parser, "sample")
    options.add_model_options(parser)
    words, numbers = options.comma_list(str), options.comma_list(int)
    add = parser.add_argument_group("conditions (a LIST is separated by commas)").add_argument
    add(
        "--settings",
        type=words,
        metavar="LIST",
        help="zero-shot, di, icl, di+icl, wrong-labels (default: zero-shot,icl)",
    )
    add(
        "--demos",
        type=words,
        metavar="LIST",
        help="random (default) or retrieval, each also as homo-... and hetero-...",
    )
    add("--shots", type=numbers, metavar="LIST", help="demonstrations in a prompt (default: 5)")
    add(
        "--seeds",
        type=numbers,
        metavar="LIST",
        help="averaged wherever a choice is random (default: five, from --seed)",
    )
    add("--test", type=options.row_count, metavar="N", help="test rows (default: all)")
    add(
        "--train", type=options.row_count, metavar="N", help="rows to draw demonstrations from (default: all)"
    )
    add("--encoder", metavar="MODEL", help="the sentence-transformers model for retrieval")
    add("--placement", help="system (default), system-cues, user, turns or plain")
    add = parser.add_argument_group("decoding").add_argument
    add("--max-new-tokens", type=int, metavar="N", help="default: the task's")
    add("--temperature", type=float, metavar="T", help="default: 0, which is greedy")
    add("--top-k", type=int, metavar="K", help="sample from the K likeliest tokens")
    add("--top-p", type=float, metavar="P", help="sample from the likeliest tokens that add up to P")
    add = parser.add_argument_group("styles, for generation tasks").add_argument
    add("--styles", type=words, metavar="LIST", help="original (default), active, passive, formal")
    add("--rewrites", metavar="FILE", help="the editable rewrites (default: rewrites.yaml in the run folder)")
    add("--rewriter", metavar="MODEL", help="the model that rewrites (default: --model)")
    add("--rewriter-api-base", metavar="URL", help="where the rewriter answers, if it is remote")
    options.add_remote_options(parser)
    options.add_run_options(parser)


def _model(args: argparse.Namespace, name: str, api_base: str | None, api: str | None) -> "Model":
    from icl_engine.studies.remote import RemoteModel

    if not api_base:
        return options.engine_from(args, name)
    return RemoteModel(name, api_base, api or "chat", **options.given(args, ("concurrency", "api_key_env")))


def run(args: argparse.Namespace) -> None:
    if args.api and not args.api_base:
        raise ArgumentError("--api needs --api-base, the address of the server")
    if args.rewriter_api_base and not args.rewriter:
        raise ArgumentError("--rewriter-api-base needs --rewriter, the name of the model")
    task = options.task_from(args)

    from icl_engine.studies.comparison import compare

    model = _model(args, args.model, args.api_base, args.api)
    rewriter = _model(args, args.rewriter, args.rewriter_api_base, None) if args.rewriter else None
    folder, flags = options.run_folder(args, task.name), options.given(args, _FLAGS + _ASKING_FLAGS)
    results = compare(
        model, task, out=folder, progress=True, rewriter=rewriter, ray=options.cluster_from(args), **flags
    )
    options.show(args, results.data, folder)
