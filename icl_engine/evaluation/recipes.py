"""Saving a run's conditions as its recipe, and loading one of them for new texts."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import fields, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from icl_engine.evaluation.baselines import Embeddings
from icl_engine.evaluation.combined import Combined
from icl_engine.evaluation.condition import Condition
from icl_engine.evaluation.prompt_format import PromptFormat
from icl_engine.evaluation.same_model import signature_of
from icl_engine.execution.local.session import EngineSession
from icl_engine.execution.remote.session import RemoteSession
from icl_engine.execution.session import Patching, Session
from icl_engine.results.recipe import (
    RECIPE_VERSION,
    Recipe,
    StoredCondition,
    StoredExample,
    StoredVector,
    WholeTask,
)
from icl_engine.runtime.interventions.patches import Patch
from icl_engine.tasks.demonstrations.retrieval import Retriever
from icl_engine.tasks.demonstrations.selector import Selector
from icl_engine.tasks.task import Example, Task, by_category, end_of_answer
from icl_engine.tasks.wording import Wording


def save_conditions(
    session: Session,
    task: Task,
    conditions: Sequence[Condition],
    test: Sequence[Example],
    held_out: Sequence[Example],
    retriever: Retriever,
) -> Recipe:
    """Make the recipe of a run. `held_out` has the training rows that calibrate confidence."""
    numbers: dict[Example, int] = {}

    def numbered(examples: Iterable[Example]) -> list[int]:
        return [numbers.setdefault(example, len(numbers)) for example in examples]

    def stored(condition: Condition) -> StoredCondition:
        selector, wording = condition.selector.for_new_texts(test), condition.format.wording
        retrieves = selector.fixed is None
        own: dict[str, Any] = (
            {"combination": condition.combination} if isinstance(condition, Combined) else {}
        )
        own |= {"favour": dict(condition.favour)} if condition.favour else {}
        return StoredCondition(
            lists_labels=condition.format.lists_labels,
            shown={category: numbered(shown) for category, shown in (selector.fixed or {}).items()},
            pool=numbered(selector.task.train if retrieves else ()),
            shots=selector.shots if retrieves else 0,
            choice=str(selector.choice) if retrieves else "retrieval",
            fitted=numbered(condition.fitted),
            offsets=None if condition.offsets is None else dict(condition.offsets),
            placement=condition.format.placement,
            template=wording.template.text if wording.template else None,
            label_words=list(wording.words) if wording.is_relabelled else None,
            mask=condition.mask_name,
        ).model_copy(update=own)

    ways, categories = {each.name: stored(each) for each in conditions}, list(by_category(task, test))
    folder = Path(session.name).expanduser()
    embeds = "embeddings" in ways or any(each.retrieves_by_embedding for each in ways.values())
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
        held_out=numbered(held_out if task.scorer.ranks else ()),
        rows=[StoredExample(text=x.text, answers=list(x.answers), group=x.group) for x in numbers],
    )


def task_in(recipe: Recipe) -> Task:
    """Return the recipe's task. Its training rows are all the rows that the recipe holds."""
    given: dict[str, Any] = {
        x.name: getattr(recipe.task, x.name) for x in fields(Task) if hasattr(recipe.task, x.name)
    }
    given |= {name: tuple(value) for name, value in given.items() if isinstance(value, list)}
    return Task(
        train=tuple(Example(x.text, tuple(x.answers), x.group) for x in recipe.rows), test=(), **given
    )


def load_condition(recipe: Recipe, name: str, placement: str, retriever: Retriever) -> Condition:
    """Load a condition, without its decoding and interventions. `placement` serves if the recipe records none."""
    task, stored = task_in(recipe), recipe.ways[name]

    def examples(rows: Iterable[int]) -> tuple[Example, ...]:
        return tuple(task.train[row] for row in rows)

    fixed = None if stored.shots else {category: examples(rows) for category, rows in stored.shown.items()}
    kind: Callable[..., Condition] = Embeddings if name == "embeddings" else Condition
    if stored.combination:
        kind = partial(Combined, combination=stored.combination)
    return kind(
        name,
        PromptFormat(
            Wording(task, stored.template, stored.label_words),
            stored.placement or placement,
            stored.lists_labels,
        ),
        Selector(
            replace(task, train=examples(stored.pool)), stored.shots, 0, stored.choice, retriever, fixed
        ),
        mask_name=stored.mask,
        fitted=examples(stored.fitted),
        offsets=stored.offsets,
        favour=stored.favour,
    )


def stored_vector(given: Patching, fingerprint: str) -> StoredVector | list[StoredVector]:
    def stored(patch: Patch) -> StoredVector:
        own = vars(patch) | {"vector": patch.vector.tolist(), "fingerprint": fingerprint}
        return StoredVector.model_validate({name: own[name] for name in StoredVector.model_fields})

    return stored(given) if isinstance(given, Patch) else list(map(stored, given))


def patches_in(recipe: Recipe | None) -> dict[str, Patching]:
    """Return the patch or the patches of a vector method for each category."""

    def loaded(x: StoredVector) -> Patch:
        return Patch(x.layer, torch.tensor(x.vector), x.site, x.mode, x.at)

    stored = recipe.vectors if recipe else {}
    return {name: tuple(map(loaded, x)) if isinstance(x, list) else loaded(x) for name, x in stored.items()}
