"""What the pages of runs and of studies share: their sections, and the list of settings."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import chain
from typing import Any

from icl_engine.credentials import without_credentials
from icl_engine.report.charts.canvas import slug
from icl_engine.report.charts.saving import Figure
from icl_engine.report.explanations import Terms
from icl_engine.report.figures import span
from icl_engine.report.tables.run import Table
from icl_engine.results.run import RunResults
from icl_engine.results.study import StudyResults


@dataclass(frozen=True)
class Section:
    title: str
    figures: Sequence[Figure] = ()
    tables: Sequence[Table] = ()
    terms: Terms = ()
    facts: Terms = ()
    notes: Sequence[str] = ()
    folded: Sequence[Table] = ()  # shown on request

    @property
    def anchor(self) -> str:
        """The name by which a link leads to the section."""
        return slug(self.title)

    @property
    def text(self) -> str:
        """All the words that the section shows, but for its terms."""
        tables = [*self.tables, *self.folded]
        cells = (chain([table.title], table.headings, *table.rows) for table in tables)
        charts = ([each.chart.title, each.chart.wide.text] for each in self.figures)
        return "\n".join(chain([self.title], *cells, *charts, *self.facts, self.notes))


def filled(*sections: Section) -> list[Section]:
    """Return the sections that have something to show, each with only those of its terms that it shows."""
    return [
        replace(section, terms=used_in(section.text, section.terms))
        for section in sections
        if section.figures or section.tables or section.notes
    ]


def used_in(text: str, terms: Terms) -> Terms:
    """Return the terms that stand in a text as whole words or plurals. A term may be several names, with commas."""

    def is_used(term: str) -> bool:
        names = "|".join(map(re.escape, re.sub(r" \(.*\)$", "", term).split(", ")))
        return bool(re.search(rf"(?<![\w-])({names})s?(?![\w-])", text, re.IGNORECASE))

    return [(term, meaning) for term, meaning in dict.fromkeys(terms) if is_used(term)]


def run_settings(data: RunResults) -> Terms:
    first, config = data.model_rows[0], dict(data.config)
    config["test"] = _rows([first.n + first.missing], config.get("test"))
    if data.is_amplify:
        config["train"] = _rows([x.train_rows for x in data.masks or data.vectors], config.get("train"))
    else:
        config["train"] = _at_most(config.get("train"))
    if inputs := data.inputs:  # but not its paths, since a page is made to be shared
        config |= {"device": inputs.device, "processor": inputs.processor}
        config["encoder_commit"] = inputs.encoder and inputs.encoder.origin.commit
        config["data_digests"] = asdict(inputs.data.digests)
    return list(
        _lines({"instruction": data.task.instruction, "labels": data.task.labels} | config | data.versions)
    )


def study_settings(data: StudyResults) -> Terms:
    config = dict(data.config)
    for experiment in ("amplify", "decompose"):
        counts = [row.n + row.missing for row in data.main_rows if row.experiment == experiment]
        if counts and (section := config.get(experiment)):
            rows = {"test": _rows(counts, section.get("test")), "train": _at_most(section.get("train"))}
            config[experiment] = section | rows
    return list(_lines(config | data.versions))


def _rows(counts: list[int], asked: object) -> str:
    """Say how many rows were used. The option `asked` is only an upper limit."""
    used = f"{span(counts)} {'row' if max(counts) == 1 else 'rows'}"
    return (
        f"{used} (at most {asked:,} were asked for)"
        if isinstance(asked, int) and asked > min(counts)
        else used
    )


def _at_most(asked: object) -> str:
    return f"at most {asked:,} rows" if isinstance(asked, int) else str(asked or "all rows")


def _lines(settings: Mapping[str, Any], within: str = "") -> Iterator[tuple[str, str]]:
    for key, value in settings.items():
        name = f"{within} · {key}" if within else key
        if key == "extra_body":  # releases before 0.9 saved it whole
            value = without_credentials(value)
        if isinstance(value, dict):
            yield from _lines(value, name)
        elif isinstance(value, list) and any(isinstance(item, dict | list) for item in value):
            yield from _lines({str(number): item for number, item in enumerate(value, 1)}, name)
        elif isinstance(value, list) and value:
            yield name, ", ".join(map(_text, value))
        elif value not in (None, [], ""):
            yield name, _text(value)


def _text(value: object) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    return str(value)
