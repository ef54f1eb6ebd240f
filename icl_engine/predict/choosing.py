"""One condition of a finished run, made ready for new texts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import cast

from icl_engine.arguments import suggestion
from icl_engine.choices import DEFAULT_ENCODER, DEMOS, READINGS
from icl_engine.errors import ArgumentError, StorageError
from icl_engine.evaluation.baselines import Embeddings
from icl_engine.evaluation.combined import Combined
from icl_engine.evaluation.condition import Condition
from icl_engine.evaluation.recipes import load_condition, patches_in
from icl_engine.execution.session import Intervention
from icl_engine.results.recipe import Recipe
from icl_engine.results.responses import Response
from icl_engine.results.row import WITH_INTERVENTION, Row, row_name
from icl_engine.results.run import RunResults
from icl_engine.results.upgrade import recovered_recipe
from icl_engine.runtime.interventions.mask import Mask
from icl_engine.runtime.sampling import Decoding
from icl_engine.scoring.confidence import Calibration
from icl_engine.scoring.limits import USUAL_LIMIT
from icl_engine.tasks.demonstrations.retrieval import Retriever
from icl_engine.tasks.parts import Turn
from icl_engine.tasks.prompts import Messages, join_turns
from icl_engine.tasks.task import Example, Task, category_of

_RUN_AGAIN = "the run is from before release 0.5, and lacks its training rows: run its command again"


@dataclass(frozen=True)
class Chosen:
    """The row of a finished run that was chosen for new texts."""

    record: RunResults
    recipe: Recipe
    row: Row
    masks: Mapping[str, Mask]  # the run's, by category or by name
    is_recovered: bool = False  # whether the folder had no recipe
    encoder_device: str = "auto"

    @cached_property
    def condition(self) -> Condition:
        """The row's condition, which writes greedily. The random control has the interventions that it imitates."""
        record, recipe = self.record, self.recipe
        condition = load_condition(recipe, self.row.condition, record.placement or "system", self.retriever)
        interventions: Mapping[str, Intervention] = {}
        if condition.mask_name:
            interventions = dict.fromkeys(recipe.categories, self.masks[condition.mask_name])
        elif condition.name in WITH_INTERVENTION:
            interventions = patches_in(recipe) or self.masks
        stops = (recipe.end_of_answer,) if record.is_amplify and condition.format.stops else ()
        decoding = Decoding(record.max_new_tokens or USUAL_LIMIT, stop=stops)
        return replace(condition, interventions=interventions, decoding=decoding)

    @property
    def task(self) -> Task:
        """The task in its own label words. Its training rows are all that the recipe holds."""
        return self.condition.format.wording.original

    @property
    def needs_encoder(self) -> bool:
        classifies = isinstance(self.condition, Embeddings | Combined)
        return classifies or self.recipe.ways[self.row.condition].retrieves_by_embedding

    @property
    def stored_calibration(self) -> Calibration | None:
        """The calibration that the run made for this row. A row predicts alike under its free and its ranked name."""
        return self.recipe.calibrations.get(self.row.name.removesuffix(", ranked"))

    @cached_property
    def classifier(self) -> Embeddings | None:
        """The run's `embeddings`, whose rows tell how familiar a text is."""
        if "embeddings" not in self.recipe.ways:
            return None
        return cast(Embeddings, load_condition(self.recipe, "embeddings", "plain", self.retriever))

    @cached_property
    def retriever(self) -> Retriever:
        encoder = self.record.config.get("encoder", DEFAULT_ENCODER)
        return Retriever(encoder, self.encoder_device, caches_queries=False, signature=self.recipe.encoder)

    def prompt(self, text: str, group: str | None) -> Messages | str:
        return join_turns(self.condition.task, self.turns(text, group))

    def turns(self, text: str, group: str | None) -> list[Turn]:
        """Return the prompt for a text, in the pieces that it is joined from."""
        if self.row.reading == "channel":
            raise ArgumentError(
                f"{self.row.name} has a prompt for each label, and none that ends in the text: "
                f"name {self.row.condition} for the prompt of the other readings"
            )
        return next(self.condition.turns([self.query(text, group)]))

    def query(self, text: str, group: str | None, place: str = "") -> Example:
        """Make an example of a new text. White space around the text is no part of it, as in a task's tables."""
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


def choose(
    record: RunResults,
    recipe: Recipe | None,
    responses: Sequence[Response],
    masks: Mapping[str, Mask],
    name: str | None,
) -> Chosen:
    """Find the row with the given name: by default the one that did best, after `amplify` on held-out training rows."""
    is_recovered = recipe is None
    if (recipe := recipe or recovered_recipe(record, responses)) is None:
        raise StorageError(_RUN_AGAIN)
    usable = {row.name: row for row in record.rows if row.condition in recipe.ways}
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
    """Whether `name` is a part of the row's name, as `retrieval` is of `icl retrieval 5-shot`."""
    return bool(name) and f" {name} " in f" {row.condition} "


def _default(record: RunResults, usable: Mapping[str, Row]) -> str:
    if record.is_amplify:
        return record.best_row.name
    asked = [usable[name] for name in record.asked if name in usable] or list(usable.values())
    if not asked:
        raise ArgumentError("no condition of the run can answer a new text")
    return max(asked, key=lambda row: row.accuracy or 0).name


def _refusal(record: RunResults, name: str, usable: Sequence[str], is_recovered: bool) -> str:
    row = next((x for x in record.rows if name in (row_name(x.condition, r) for r in READINGS)), None)
    if row and (row.uses_gold_label or row.condition == "majority"):
        return f"{row.condition} reads the test rows' gold labels, which new texts lack"
    if row and is_recovered:
        return f"for {name}, {_RUN_AGAIN}"
    if row and row.demos not in (None, *DEMOS):
        return f"{row.condition} has its demonstrations from a function, which a run does not store"
    if row and row.condition not in usable:
        return f"{row.condition} has rewrites only of the demonstrations that its test rows retrieved"
    return f"the run has no single condition {name!r}; choose from: {'; '.join(usable)}"
