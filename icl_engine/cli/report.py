"""Rebuild the page of a run, or show several runs side by side with paired differences."""

import argparse
import sys
from pathlib import Path

from icl_engine.cli.options import add_json_option, print_json
from icl_engine.errors import ArgumentError

ONE_RUN, SEVERAL_RUNS = "report.html", "comparison.html"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folders", nargs="+", type=Path, metavar="DIR", help="a run folder")
    parser.add_argument(
        "--out",
        type=Path,
        metavar="FILE",
        help=f"the page (default: DIR/{ONE_RUN} for one folder, ./{SEVERAL_RUNS} for several)",
    )
    parser.add_argument("--svg", type=Path, metavar="DIR", help="also save each chart here, as SVG")
    parser.add_argument(
        "--pdf", type=Path, metavar="DIR", help="also save each chart here, as a PDF of a column's width"
    )
    parser.add_argument("--latex", type=Path, metavar="FILE", help="also save the tables in this .tex file")
    add_json_option(parser)


def run(args: argparse.Namespace) -> None:
    from icl_engine.report.extras import Extras
    from icl_engine.report.page import write_report
    from icl_engine.report.terminal import print_comparison, print_results
    from icl_engine.results.folder import read_results

    if args.latex and (args.latex.suffix.lower() != ".tex" or args.latex.is_dir()):
        raise ArgumentError(f"--latex takes the name of a file that ends in .tex, not {args.latex}")
    path = _page(args.folders, args.out)
    runs, paired = write_report(args.folders, path, Extras(args.svg, args.pdf, args.latex))
    results = [read_results(folder) for folder in args.folders]
    if args.json:
        stored, pairs = [each.as_json() for each in results], [each.as_json() for each in paired]
        print_json({"report": str(path), "runs": stored, "paired": pairs})
    elif len(results) == 1:
        print_results(results[0])
    else:
        print_comparison(runs, paired)
    print(f"Report: {path}", file=sys.stderr)


def _page(folders: list[Path], out: Path | None) -> Path:
    """Return the page's path. A comparison has a name of its own, so that it never replaces one run's page."""
    name, home = (ONE_RUN, folders[0]) if len(folders) == 1 else (SEVERAL_RUNS, Path())
    if out is None:
        return home / name
    if out.suffix.lower() in (".html", ".htm"):
        return out
    if out.is_file():  # such as a run's results, named by a slip
        raise ArgumentError(f"--out would replace {out}, which is not a page: give a name that ends in .html")
    return out / name  # a folder, as --out is for the other commands
