"""A chart as a file of its own: with a caption, and a name that no other run's chart has."""

import json
import textwrap
from collections import Counter
from dataclasses import dataclass, field, replace
from pathlib import Path

from icl_engine.report.charts.canvas import Chart, slug
from icl_engine.report.figures import counted, printable
from icl_engine.results.folder import short_digest
from icl_engine.results.run import RunResults
from icl_engine.results.study import StudyResults

_LETTER = 5.2  # the average width in points of a caption's letters, with room to spare


@dataclass(frozen=True)
class Figure:
    chart: Chart
    file: str
    caption: list[str]  # its lines

    def file_names(self, suffix: str) -> list[str]:
        """Return the names to save the chart under: its own, and the short one that a script can know beforehand."""
        return [self.file.removesuffix(".svg") + suffix, self.chart.name + suffix]


@dataclass
class Source:
    """The run, the runs or the study that some charts show, as their files and captions name it."""

    file_prefix: str
    about: str
    prefix: str = ""  # opens the charts' short names
    _names: Counter[str] = field(default_factory=Counter)

    def figure(self, chart: Chart) -> Figure:
        self._names[chart.name] += 1  # two names may differ only in what a file's name cannot hold
        name = chart.name if self._names[chart.name] == 1 else f"{chart.name}--{self._names[chart.name]}"
        caption = textwrap.wrap(printable(f"{chart.title} {self.about}"), int(chart.wide.width / _LETTER))
        return Figure(replace(chart, name=self.prefix + name), f"{self.file_prefix}-{name}.svg", caption)


def of_run(data: RunResults, prefix: str = "") -> Source:
    how = data.method or "decompose"
    examples = counted(data.model_rows[0].n + data.model_rows[0].missing, "test example")
    file_prefix = _file_prefix([data.task.name, Path(data.model).name, how], data)
    return Source(file_prefix, f"Task {data.task.name}, {examples}; model {data.model_label}; {how}.", prefix)


def of_runs(runs: dict[str, RunResults]) -> Source:
    each = "; ".join(f"{name}: {data.task.name}, {data.model_label}" for name, data in runs.items())
    return Source(_file_prefix(["comparison"], *runs.values()), f"Runs {each}.")


def of_study(data: StudyResults) -> Source:
    models = ", ".join(dict.fromkeys(row.model for row in data.main_rows))
    return Source(_file_prefix([data.name or "study"], data), f"Study {data.name}, on {models}.")


def _file_prefix(words: list[str], *results: RunResults | StudyResults) -> str:
    digest = short_digest(*(json.dumps(data.as_json(), sort_keys=True) for data in results))
    return "-".join([*(slug(word).encode()[:30].decode(errors="ignore") for word in words), digest])
