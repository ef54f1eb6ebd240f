"""The self-contained HTML page of one run, or of several side by side."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from icl_engine.errors import ArgumentError
from icl_engine.files import PathLike
from icl_engine.outputs import write_outputs
from icl_engine.report.charts import conditions as charts
from icl_engine.report.charts import masks as mask_charts
from icl_engine.report.charts import saving
from icl_engine.report.charts import shots as shot_charts
from icl_engine.report.charts import vectors as vector_charts
from icl_engine.report.charts.canvas import Chart
from icl_engine.report.charts.confusion import confusion_chart
from icl_engine.report.charts.coverage import coverage_chart
from icl_engine.report.examples import numbered_examples, pack_examples
from icl_engine.report.explanations import Terms, comparison_explanations, explanations
from icl_engine.report.extras import Extras, Part
from icl_engine.report.figures import metric_name
from icl_engine.report.findings.differences import (
    Pairing,
    comparison_notes,
    difference_tables,
    paired_differences,
    side_by_side,
    which_is_better,
)
from icl_engine.report.findings.run import finding
from icl_engine.report.rescoring import by_own_scores, scored_alike
from icl_engine.report.runs import Run, read_run, run_names
from icl_engine.report.sections import Section, filled, run_settings, used_in
from icl_engine.report.study_page import Study, address, study_holding, study_page, study_sections
from icl_engine.report.tables import errors, predictions
from icl_engine.report.tables import run as tables
from icl_engine.report.templates import render
from icl_engine.results.folder import read_results
from icl_engine.results.study import StudyResults


def write_report(
    folders: Sequence[PathLike], path: PathLike, extras: Extras | None = None, study: Study | None = None
) -> tuple[list[Run], list[Pairing]]:
    """Write the page and any `extras`. Return the runs as the page scores them, and their differences.

    `study` is the one that holds the run, and need be given only until it has finished.
    """
    runs, home = [], Path(path).parent
    for folder, name in zip(folders, run_names(folders), strict=True):
        data = read_results(folder)
        if not isinstance(data, StudyResults):
            runs.append(read_run(folder, data, name))
        elif len(folders) > 1:
            raise ArgumentError(f"{folder} is a study: to compare runs, name the run folders inside it")
        else:
            sections = study_sections(data)
            page = study_page(data, sections, Path(folder), home)
            _write(Path(path), page, extras, [(sections, saving.of_study(data).about)])
            return [], []
    runs = scored_alike(runs)
    paired, study = paired_differences(runs), study or study_holding(Path(folders[0]))
    overview = _overview(list(map(by_own_scores, runs)), paired) if len(runs) > 1 else []
    prefixes = [f"run{number}-" if len(runs) > 1 else "" for number in range(1, len(runs) + 1)]
    bodies = [_sections(run, runs, prefix) for run, prefix in zip(runs, prefixes, strict=True)]
    shown = [
        {
            "name": run.name,
            "data": run.data,
            "finding": finding(run.data),
            "prefix": prefix,
            "sections": sections,
            "settings": run_settings(run.data),
        }
        for run, prefix, sections in zip(runs, prefixes, bodies, strict=True)
    ]
    page = render(
        "page.html",
        runs=shown,
        overview=overview,
        compared=which_is_better(paired),
        study=study and {"name": study.name, "address": address(study.folder, home)},
        examples=pack_examples(runs, paired),
        example_terms=_example_terms(runs),
    )
    about = [saving.of_runs({run.name: run.data for run in runs}).about]
    about += [f"{f'Run {run.name}. ' if overview else ''}{saving.of_run(run.data).about}" for run in runs]
    _write(Path(path), page, extras, list(zip([overview, *bodies], about, strict=True)))
    return runs, paired


def _write(path: Path, page: str, extras: Extras | None, parts: Sequence[Part]) -> None:
    files = [(path, page.encode()), *(extras.files(parts) if extras else ())]
    write_outputs({target: [content] for target, content in files})


def _example_terms(runs: Sequence[Run]) -> Terms:
    passes = (each for run in runs for row in run.responses.values() for each in row.values())
    categories = {response.category for responses in passes for response in responses if response.category}
    return used_in(" ".join(categories), [x for run in runs for x in explanations(run.data)["examples"]])


def _overview(runs: Sequence[Run], paired: Sequence[Pairing]) -> list[Section]:
    terms = comparison_explanations([run.data for run in runs])
    figure = saving.of_runs({run.name: run.data for run in runs}).figure
    bests = [x for p in paired if p.best for x in ((p.run, p.best.condition), (p.against, p.best.against))]
    return filled(
        Section(
            "Side by side",
            list(map(figure, charts.accuracy_chart(runs, bests))),
            [side_by_side(runs)],
            terms["scores"],
            notes=comparison_notes(runs),
        ),
        Section("Paired differences", tables=difference_tables(paired), terms=terms["differences"]),
        Section("Number of demonstrations", list(map(figure, shot_charts.run_charts(runs)))),
    )


def _sections(run: Run, runs: Sequence[Run], prefix: str) -> list[Section]:
    """Return the sections of one of the page's `runs`. `prefix` opens the short names of its charts."""
    data, terms = run.data, explanations(run.data)
    mistakes = errors.mistake_table(data, numbered_examples(run, runs))
    masks, vectors, source = data.masks, data.vectors, saving.of_run(data, prefix)

    def named(some: Iterable[Chart]) -> list[saving.Figure]:
        return list(map(source.figure, some))

    return filled(
        Section(
            metric_name(data, capital=True),
            named(charts.accuracy_chart([run])),
            tables.accuracy_table(data),
            terms["accuracy"],
            tables.facts(data),
            tables.notes(data),
        ),
        Section("Readings", named(charts.reading_chart(data)), tables.reading_table(data), terms["readings"]),
        Section("Copying the demonstrations", tables=tables.vote_table(data.main_rows), terms=terms["vote"]),
        Section("The spread", named(charts.spread_chart(data)), tables.spread_table(data), terms["spread"]),
        Section(
            "The errors",
            named(confusion_chart(data)),
            errors.label_tables(data) + mistakes + errors.macro_f1_table(data),
            errors.TERMS,
            notes=errors.never_predicted(data),
        ),
        Section(
            "Predictions",
            named(coverage_chart(data)),
            predictions.coverage_table(data) + predictions.held_out_table(data),
            predictions.TERMS,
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
            named(
                vector_charts.layer_chart(vectors)
                + vector_charts.head_charts(vectors)
                + vector_charts.mixing_charts(vectors)
            ),
            terms=terms["vector"],
        ),
        Section("Number of demonstrations", named(shot_charts.run_charts([run]))),
        Section("By group", tables=list(tables.group_tables(data))),
    )
