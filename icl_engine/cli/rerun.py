"""Compute a run or a study again from its record, and compare the results. Exits with 1 if they differ."""

import argparse
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from icl_engine.choices import BACKENDS
from icl_engine.cli import options

if TYPE_CHECKING:
    from icl_engine.results.rerun import Agreement, Rerun

_FOR_ONE = "In a study, NAME=VALUE gives a value to one {}, and the flag may be repeated."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "run", type=Path, metavar="RUN", help="a folder that amplify, decompose or run wrote; it is only read"
    )
    add("--out", type=Path, metavar="DIR", help="a new folder for the repeat")
    add("--dry-run", action="store_true", help="only compare the inputs; exits with 1 if any differs")
    add("--ray", metavar="ADDRESS", help=options.RAY_HELP)
    options.add_json_option(parser)

    group = parser.add_argument_group("data, in place of the record's", _FOR_ONE.format("task with --task"))
    add = group.add_argument
    add("--task", action="append", metavar="TASK", help="the task's file, or a built-in name")
    options.add_loading_options(group)
    add("--seed", type=int, help="that split the table, if the record lacks it (default: the run's)")
    add("--from", dest="earlier", type=Path, metavar="RUN", help="the run that amplify --from trained again")
    add("--rewrites", type=Path, metavar="FILE", help="the restyled answers")
    parser.set_defaults(encoding=None)

    add = parser.add_argument_group("models, in place of the record's", _FOR_ONE.format("model")).add_argument
    add("--model", action="append", help="a Hub id or a folder, or the name of a remote model")
    add("--revision", action="append", help=f"{options.REVISION_HELP} (default: the run's commit)")
    add("--encoder", metavar="MODEL", help="the sentence-transformers model for retrieval")
    add("--device", help="auto, cpu, cuda or cuda:N (default: the run's, if this machine has it)")
    add("--dtype", help="auto, float32, bfloat16, float16 or int8 (default: the run's, if the device has it)")
    add("--backend", choices=BACKENDS, help="default: the run's, if the device has it")

    add = parser.add_argument_group("remote models", _FOR_ONE.format("model")).add_argument
    add("--api-base", action="append", metavar="URL", help="the server to ask; never taken from the record")
    add("--api-key-env", action="append", metavar="NAME", help="the key's variable (default: OPENAI_API_KEY)")
    add("--extra-body", action="append", metavar="JSON", help="further fields of each request")
    add("--concurrency", type=int, metavar="N", help="requests at once")


def run(args: argparse.Namespace) -> int:
    from icl_engine.experiments.rerun.repeating import rerun
    from icl_engine.report.figures import printable

    given = {name: value for name, value in vars(args).items() if name not in ("command", "handler", "json")}
    found = rerun(**given, progress=True)
    if args.json:
        options.print_json(found.as_json())
    else:
        print("\n".join(map(printable, _summary(found))))
    if not found.agreement:
        return 1 if found.differences else 0
    print(f"Report: {args.out / 'report.html'}", file=sys.stderr)
    return 0 if found.agreement.agrees else 1


def _summary(found: "Rerun") -> Iterator[str]:
    yield "These inputs differ:" if found.differences else "No recorded input differs."
    yield from (f"  {each.input}: {each.detail}" for each in found.differences)
    yield from (f"Not compared: {text}" for text in found.unchecked)
    if found.agreement:
        yield from _verdict(found.agreement)


def _verdict(found: "Agreement") -> Iterator[str]:
    from icl_engine.report.figures import percent, points

    if found.agrees:
        yield f"The results agree: all {found.responses:,} responses are identical, and so is every score."
    elif not (found.differing or found.missing):
        yield f"The results differ, though the original's {found.responses:,} responses are all the same."
    elif paired := found.responses - found.missing:
        yield f"The results differ: {found.differing:,} of {paired:,} responses have changed."
    else:
        yield "The results cannot be compared response by response, since no test row is the same."
    if found.missing or found.added:
        yield f"The repeat lacks {found.missing:,} of the responses, and has {found.added:,} to other test rows."
    if changes := found.score_changes:
        largest, outside = changes[0], sum(not each.is_within_interval for each in changes)
        where = f"{largest.row} of {largest.run}" if largest.run else largest.row
        yield (
            f"The largest change in a score is {points(largest.change)} points, in {where}: "
            f"it was {percent(largest.before, largest.interval)}, and is {percent(largest.after)}."
        )
        yield f"Scores that changed: {len(changes):,}. Outside the original's 95% interval: {outside:,}."
    elif not found.agrees:
        yield "No score has changed."
    if found.probability_change:
        yield f"The largest change in a label's probability is {found.probability_change:.2g}."
    if found.added_conditions:
        yield f"Not compared, since only the repeat has them: {', '.join(found.added_conditions)}."
