"""The amplification experiment: find a mask or a vector on training rows, then test it beside its baselines."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import cached_property, partial
from itertools import groupby
from typing import Any, NamedTuple

import torch

from icl_engine.errors import TaskError
from icl_engine.evaluation import notes
from icl_engine.evaluation.combined import Combined
from icl_engine.evaluation.condition import Condition
from icl_engine.evaluation.evaluate import evaluate
from icl_engine.evaluation.held_out import held_out_rows
from icl_engine.evaluation.inputs import data_record, inputs_of
from icl_engine.evaluation.mistakes import errors_of
from icl_engine.evaluation.prompt_format import plain_note
from icl_engine.evaluation.recipes import save_conditions, stored_vector
from icl_engine.evaluation.rows import Evaluated, rare_labels_of, run_header
from icl_engine.evaluation.token_limit import TokenLimit, token_limit
from icl_engine.execution.local.session import EngineSession
from icl_engine.execution.opening import (
    Model,
    check_takes_revision,
    device_beside,
    open_engine_session,
    with_weights,
)
from icl_engine.execution.ray.cluster import Cluster
from icl_engine.execution.session import Session
from icl_engine.execution.store import open_store
from icl_engine.experiments.amplify.conditions import AmplifyConditions
from icl_engine.experiments.amplify.rows import amplify_rows
from icl_engine.experiments.amplify.validation import Validation, lack_a_rare_label
from icl_engine.experiments.results import Results
from icl_engine.files import PathLike
from icl_engine.methods.catalog import Labels
from icl_engine.methods.finders import Found, Groups, find, found_again
from icl_engine.methods.options import AmplifyOptions
from icl_engine.methods.search.grid import check_screen
from icl_engine.methods.training import TrainingSet, prompt_format
from icl_engine.options import AUTO, called_with, values_of
from icl_engine.results.folder import mask_file
from icl_engine.results.recipe import Recipe
from icl_engine.results.run import MaskRecord, RunResults
from icl_engine.runtime.interventions.mask import Mask, chosen_layers
from icl_engine.runtime.targets import Texts
from icl_engine.scoring.confidence import LEAST_HELD_OUT, MOST_HELD_OUT
from icl_engine.scoring.parsing.matching import majority_rate
from icl_engine.tasks.conflicts import conflicts_in
from icl_engine.tasks.demonstrations.retrieval import Retriever
from icl_engine.tasks.loading import load_task
from icl_engine.tasks.sampling import take, take_each_label
from icl_engine.tasks.task import Example, Task, by_category, text_key, unseen_in_test


@dataclass(frozen=True)
class AmplifyCall(AmplifyOptions):
    engine: Model
    task: Task | PathLike = "sample"
    _: KW_ONLY
    revision: str | None = None
    out: PathLike | None = None
    progress: bool = False
    ray: Cluster | str | None = None


@called_with(AmplifyCall)
def amplify(call: AmplifyCall) -> Results:
    """Find a mask or a vector on training rows, and test it beside its baselines, as `icl-engine amplify` does.

    Args:
        engine: An engine, or the Hub id or folder of a model.
        task: A task, or whatever `load_task` takes.
        revision: A branch, a tag or a commit of a model that is given by its Hub id.
        out: The run folder to write. A run that is there goes on from its stored work.
        progress: Show progress bars.
        ray: The address of a Ray cluster to compute on.

    `method` may also be your own scores [layers, neurons], or a `function(engine, chats, answers)` that gives them
    from the zero-shot prompts of the training rows. A count of rows may be None, for all.
    """
    check_takes_revision(with_weights(call.engine), call.revision)
    return carry_out(call, call.task if isinstance(call.task, Task) else load_task(call.task))


def carry_out(
    call: AmplifyCall,
    task: Task,
    first: Sequence[Example] = (),
    amend: Callable[[Results], Results] | None = None,
) -> Results:
    """Run `amplify` on a task, taking the training rows `first`. `amend` changes the results before they are saved."""
    model = with_weights(call.engine)
    experiment = Amplification(
        task, call, None, Retriever(call.encoder, device_beside(model, call.ray)), first
    )
    with (
        open_store(call.out) as store,
        open_engine_session(model, store, call.progress, call.ray, call.revision) as session,
    ):
        results = experiment.run(session).results
        results = amend(results) if amend else results
        if store.folder:
            results.save(store.folder)
    return results


class Amplified(NamedTuple):
    results: Results
    evaluated: Mapping[str, Evaluated]  # by condition, for a study to pool over its seeds


class Amplification:
    """One run of `amplify`. Making it checks all that can be checked with no model."""

    def __init__(
        self,
        task: Task,
        options: AmplifyOptions,
        test_seed: int | None = None,
        retriever: Retriever | None = None,
        first: Sequence[Example] = (),
    ) -> None:
        """`test_seed` draws the test rows, where runs with different seeds share them.

        The training rows that come `first` are taken before any are drawn.
        """
        if task.scorer.metrics != ("accuracy",):
            raise TaskError(
                f"amplify judges by exact match, which does not suit the {task.kind} task {task.name}"
            )
        takes_teacher = (
            "unlabelled" in options.chosen_method.options and options.chosen_method.labels is Labels.ROWS
        )
        if takes_teacher and not task.scorer.classifies and options.unlabelled_rows(0) != 0:
            raise TaskError(
                f"a classifier labels the unlabelled rows, and {task.name} is a task with no labels"
            )
        if not task.train or not task.test:
            raise TaskError(f"the task {task.name} is empty: it needs training and test examples")
        if not (unseen := unseen_in_test(task)):
            raise TaskError(
                f"every training row of {task.name} repeats a test text, so none is left to train on"
            )
        self.repeated_rows, self.conflicts = len(task.train) - len(unseen), conflicts_in(task)
        self.task, self.options, self.method = replace(task, train=unseen), options, options.chosen_method
        self.given_task, self.test_seed = task, options.seed if test_seed is None else test_seed
        self.test = take(task.test, options.test, self.test_seed)
        self.notes = notes.warned(
            self._ignored_search(),
            notes.repeated_rows(
                self.repeated_rows, "Such rows are not trained on, or shown as demonstrations."
            ),
            notes.repeated_test_rows(self.test),
            notes.conflicting_labels(self.conflicts),
        )
        self.retriever = retriever or Retriever(options.encoder)
        self.conditions = AmplifyConditions(self.task, self.test, options, self.retriever, first)
        self.train_rows = self.conditions.train_rows
        pools, tested = by_category(task, unseen), by_category(task, self.test)
        self.training = {name: self._training(pools.get(name, ()), test) for name, test in tested.items()}

    def _ignored_search(self) -> str | None:
        if self.options.search and not self.method.grid:
            return f"{self.method.name} has no grid, so the search ({self.options.search}) is ignored."
        if self.options.screen and not self.method.grid:
            return f"{self.method.name} has no grid, so there is no search to screen."
        return None

    def _training(self, pool: Sequence[Example], test: Sequence[Example]) -> TrainingSet:
        rows = take(pool, self.train_rows, self.options.seed, self.conditions.first)
        # The labels may have no say in the sample of a method that does not read them.
        if self.task.scorer.classifies and self.method.labels in (Labels.ROWS, Labels.OF_EACH_LABEL):
            rows = take_each_label(self.task, pool, self.train_rows, self.options.seed, self.conditions.first)
            self.notes += notes.warned(notes.missing_labels(self.task, rows, pool, test))
        return TrainingSet(self.task, rows, self.options, self.retriever)

    def training_prompts(self, session: Session) -> Texts:
        """Return the few-shot prompts, which are this task's group when a method contrasts the tasks of a study."""
        return [prompt for each in self.training.values() for prompt in each.prompts(session, each.few_shot)]

    def token_limit(self, session: Session) -> TokenLimit:
        return token_limit(session, self.task, self.task.test, self.options.max_new_tokens)

    @cached_property
    def fitted(self) -> list[Example]:
        """The training rows of every category."""
        return [row for each in self.training.values() for row in each.rows]

    def validation(
        self, session: EngineSession, conditions: Sequence[Condition], others: Groups | None = None
    ) -> Validation:
        """Set aside the training rows on which the conditions are compared."""
        learned = [*self.fitted, *(row for each in conditions for row in each.fitted)]
        # These are in no fold of cross-validation, so they can never be held out.
        read = (row for each in self.training.values() for row in (*each.unlabelled, *each.labelled))
        barred = set(map(text_key, read)) - set(map(text_key, learned))
        spare = replace(self.task, train=tuple(row for row in self.task.train if text_key(row) not in barred))
        compared = len(self.fitted) + LEAST_HELD_OUT
        # After corrections, training has the hard rows, so the others alone would flatter every condition.
        if self.conditions.first:
            learned, compared = [], MOST_HELD_OUT
        rows = held_out_rows(spare, list(self.training), learned, self.options.seed)
        if lack_a_rare_label(self.task, rows[:compared], self.fitted):
            rows = list(take_each_label(self.task, self.fitted, MOST_HELD_OUT, self.options.seed))
        refit = partial(found_again, session, options=self.options, retriever=self.retriever, others=others)
        # A given `train` is all the labels that `combined` may read, if the method can afford cross-validation.
        within = self.fitted if self.method.is_quick and self.options.train != AUTO else ()
        return Validation(session, rows, compared, refit, within).fitting(conditions)

    def _labels_used(self, validation: Validation, combined: Evaluated | None) -> dict[str, int]:
        of_mask = {row for each in self.training.values() for row in each.labelled}
        used = self.conditions.labels_used | {"amplified": len(of_mask)}
        if combined:
            used["combined"] = len(of_mask.union(combined.condition.fitted, validation.weighing_rows))
        return used

    def check_options(self, session: EngineSession) -> None:
        config = session.engine.config
        chosen_layers(self.options.each_layer, config.layers)
        self.options.top_heads(config.layers * config.heads)
        if self.method.grid:
            check_screen(self.options.screen, session)

    def run(self, session: EngineSession, others: Sequence["Amplification"] = ()) -> Amplified:
        """Find the intervention, and test it. `others` are the runs whose tasks the method contrasts this one with."""
        self.check_options(session)
        self.conditions.check(session)
        limit = self.token_limit(session)
        conditions, left_out = self.conditions.listed(session, limit)
        said = self.notes + notes.warned(plain_note(session, self.options.placement), limit.note, left_out)

        groups = [other.training_prompts(session) for other in others] or None
        found = {category: find(session, each, groups) for category, each in self.training.items()}
        said += notes.warned(*(each.note for each in found.values()))
        said += [_no_winner(category) for category, each in found.items() if not each.intervention]

        applied = {category: each.intervention for category, each in found.items()}
        validation = self.validation(session, conditions, groups)
        conditions = list(self.conditions.with_interventions(session, conditions, applied, self.fitted))
        conditions = validation.with_weights(conditions)
        passes = evaluate(session, conditions, self.test, self.conditions.reference, "Testing")
        validated = validation.validate(
            {one.condition.name: one for one in passes}, bool(rare_labels_of(self.task))
        )
        by_name = {name: list(each) for name, each in groupby(passes, lambda one: one.condition.name)}
        evaluated = {name: Evaluated(each, repeats=len(each)) for name, each in by_name.items()}

        used = self._labels_used(validation, evaluated.get("combined"))
        rows = [
            x.model_copy(update={"labels_used": used.get(x.condition, 0)}) for x in amplify_rows(evaluated)
        ]
        tokens = {row.name: row.prompt_tokens or 0 for row in rows}
        responses = [response for one in passes for response in one.responses]
        said += notes.warned(
            notes.few_labels_given(self.task, responses, ["few-shot"], notes.CHECK_THE_TASK),
            notes.unfinished_thinking(rows),
        )
        masks = {category: self._labelled_mask(session, x) for category, x in found.items() if not x.vector}
        judged = (row for row in rows if row.condition not in ("random", "majority"))
        contrasted = [data_record(other.given_task) for other in others]
        record = RunResults(
            **run_header(session, self.task, self._config(session, others)),
            inputs=inputs_of(session, self.given_task, self.retriever, self.test_seed, others=contrasted),
            kind="amplify",
            method=self.method.name,
            majority=majority_rate([example.answers for example in self.test]),
            max_new_tokens=limit.tokens,
            repeated_rows=self.repeated_rows,
            conflicts=self.conflicts,
            prompt_tokens_saved=1 - tokens["zero-shot"] / tokens["few-shot"],
            rows=rows,
            combination=next((x.combination for x in conditions if isinstance(x, Combined)), None),
            held_out=validated.record,
            train_is_auto=self.options.train == AUTO,
            asked=[name for name, each in evaluated.items() if each.condition.uses_model],
            masks=[self._mask_record(category, mask, found[category]) for category, mask in masks.items()],
            vectors=[each.vector for each in found.values() if each.vector],
            errors=[errors for row in judged for errors in errors_of(evaluated[row.condition], row.reading)],
            notes=list(dict.fromkeys(said + notes.of_session(session))),
        )
        recipe = self._recipe(session, evaluated, validation.rows)
        recipe = recipe.model_copy(update={"calibrations": validated.calibrations})
        return Amplified(Results(record, responses, masks, recipe), evaluated)

    def _recipe(
        self, session: EngineSession, evaluated: Mapping[str, Evaluated], held_out: Sequence[Example]
    ) -> Recipe:
        usable = [each.condition for name, each in evaluated.items() if name != "majority"]
        recipe = save_conditions(session, self.task, usable, self.test, held_out, self.retriever)
        found = evaluated["amplified"].condition.interventions
        fingerprint = session.engine.checkpoint.fingerprint
        vectors = {
            name: stored_vector(x, fingerprint) for name, x in found.items() if x and not isinstance(x, Mask)
        }
        return recipe.model_copy(update={"vectors": vectors})

    def _config(self, session: EngineSession, others: Sequence["Amplification"]) -> dict[str, Any]:
        options = values_of(self.options) | {"method": self.method.name, "train": self.train_rows}
        options["placement"] = prompt_format(session, self.task, self.options).placement
        return options | {"others": [other.task.name for other in others]} if others else options

    def _labelled_mask(self, session: EngineSession, found: Found) -> Mask:
        engine = session.engine
        mask = found.intervention or Mask(torch.ones(engine.config.layers, engine.config.neurons))
        assert isinstance(mask, Mask)
        return replace(
            mask,
            model=engine.name,
            method=self.method.name,
            fingerprint=engine.checkpoint.fingerprint,
            commit=session.commit,
        )

    def _mask_record(self, category: str, mask: Mask, found: Found) -> MaskRecord:
        return MaskRecord(
            category=category,
            file=mask_file(category),
            p=mask.p,
            alpha=mask.alpha,
            train_rows=len(self.training[category].rows),
            neurons=mask.gains.shape[1],
            amplified_by_layer=(mask.gains > 1).sum(1).tolist(),
            change_by_layer=(mask.gains - 1).abs().mean(1).tolist(),
            grid=found.grid,
            tuning=found.tuning,
        )


def _no_winner(category: str) -> str:
    rows = f"training rows of {category}" if category else "training rows"
    return (
        f"No cell scored above 0 on the {rows} that it was tried on, so there is no winner: "
        "the amplified row is the unmasked model's, and the random row has p = 0.25 and alpha = 1.7."
    )
