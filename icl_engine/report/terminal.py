"""Results as text for a terminal, a pipe or `repr`."""

import io
import shutil
from collections.abc import Sequence

from rich import box
from rich.cells import cell_len
from rich.console import Console, RenderableType
from rich.table import Column
from rich.table import Table as RichTable
from rich.text import Text

from icl_engine.report.figures import printable
from icl_engine.report.findings.differences import (
    Pairing,
    comparison_notes,
    difference_tables,
    which_is_better,
)
from icl_engine.report.findings.run import finding
from icl_engine.report.findings.study import study_finding
from icl_engine.report.runs import Run
from icl_engine.report.tables import errors, predictions
from icl_engine.report.tables import study as study_tables
from icl_engine.report.tables.run import (
    Table,
    accuracy_table,
    facts,
    notes,
    summary_tables,
)
from icl_engine.results.folder import AnyResults
from icl_engine.results.study import DryRun, StudyResults

WIDTH, WIDEST = 80, 110
_LEAST_FOR_NAMES, _SHORT_HEADING, _GAP = 9, 11, 2
_TASKS_ACROSS = 4  # as many as fit 80 columns


def results_text(data: AnyResults | DryRun, width: int = WIDTH) -> str:
    if isinstance(data, StudyResults | DryRun):
        return _study_text(data)
    listed = RichTable.grid(Column(overflow="fold"), Column(overflow="fold"), padding=(0, _GAP))
    for fact in facts(data):
        listed.add_row(*map(_literal, fact))
    blocks = [
        _render(_literal(" ".join(finding(data))), width),
        *(table_text(table, width) for table in summary_tables(data)),
        *(table_text(table, width) for table in errors.label_tables(data, brief=True)),
        *(table_text(table, width) for table in errors.mistake_table(data)),
        *(table_text(table, width) for table in predictions.coverage_table(data)),
        _render(listed, width),
        *(_render(_literal(note), width) for note in errors.never_predicted(data) + notes(data)),
    ]
    return "\n\n".join(blocks)


def _study_text(data: StudyResults | DryRun) -> str:
    """Write a study's results. Of the tables by task, the terminal gets the first measure's and the page all."""
    if isinstance(data, DryRun):
        said, shown = [], list(study_tables.count_tables(data))
    else:
        headline, paragraphs = study_finding(data)
        said = [_render(_literal(text), WIDTH) for text in (headline, *map(" ".join, paragraphs))]
        shown = [
            *study_tables.rivalry_tables(data),
            *study_tables.summary_tables(data),
            *study_tables.paper_tables(data, _TASKS_ACROSS),
        ]
        shown += study_tables.task_tables(data, study_tables.measures(data)[0], _TASKS_ACROSS)
        shown += study_tables.ending_tables(data, _TASKS_ACROSS)
    opening = printable(": ".join(filter(None, (data.name, data.about))))
    closing = "\n".join(map(printable, study_tables.notes(data)))
    return "\n\n".join([opening, *said, *map(table_text, shown), closing]).rstrip()


def print_results(data: AnyResults | DryRun) -> None:
    print(results_text(data, _terminal_width()))


def print_comparison(runs: Sequence[Run], paired: Sequence[Pairing]) -> None:
    width = _terminal_width()
    blocks = [_render(_literal(sentence), width) for sentence in which_is_better(paired)]
    for run in runs:
        blocks.append(_render(_literal(f"{run.name}: {finding(run.data)[0]}"), width))
        blocks += [table_text(table, width) for table in accuracy_table(run.data)]
    blocks += [table_text(table, width) for table in difference_tables(paired)]
    blocks += [_render(_literal(note), width) for note in comparison_notes(runs)]
    print("\n\n".join(blocks))


def _terminal_width() -> int:
    return max(WIDTH, min(shutil.get_terminal_size().columns, WIDEST))


def table_text(table: Table, width: int = WIDTH) -> str:
    """Draw a table. Names and headings wrap. Figures never do: the table outgrows `width` first."""
    widths = [
        max(map(cell_len, [*_unbroken(heading), *(row[index] for row in table.rows)]))
        for index, heading in enumerate(table.headings)
    ][1:]
    drawn = RichTable(
        Column(_literal(table.headings[0]), overflow="fold"),
        *(
            Column(_literal(heading), justify="right", width=least)
            for heading, least in zip(table.headings[1:], widths, strict=True)
        ),
        box=box.Box("    \n    \n -- \n    \n    \n    \n    \n    \n", ascii=True),
        show_edge=False,
        pad_edge=False,
        padding=(0, 0, 0, _GAP - 1),
    )
    for row in table.rows:
        drawn.add_row(*map(_literal, row))
    needed = _LEAST_FOR_NAMES + sum(widths) + _GAP * len(widths)
    return _render(_literal(table.title), width) + "\n" + _render(drawn, max(width, needed))


def _unbroken(heading: str) -> list[str]:
    return [heading] if len(heading) <= _SHORT_HEADING else heading.split()


def _literal(text: str) -> Text:
    return Text(printable(text))


def _render(content: RenderableType, width: int) -> str:
    output = io.StringIO()
    Console(file=output, width=width, height=1, color_system=None, force_jupyter=False).print(content)
    return "\n".join(line.rstrip() for line in output.getvalue().splitlines())
