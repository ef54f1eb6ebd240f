"""The self-contained HTML page of one run, or of several side by side."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from icl_engine.errors import ArgumentError
from icl_engine.files import PathLike, write_file
from icl_engine.report import charts, errors, mask_charts, tables, vector_charts
from icl_engine.report.canvas import Chart
from icl_engine.report.confusion import confusion_chart
from icl_engine.report.differences import (
    Pairing,
    difference_tables,
    paired_differences,
    side_by_side,
    unpaired_notes,
)
from icl_engine.report.examples import pack_examples
from icl_engine.report.explanations import Terms, explanations
from icl_engine.report.figures import metric_name
from icl_engine.report.finding import finding
from icl_engine.report.runs import Run, read_run, run_names
from icl_engine.report.spread import spread_chart
from icl_engine.report.study_page import study_page
from icl_engine.report.tables import Table
from icl_engine.report.templates import render
from icl_engine.results.folder import read_results
from icl_engine.results.run import AmplifyResults
from icl_engine.results.study import StudyResults


@dataclass(frozen=True)
class Section:
    title: str
    charts: Sequence[Chart] = ()
    tables: Sequence[Table] = ()
    terms: Terms = ()
    facts: Terms = ()
    notes: Sequence[str] = ()
    folded: Sequence[Table] = ()  # shown on request


def write_report(folders: Sequence[PathLike], path: PathLike, svg: PathLike | None = None) -> list[Pairing]:
    """Write the page, and each chart into the folder `svg`. Returns the paired differences between the runs."""
    runs = []
    for folder, name in zip(folders, run_names(folders), strict=True):
        data = read_results(folder)
        if not isinstance(data, StudyResults):
            runs.append(read_run(folder, data, name))
        elif len(folders) > 1 or svg:
            raise ArgumentError(
                f"{folder} is a study: to compare runs or save charts, name the run folders inside it"
            )
        else:
            write_file(path, study_page(data, Path(folder), Path(path).parent))
            return []
    paired = paired_differences(runs)
    overview = _overview(runs, paired) if len(runs) > 1 else []
    bodies = [_sections(run, f"run{number}-" if len(runs) > 1 else "") for number, run in enumerate(runs, 1)]
    shown = [
        {"name": run.name, "data": run.data, "finding": finding(run.data), "sections": sections}
        for run, sections in zip(runs, bodies, strict=True)
    ]
    write_file(path, render("page.html", runs=shown, overview=overview, examples=pack_examples(runs)))
    if svg:
        for chart in (
            chart for sections in (overview, *bodies) for each in sections for chart in each.charts
        ):
            write_file(Path(svg) / f"{chart.name}.svg", chart.svg)
    return paired


def _overview(runs: Sequence[Run], paired: Sequence[Pairing]) -> list[Section]:
    meaning = (
        "The two runs are compared example by example. A difference whose interval includes 0 may be chance."
    )
    return _filled(
        Section(
            "Side by side",
            charts.accuracy_chart(runs),
            [side_by_side(runs)],
            notes=tables.marks(*(run.data for run in runs)),
        ),
        Section(
            "Paired differences",
            tables=difference_tables(paired),
            terms=[("Paired", meaning)],
            notes=unpaired_notes(paired),
        ),
        Section("Number of demonstrations", charts.shot_chart(runs)),
    )


def _sections(run: Run, prefix: str) -> list[Section]:
    data, terms = run.data, explanations(run.data)
    masks, vectors = (data.masks, data.vectors) if isinstance(data, AmplifyResults) else ([], [])

    def named(some: Iterable[Chart]) -> list[Chart]:
        return [replace(chart, name=prefix + chart.name) for chart in some]

    return _filled(
        Section(
            metric_name(data, capital=True),
            named(charts.accuracy_chart([run])),
            tables.accuracy_table(data),
            terms["accuracy"],
            tables.facts(data),
            tables.notes(data),
        ),
        Section("Readings", named(charts.reading_chart(data)), tables.reading_table(data), terms["readings"]),
        Section("The spread", named(spread_chart(data)), tables.spread_table(data), terms["spread"]),
        Section(
            "The errors",
            named(confusion_chart(data)),
            errors.label_table(data) + errors.mistake_table(data) + errors.macro_f1_table(data),
            errors.TERMS,
            notes=errors.never_predicted(data),
        ),
        Section(
            "Where the gain comes from",
            named(charts.factor_chart(data)),
            tables.factor_table(data, intervals=True),
            terms["factors"],
        ),
        Section(
            "What the responses look like",
            named(charts.flow_charts(data)),
            tables.response_table(data) + tables.ending_table(data),
            terms["flow"],
            folded=tables.flow_table(data),
        ),
        Section(
            "The mask",
            named(mask_charts.grid_charts(masks) + mask_charts.layer_chart(masks)),
            terms=terms["mask"],
        ),
        Section(
            "The vector",
            named(vector_charts.layer_chart(vectors) + vector_charts.head_charts(vectors)),
            terms=terms["mask"],
        ),
        Section("Number of demonstrations", named(charts.shot_chart([run]))),
        Section("By group", tables=list(tables.group_tables(data))),
    )


def _filled(*sections: Section) -> list[Section]:
    return [section for section in sections if section.charts or section.tables or section.notes]
