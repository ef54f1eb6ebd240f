"""The page of a study."""

import os
from pathlib import Path
from urllib.parse import quote

from icl_engine.report import study_tables as tables
from icl_engine.report.study_charts import shot_charts
from icl_engine.report.templates import render
from icl_engine.results.folder import PAGE
from icl_engine.results.study import StudyResults


def study_page(data: StudyResults, folder: Path, home: Path) -> str:
    """`folder` is the study's, and `home` is where the page will lie."""
    pages = (Path(os.path.relpath(folder / run.folder / PAGE, home)) for run in data.runs)
    by_task = [table for name in tables.measures(data) for table in tables.task_tables(data, name)]
    return render(
        "study.html",
        data=data,
        notes=tables.notes(data),
        overall=[*tables.rivalry_tables(data), *tables.summary_tables(data), *tables.paper_tables(data)],
        charts=list(shot_charts(data)),
        by_task=[*by_task, *tables.ending_tables(data)],
        runs=[(run, quote(page.as_posix())) for run, page in zip(data.runs, pages, strict=True)],
    )
