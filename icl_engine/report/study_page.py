"""The page of a study, and the links between it and its runs' pages."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

from icl_engine.errors import StorageError
from icl_engine.report.charts.means import mean_charts
from icl_engine.report.charts.saving import of_study
from icl_engine.report.charts.shots import study_charts
from icl_engine.report.explanations import study_explanations
from icl_engine.report.figures import grouped
from icl_engine.report.findings.study import study_finding
from icl_engine.report.sections import Section, filled, study_settings, used_in
from icl_engine.report.tables import study as tables
from icl_engine.report.templates import render
from icl_engine.results.folder import PAGE, read_results
from icl_engine.results.study import StudyResults


class Study(NamedTuple):
    name: str | None
    folder: Path


def study_holding(run_folder: Path) -> Study | None:
    run_folder = run_folder.resolve()
    folder = run_folder.parent.parent
    with suppress(StorageError):
        data = read_results(folder)
        if isinstance(data, StudyResults) and any(folder / run.folder == run_folder for run in data.runs):
            return Study(data.name, folder)
    return None


def address(folder: Path, home: Path) -> str:
    """Return the link to a folder's page from a page in `home`."""
    return quote(Path(os.path.relpath(folder.resolve() / PAGE, home.resolve())).as_posix())


def study_sections(data: StudyResults) -> list[Section]:
    terms, figure = study_explanations(data), of_study(data).figure
    overall = [*tables.rivalry_tables(data), *tables.summary_tables(data), *tables.paper_tables(data)]
    by_task = [table for name in tables.measures(data) for table in tables.task_tables(data, name)]
    return filled(
        Section("Over the tasks", list(map(figure, mean_charts(data))), overall, terms["means"]),
        Section("Number of demonstrations", list(map(figure, study_charts(data)))),
        Section("Task by task", tables=[*by_task, *tables.ending_tables(data)], terms=terms["tasks"]),
    )


def study_page(data: StudyResults, sections: Sequence[Section], folder: Path, home: Path) -> str:
    """Render the page of the study in `folder`, with links that work from the folder `home`."""
    (headline, findings), notes = study_finding(data), tables.notes(data)
    links = [(run, address(folder / run.folder, home)) for run in data.runs]
    return render(
        "study.html",
        data=data,
        headline=headline,
        findings=findings,
        notes=notes,
        sections=sections,
        runs=grouped(links, lambda link: link[0].model),
        note_terms=used_in(" ".join(notes), study_explanations(data)["notes"]),
        settings=study_settings(data),
    )
