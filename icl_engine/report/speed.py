"""A benchmark's results for a terminal."""

from typing import Any

from icl_engine.report.figures import ABSENT, printable
from icl_engine.report.tables.run import Table
from icl_engine.report.terminal import table_text

_HEADINGS = (
    "Workload",
    "n",
    "Examples a second",
    "Tokens a second",
    "Peak memory (peer's)",
    "Of matrix rate",
    "Speed-up (range)",
)


def print_speed(data: dict[str, Any]) -> None:
    blocks = [
        printable(f"{data['model']} on {data['task']}, {data['backend']}, {data['dtype']}"),
        data["machine"],
    ]
    for peer in dict.fromkeys(row["peer"] for row in data["results"]):
        rows = [_cells(row) for row in data["results"] if row["peer"] == peer]
        blocks += ["", table_text(Table(f"Beside {peer}. Memory is in GB.", _HEADINGS, rows))]
    rates = sorted(row["matrix_rate"] / 1e9 for row in data["results"])
    ties = sum(row["near_ties"] for row in data["results"])
    blocks += ["", f"The best matrix rate was {rates[0]:,.0f} to {rates[-1]:,.0f} GFLOP/s."]
    blocks.append(
        f"The outputs agree, but for {ties} responses that part at a near tie."
        if ties
        else "The outputs agree."
    )
    print("\n".join(blocks))


def _cells(row: dict[str, Any]) -> list[str]:
    ours, theirs = (
        f"{row[key] / 1e9:.2f}" if row[key] else ABSENT for key in ("peak_bytes", "peer_peak_bytes")
    )
    return [
        row["workload"],
        f"{row['examples']:,}",
        f"{row['examples_per_second']:,.1f}",
        f"{row['tokens_per_second']:,.0f}",
        f"{ours} ({theirs})",
        f"{row['matrix_share']:.0%}",
        "{:.1f} ({:.1f}-{:.1f})".format(row["ratio"], *row["ratio_range"]),
    ]
