"""The page of a run."""

import json
from collections.abc import Sequence
from pathlib import Path

from icl_engine.files import PathLike, write_file
from icl_engine.report.frames import notebook_html


def write_report(folders: Sequence[PathLike], path: PathLike) -> None:
    results = [json.loads((Path(folder) / "results.json").read_bytes()) for folder in folders]
    if results[0]["kind"] == "study":
        from icl_engine.report.study import write_study_report

        return write_study_report(Path(folders[0]), Path(path))
    write_file(path, '<!doctype html><meta charset="utf-8">' + "".join(map(notebook_html, results)))
