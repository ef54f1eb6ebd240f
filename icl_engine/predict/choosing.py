"""One condition of a finished run, made ready for new texts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any

from icl_engine.arguments import suggestion
from icl_engine.choices import DEFAULT_ENCODER, DEMOS, READINGS
from icl_engine.errors import ArgumentError, StorageError
from icl_engine.evaluation.judging import MASKED
from icl_engine.evaluation.recipes import patches_in, recovered_recipe
from icl_engine.execution.session import Intervention
from icl_engine.results.folder import AnyResults
from icl_engine.results.recipe import Recipe, Way
from icl_engine.results.run import AmplifyResults, DecomposeRow, Response, Row, RunResults, named
from icl_engine.results.study import StudyResults
from icl_engine.runtime.interventions.mask import Mask
from icl_engine.tasks.demonstrations.plan import DemonstrationPlan
from icl_engine.tasks.demonstrations.retrieval import Retriever
from icl_engine.tasks.prompts import Messages
from icl_engine.tasks.task import Example, Task, category_of
from icl_engine.tasks.wording import Wording

_RUN_AGAIN = "the run is from before release 0.5, and lacks its training rows: run its command again"


@dataclass(frozen=True)
class Chosen:
    record: RunResults
    recipe: Recipe
    row: Row  # the condition, in the reading that was named
    masks: Mapping[str, Mask]  # the run's, by category or by name
    is_recovered: bool = False
    encoder_device: str = "auto"

    @property
    def way(self) -> Way:
        return self.recipe.ways[self.row.condition]

    @property
    def placement(self) -> str:
        return self.way.placement or self.record.placement or "system"

    @property
    def uses_embeddings(self) -> bool:
        """In place of a language model."""
        return self.row.condition == "embeddings"

    @property
    def needs_encoder(self) -> bool:
        return self.uses_embeddings or self.way.retrieves_by_embedding

    @cached_property
    def interventions(self) -> Mapping[str, Intervention]:
        """By category. The random control has those that it imitates."""
        if isinstance(self.record, AmplifyResults):
            return (patches_in(self.recipe) or self.masks) if self.row.condition in MASKED else {}
        return dict.fromkeys(self.recipe.categories, self.masks[self.way.mask]) if self.way.mask else {}

    @cached_property
    def task(self) -> Task:
        """Its training rows are all that the recipe holds."""
        stored = self.recipe.task
        given: dict[str, Any] = {
            x.name: getattr(stored, x.name) for x in fields(Task) if hasattr(stored, x.name)
        }
        given |= {name: tuple(value) for name, value in given.items() if isinstance(value, list)}
        rows = tuple(Example(x.text, tuple(x.answers), x.group) for x in self.recipe.rows)
        return Task(train=rows, test=(), **given)

    @cached_property
    def wording(self) -> Wording:
        """Its task is what the model is asked, and has a label in the place of each of `task`'s."""
        return Wording(self.task, self.way.template, self.way.label_words)

    @cached_property
    def retriever(self) -> Retriever:
        encoder = self.record.config.get("encoder", DEFAULT_ENCODER)
        return Retriever(encoder, self.encoder_device, caches_queries=False, signature=self.recipe.encoder)

    def examples(self, rows: Sequence[int]) -> tuple[Example, ...]:
        return tuple(self.task.train[row] for row in rows)

    def query(self, text: str, group: str | None, place: str = "") -> Example:
        """White space around a text is no part of it, as in a task's tables."""
        if not isinstance(text, str):
            raise ArgumentError(f"a text is a string, not a {type(text).__name__}")
        categories = self.recipe.categories
        query = Example(text.strip(), (), group or "", place=place)
        if len(categories) == 1 and (group is None or not categories[0]):
            return replace(query, group=categories[0])
        if category_of(self.task, query) not in categories:
            known = list(dict.fromkeys([*categories, *self.task.categories]))
            fault = (
                f"the run has no group {group!r}"
                if group
                else "the run's task has groups, so a text needs one"
            )
            raise ArgumentError(f"{place + ': ' if place else ''}{fault}; {suggestion(group or '', known)}")
        return query

    def prompts(self, queries: Sequence[Example]) -> list[Messages | str]:
        task, way = self.task, self.way
        if self.uses_embeddings:
            raise ArgumentError("embeddings uses no language model, so it has no prompt")
        if way.shots:
            pool = replace(task, train=self.examples(way.pool))
            plan = DemonstrationPlan.choose(pool, queries, way.shots, 0, way.choice, self.retriever)
        else:
            shown = [self.examples(way.shown.get(category_of(task, query), ())) for query in queries]
            plan = DemonstrationPlan(task, queries, shown)
        return list(plan.worded(self.wording).prompts(self.placement, way.lists_labels))


def choose(
    record: AnyResults,
    recipe: Recipe | None,
    responses: Sequence[Response],
    masks: Mapping[str, Mask],
    name: str | None,
) -> Chosen:
    """By default the mask, or else the condition that scored highest."""
    if isinstance(record, StudyResults):
        raise ArgumentError("this is a study: name one of the run folders inside it")
    is_recovered = recipe is None
    if recipe is None and isinstance(record, AmplifyResults):
        recipe = recovered_recipe(record, responses)
    if recipe is None:
        raise StorageError(_RUN_AGAIN)
    usable = {row.name: row for row in record.every_row if row.condition in recipe.ways}
    if is_recovered:
        usable = {name: row for name, row in usable.items() if row.reading != "calibrated"}
    for row in list(usable.values()):  # any condition can be ranked, and a bare name is
        usable.setdefault(row.condition, row.model_copy(update={"reading": "free"}))
    if name is None:
        name = _default(record, usable)
    found = [usable[name]] if name in usable else [x for x in usable.values() if _has_setting(x, name)]
    if len({row.condition for row in found}) != 1:
        raise ArgumentError(_refusal(record, name, list(usable), is_recovered))
    return Chosen(record, recipe, usable[name if name in usable else found[0].condition], masks, is_recovered)


def _has_setting(row: Row, name: str) -> bool:
    """`icl` or `retrieval` will do for `icl retrieval 5-shot`, if no other condition has that word."""
    return bool(name) and f" {name} " in f" {row.condition} "


def _default(record: RunResults, usable: Mapping[str, Row]) -> str:
    if isinstance(record, AmplifyResults):
        return "amplified"
    asked: list[Row] = [row for row in record.results if row.name in usable]
    asked = asked or list(usable.values())
    if not asked:
        raise ArgumentError("no condition of the run can answer a new text")
    return max(asked, key=lambda row: row.accuracy or 0).name


def _refusal(record: RunResults, name: str, usable: Sequence[str], is_recovered: bool) -> str:
    row = next((x for x in record.every_row if name in (named(x.condition, r) for r in READINGS)), None)
    if row and (row.is_probe or row.condition == "majority"):
        return f"{row.condition} reads the test rows' gold labels, which new texts lack"
    if row and is_recovered:
        return f"for {name}, {_RUN_AGAIN}"
    if isinstance(row, DecomposeRow) and row.demos not in (None, *DEMOS):
        return f"{row.condition} has its demonstrations from a function, which a run does not store"
    if row and row.condition not in usable:
        return f"{row.condition} has rewrites only of the demonstrations that its test rows retrieved"
    return f"the run has no single condition {name!r}; choose from: {'; '.join(usable)}"
