"""Label the rows of a table with a run's best condition, or with another."""

import argparse
import json
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from icl_engine.cli import flags, options
from icl_engine.credentials import NOT_SAVED
from icl_engine.errors import ArgumentError
from icl_engine.execution.remote.model import RemoteModel
from icl_engine.options import options_of
from icl_engine.revisions import NO_REMOTE_REVISION

if TYPE_CHECKING:
    from icl_engine.execution.opening import Model
    from icl_engine.predict.choosing import Chosen
    from icl_engine.predict.tables import Labelled
    from icl_engine.results.run import RunResults


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("run", type=Path, metavar="RUN", help="a folder that amplify or decompose wrote")
    add("table", metavar="TABLE", help="CSV, TSV, Excel, JSON, JSON Lines or Parquet")
    add(
        "--input",
        action="append",
        metavar="COL",
        help="the column of texts; repeat for several (default: the run's)",
    )
    add(
        "--out",
        type=Path,
        metavar="FILE",
        help="its ending sets the format (default: TABLE-predictions, beside it)",
    )
    add(
        "--condition",
        help="a row of the run's table (default: the best; after amplify, on held-out training rows)",
    )
    add("--min-confidence", type=float, default=0.0, metavar="P", help="leave less sure predictions empty")
    add("--no-confidence", action="store_true", help="leave the confidence empty, and skip any calibration")
    add("--group", metavar="COL", help="the column of each row's group, where the task has groups")
    add("--sheet", metavar="NAME", help="of an Excel workbook (default: the first)")
    add("--encoding", default="utf-8", help="of the table (default: utf-8)")
    add("--delimiter", metavar="CHAR", help=options.DELIMITER_HELP)
    add("--model", help="a Hub id or a folder (default: the run's)")
    options.add_revision_option(parser, "the run's commit")
    options.add_device_options(parser)
    flags.add_flags(parser, options_of(RemoteModel))
    options.add_json_option(parser)


def run(args: argparse.Namespace) -> None:
    from icl_engine.tasks.readers.tables import table_file
    from icl_engine.tasks.task_file import Files, checked_delimiter

    path = table_file(args.table)

    from icl_engine.experiments.results import chosen_of, load_run
    from icl_engine.predict.predictor import Predictor
    from icl_engine.predict.tables import NewRows, label_table, written_suffix

    chosen = replace(chosen_of(load_run(args.run), args.condition), encoder_device=args.device)
    files = Files(
        train=path.name,
        encoding=args.encoding,
        sheet=args.sheet or None,
        delimiter=checked_delimiter(args.delimiter),
    )
    out = args.out or path.with_name(f"{path.stem}-predictions{written_suffix(path)}")
    table = NewRows(path, files, args.input or (), args.group)
    predictor = Predictor(chosen, _model(args, chosen))
    done = label_table(
        predictor,
        table,
        out.expanduser(),
        args.min_confidence,
        progress=True,
        confidence=not args.no_confidence,
    )
    if args.json:
        options.print_json(done.as_json())
    else:
        print("\n".join(_summary(done, chosen.record if args.condition is None else None)))


def _model(args: argparse.Namespace, chosen: "Chosen") -> "Model | None":
    from icl_engine.predict.predictor import engine_of

    if args.api_base:
        if args.revision is not None:
            raise ArgumentError(NO_REMOTE_REVISION)
        stored = chosen.record.config.get("model_identity", {})
        recorded = {name: stored[name] for name in ("api", "extra_body") if name in stored}
        if args.extra_body is None and NOT_SAVED in (fields := json.dumps(recorded.get("extra_body"))):
            raise ArgumentError(f"the run did not save all of its --extra-body, so give that again: {fields}")
        remote = recorded | flags.given(args, options_of(RemoteModel))
        return RemoteModel(args.model or chosen.record.model, **remote)
    if not chosen.condition.uses_model:
        return None
    return engine_of(chosen, args.model, args.device, args.dtype, args.backend, args.revision)


def _summary(done: "Labelled", chose: "RunResults | None") -> list[str]:
    """Say what was written. `chose` is the run, if it chose the condition."""
    lines = [
        f"Wrote {done.out}: {done.predicted:,} of {done.rows:,} rows have a prediction, by {done.condition}."
    ]
    if chose and chose.held_out:
        lines.append(
            f"That row did best on {chose.held_out.rows:,} held-out training rows; --condition names another."
        )
    unanswered = done.rows - done.predicted - done.empty_texts - done.below_min_confidence - done.unreadable
    causes = {
        "with no text": done.empty_texts,
        "that the model cannot take": done.unreadable,
        "below --min-confidence": done.below_min_confidence,
        "with no answer from the model": unanswered,
    }
    if left := [f"{count:,} {cause}" for cause, count in causes.items() if count]:
        lines.append(f"Left empty: {', '.join(left)}.")
    if done.calibration_accuracy is not None:
        lines.append(
            f"Confidence is calibrated on {done.calibration_rows} labelled rows, "
            f"of which {done.calibration_accuracy:.0%} were predicted rightly."
        )
    if done.defused_cells:
        lines.append(
            f"Cells that a spreadsheet would take for formulas now open with an apostrophe: {done.defused_cells:,}. "
            "In .xlsx and .jsonl they stay as they are."
        )
    return lines
