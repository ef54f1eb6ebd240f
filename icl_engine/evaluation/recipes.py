"""Writing down a run's recipe."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch

from icl_engine.evaluation.same_model import signature_of
from icl_engine.execution.local.session import EngineSession
from icl_engine.execution.remote.session import RemoteSession
from icl_engine.execution.session import Session
from icl_engine.results.recipe import RECIPE_VERSION, Recipe, StoredExample, StoredVector, Way, WholeTask
from icl_engine.results.run import AmplifyResults, Response
from icl_engine.runtime.interventions.patches import Patch
from icl_engine.scoring.confidence import LEAST_HELD_OUT, MOST_HELD_OUT
from icl_engine.tasks.demonstrations.plan import DemonstrationPlan
from icl_engine.tasks.demonstrations.retrieval import Retriever
from icl_engine.tasks.sampling import shuffled
from icl_engine.tasks.task import Example, Task, category_of, end_of_answer, text_key
from icl_engine.tasks.wording import Wording


@dataclass(frozen=True)
class Ingredients:
    """A `Way`, with the examples themselves."""

    lists_labels: bool = False
    shown: Mapping[str, Sequence[Example]] = field(default_factory=dict)
    pool: Sequence[Example] = ()
    shots: int = 0
    fitted: Sequence[Example] = ()
    offsets: Mapping[str, list[float]] | None = None
    choice: str = "retrieval"
    placement: str | None = None
    wording: Wording | None = None
    mask: str | None = None

    @property
    def demonstrations(self) -> list[Example]:
        return [example for shown in self.shown.values() for example in shown]


def strangers(task: Task, test: Sequence[Example]) -> list[Example]:
    """A query for each category that is tested, with a text that no training row has."""
    return list({category_of(task, x): replace(x, text="\0") for x in test}.values())


def shown_by_category(plan: DemonstrationPlan) -> dict[str, Sequence[Example]]:
    return {
        category_of(plan.task, query): shown for query, shown in zip(plan.queries, plan.shown, strict=True)
    }


def stored_vector(patch: Patch, fingerprint: str) -> StoredVector:
    stored = {"layer": patch.layer, "mode": patch.mode, "vector": patch.vector.tolist()}
    return StoredVector.model_validate(stored | {"fingerprint": fingerprint})


def patches_in(recipe: Recipe | None) -> dict[str, Patch]:
    """By category."""
    stored = recipe.vectors if recipe else {}
    return {name: Patch(x.layer, torch.tensor(x.vector), mode=x.mode) for name, x in stored.items()}


def write_recipe(
    session: Session,
    task: Task,
    pool: Sequence[Example],
    test: Sequence[Example],
    conditions: Mapping[str, Ingredients],
    seed: int,
    retriever: Retriever,
) -> Recipe:
    """`pool` holds the training rows that may calibrate confidence."""
    numbers: dict[Example, int] = {}

    def numbered(examples: Iterable[Example]) -> list[int]:
        return [numbers.setdefault(example, len(numbers)) for example in examples]

    ways = {
        name: Way(
            lists_labels=each.lists_labels,
            shown={category: numbered(shown) for category, shown in each.shown.items()},
            pool=numbered(each.pool),
            shots=each.shots,
            fitted=numbered(each.fitted),
            offsets=None if each.offsets is None else dict(each.offsets),
            choice=each.choice,
            placement=each.placement,
            template=each.wording.template.text if each.wording and each.wording.template else None,
            label_words=list(each.wording.words) if each.wording and each.wording.is_relabelled else None,
            mask=each.mask,
        )
        for name, each in conditions.items()
    }
    categories = sorted({category_of(task, example) for example in test})
    held_out = numbered(_held_out(replace(task, train=tuple(pool)), categories, conditions.values(), seed))
    folder = Path(session.name).expanduser()
    embeds = "embeddings" in ways or any(way.retrieves_by_embedding for way in ways.values())
    return Recipe(
        format_version=RECIPE_VERSION,
        task=WholeTask.model_validate({name: getattr(task, name) for name in WholeTask.model_fields}),
        categories=categories,
        end_of_answer=end_of_answer(task),
        model_folder=str(folder.resolve()) if folder.is_dir() and not session.is_paid else None,
        model=signature_of(session.engine) if isinstance(session, EngineSession) else None,
        witnesses=session.witnesses if isinstance(session, RemoteSession) else [],
        encoder=retriever.signature() if embeds else None,
        ways=ways,
        held_out=held_out,
        rows=[StoredExample(text=x.text, answers=list(x.answers), group=x.group) for x in numbers],
    )


def _held_out(
    task: Task, categories: Sequence[str], conditions: Iterable[Ingredients], seed: int
) -> list[Example]:
    """Rows that nothing was fitted to. Where those are few, the others follow, to be cross-validated."""
    if task.kind != "labels":
        return []
    fitted = {text_key(example) for each in conditions for example in each.fitted}
    drawn = (task.train[index] for index in shuffled(len(task.train), seed, "confidence"))
    spare: dict[str, Example] = {}
    used: dict[str, Example] = {}
    for example in drawn:
        if category_of(task, example) in categories:
            (used if text_key(example) in fitted else spare).setdefault(text_key(example), example)
        if len(spare) == MOST_HELD_OUT:
            break
    return [*spare.values(), *(used.values() if len(spare) < LEAST_HELD_OUT else ())][:MOST_HELD_OUT]


def recovered_recipe(record: AmplifyResults, responses: Sequence[Response]) -> Recipe | None:
    """For a folder from before release 0.5, which holds no training row. Its test rows stand in for the held-out."""
    if record.placement != "turns" or [mask.category for mask in record.masks] != [""]:
        return None
    tested = [x for x in responses if x.condition == "zero-shot"][:MOST_HELD_OUT]
    return Recipe(
        format_version=RECIPE_VERSION,
        task=WholeTask.model_validate(record.task.as_json()),
        categories=[""],
        end_of_answer="",
        ways={name: Way() for name in ("zero-shot", "amplified")},
        held_out=list(range(len(tested))),
        rows=[StoredExample(text=x.text, answers=x.answers, group="") for x in tested],
    )
