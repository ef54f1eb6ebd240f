"""A part of a page."""

from collections.abc import Sequence
from dataclasses import dataclass

from icl_engine.report.charts.saving import Figure
from icl_engine.report.explanations import Terms
from icl_engine.report.tables.run import Table


@dataclass(frozen=True)
class Section:
    title: str
    figures: Sequence[Figure] = ()
    tables: Sequence[Table] = ()
    terms: Terms = ()
    facts: Terms = ()
    notes: Sequence[str] = ()
    folded: Sequence[Table] = ()  # shown on request


def filled(*sections: Section) -> list[Section]:
    return [section for section in sections if section.figures or section.tables or section.notes]
