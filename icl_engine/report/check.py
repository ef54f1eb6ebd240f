"""The results of `icl-engine check` for a terminal."""

import textwrap

from icl_engine.report.figures import ABSENT, printable
from icl_engine.report.tables.run import Table
from icl_engine.report.terminal import WIDTH, table_text
from icl_engine.results.check import CheckResults, Compared, KernelRow

_HEADINGS = ("Outcome", "Error", "Allowed")


def check_text(data: CheckResults) -> str:
    opening = [
        f"{data.model} on {data.device}, {data.backend}, {data.dtype}",
        data.machine,
        ", ".join(f"{name} {version}" for name, version in data.versions.items()),
    ]
    layers = (
        ""
        if data.layers_compared == data.layers
        else f"'s first {data.layers_compared} of {data.layers} layers"
    )
    took = "" if data.check_seconds is None else f" (compared in {data.check_seconds:.1f} s)"
    tables = [
        Table(
            f"Each kernel, beside plain PyTorch{took}",
            ("Kernel", *_HEADINGS, "Time (ms)", "Speed-up"),
            [_cells(row) + _speed(row) for row in data.kernels],
        ),
        Table(
            f"The model{layers}, beside the reference in float32",
            ("Output", *_HEADINGS),
            list(map(_cells, data.outputs)),
        ),
    ]
    failed = [row for row in (*data.kernels, *data.outputs) if row.is_wrong]
    closing = [
        *(f"{row.name}: {row.cause}." for row in (*data.kernels, *data.outputs) if row.cause),
        *data.notes,
        f"Not right: {', '.join(row.name for row in failed)}. Attach the output of --json to a bug report."
        if failed
        else "Everything that was compared agrees.",
    ]
    return "\n\n".join([_lines(opening), *(table_text(x) for x in tables if x.rows), _lines(closing)])


def _lines(texts: list[str]) -> str:
    return "\n".join(textwrap.fill(printable(text), WIDTH, break_on_hyphens=False) for text in texts)


def _cells(row: Compared) -> list[str]:
    return [row.name, row.outcome, *(ABSENT if x is None else f"{x:.1e}" for x in (row.error, row.tolerance))]


def _speed(row: KernelRow) -> list[str]:
    if not (row.seconds and row.reference_seconds):
        return [ABSENT, ABSENT]
    return [f"{row.seconds * 1000:,.3f}", f"{row.reference_seconds / row.seconds:.1f}"]
