"""A study's results for the terminal, for pandas and as a page."""

import os
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import quote

from icl_engine.errors import StorageError
from icl_engine.files import write_file
from icl_engine.report import study_tables as tables
from icl_engine.report.figures import Data, printable
from icl_engine.report.frames import flat_row
from icl_engine.report.runs import read_results
from icl_engine.report.templates import render
from icl_engine.report.terminal import table_text

if TYPE_CHECKING:
    import pandas

_TASKS_ACROSS = 4  # as many as fit 80 columns


def study_text(data: Data) -> str:
    """The page has every measure by task. This has the first."""
    if data.get("dry_run"):
        shown = tables.count_tables(data)
    else:
        shown = [*tables.summary_tables(data), *tables.paper_tables(data, _TASKS_ACROSS)]
        shown += tables.task_tables(data, tables.measures(data)[0], _TASKS_ACROSS)
    opening = printable(": ".join(filter(None, (data["name"], data["about"]))))
    return "\n\n".join(
        [opening, *map(table_text, shown), "\n".join(map(printable, tables.notes(data)))]
    ).rstrip()


def study_frame(data: Data) -> "pandas.DataFrame":
    """One row for each model, task and condition."""
    import pandas

    rows = ({key: value for key, value in row.items() if key != "versus_random"} for row in data["results"])
    return pandas.DataFrame(map(flat_row, rows))


def write_study_report(folder: Path, path: Path) -> None:
    from icl_engine.report.study_charts import shot_charts

    data = read_results(folder)

    def link(run: Data) -> str:
        return quote(Path(os.path.relpath(folder / run["folder"] / "report.html", path.parent)).as_posix())

    try:
        page = render(
            "study.html",
            data=data,
            notes=tables.notes(data),
            overall=[*tables.summary_tables(data), *tables.paper_tables(data)],
            charts=list(shot_charts(data)),
            by_task=[table for name in tables.measures(data) for table in tables.task_tables(data, name)],
            runs=[run | {"link": link(run)} for run in data["runs"]],
        )
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise StorageError(f"cannot use {folder / 'results.json'}: it is damaged ({error!r})") from error
    write_file(path, page)
