"""Gathers the folders of finished mask studies into one table: a row for each model, task and condition."""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean
from typing import Any

import pandas as pd

from icl_engine.results.row import row_name

KEYS = ["model", "task", "condition", "seeds"]
MEASURES = ["accuracy", "gain", "label_space", "format", "discrimination"]
RUN_MEASURES = ["majority", "prompt_tokens_saved"]


def baseline_columns(versus: dict[str, Any] | None) -> dict[str, Any]:
    if not versus:
        return {}
    low, high = versus["gain_interval"]
    return {
        "strongest_baseline": row_name(versus["condition"], versus["reading"]),
        "versus_baseline": versus["gain"],
        "versus_baseline_low": low,
        "versus_baseline_high": high,
    }


def control_columns(gain: dict[str, Any] | None) -> dict[str, Any]:
    names = ("versus_random", "versus_random_low", "versus_random_high")
    return dict(zip(names, [gain["gain"], *gain["gain_interval"]], strict=True)) if gain else {}


def rows_of(folder: Path) -> Iterator[dict[str, Any]]:
    study = json.loads((folder / "results.json").read_bytes())
    for row in study["results"]:
        runs = [
            json.loads((folder / run["folder"] / "results.json").read_bytes())
            for run in study["runs"]
            if (run["model"], run["task"]) == (row["model"], row["task"])
        ]
        yield (
            {key: row[key] for key in KEYS + MEASURES}
            | {"seeds": len(row["seeds"])}
            | dict(zip(("gain_low", "gain_high"), row["gain_interval"], strict=True))
            | {key: fmean(run[key] for run in runs) for key in RUN_MEASURES}
            | {name: reading["accuracy"] for name, reading in (row.get("readings") or {}).items()}
            | control_columns(row.get("versus_random"))
            | baseline_columns(row.get("versus_baseline"))
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", type=Path, nargs="+", metavar="FOLDER")
    parser.add_argument("--save", type=Path, metavar="FILE", required=True)
    args = parser.parse_args()
    table = pd.DataFrame(row for folder in args.folders for row in rows_of(folder))
    table.round(4).drop_duplicates().to_csv(args.save, index=False)


if __name__ == "__main__":
    main()
