"""The amplification experiment: find a mask or a vector on training rows, then test it beside its baselines."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

import torch

from icl_engine.choices import ReadingName
from icl_engine.errors import TaskError
from icl_engine.evaluation import notes
from icl_engine.evaluation.judging import MASKED, read_runs
from icl_engine.evaluation.mistakes import errors_of
from icl_engine.evaluation.placement import plain_note
from icl_engine.evaluation.recipes import stored_vector, write_recipe
from icl_engine.evaluation.recording import (
    config_of,
    task_record,
)
from icl_engine.evaluation.token_limit import TokenLimit, token_limit
from icl_engine.execution.local.session import EngineSession
from icl_engine.execution.opening import Model, device_beside, open_engine_session, with_weights
from icl_engine.execution.ray.cluster import Cluster
from icl_engine.execution.session import Session
from icl_engine.execution.store import open_store
from icl_engine.experiments.amplify.evaluation import Answers, Evaluation, Interventions
from icl_engine.experiments.results import Results
from icl_engine.files import PathLike
from icl_engine.methods.catalog import Labels
from icl_engine.methods.finders import Found, find
from icl_engine.methods.options import AmplifyOptions
from icl_engine.methods.training import Form, Training
from icl_engine.options import called_with, values_of
from icl_engine.results.folder import mask_file
from icl_engine.results.recipe import Recipe
from icl_engine.results.run import AmplifyResults, AmplifyRow, MaskRecord, stamp
from icl_engine.runtime.interventions.mask import Mask, chosen_layers
from icl_engine.runtime.interventions.patches import Patch
from icl_engine.runtime.targets import Texts
from icl_engine.scoring.control import gain_over_control
from icl_engine.scoring.parsing.matching import majority_rate
from icl_engine.tasks.conflicts import conflicts_in
from icl_engine.tasks.demonstrations.retrieval import Retriever
from icl_engine.tasks.loading import load_task
from icl_engine.tasks.sampling import take, take_each_label
from icl_engine.tasks.task import Task, category_of, text_key, unseen_in_test


@dataclass(frozen=True)
class _AmplifyCall(AmplifyOptions):
    engine: Model
    task: Task | PathLike = "sample"
    _: KW_ONLY
    out: PathLike | None = None
    progress: bool = False
    ray: Cluster | str | None = None


@called_with(_AmplifyCall)
def amplify(call: _AmplifyCall) -> Results:
    """What `icl-engine amplify` does. With `out`, write that run folder, or go on with the run in it.

    `method` may also be your own scores [layers, neurons], or a `function(engine, chats, answers)` that gives them
    from the zero-shot prompts of the training rows. `ray` is the address of a Ray cluster to compute on. A count of
    rows may be None, for all.
    """
    model = with_weights(call.engine)
    task = call.task if isinstance(call.task, Task) else load_task(call.task)
    experiment = Amplification(task, call, retriever=Retriever(call.encoder, device_beside(model, call.ray)))
    with open_store(call.out) as store, open_engine_session(model, store, call.progress, call.ray) as session:
        results = experiment.run(session)
        if store.folder:
            results.save(store.folder)
    return results


class Amplification:
    """Making one checks all that can be checked with no model."""

    def __init__(
        self,
        task: Task,
        options: AmplifyOptions,
        test_seed: int | None = None,
        retriever: Retriever | None = None,
    ) -> None:
        """`test_seed` draws the test rows, where runs with different seeds share them."""
        if task.kind not in ("labels", "open"):
            raise TaskError(
                f"amplify judges by exact match, which does not suit the {task.kind} task {task.name}"
            )
        takes_teacher = (
            "unlabelled" in options.chosen_method.options and options.chosen_method.labels is Labels.ROWS
        )
        if takes_teacher and task.kind != "labels" and options.unlabelled_rows(0) != 0:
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
        self.test = take(task.test, options.test, options.seed if test_seed is None else test_seed)
        self.notes = notes.warned(
            self._ignored_search(),
            notes.repeated_rows(
                self.repeated_rows, "Such rows are not trained on, or shown as demonstrations."
            ),
            notes.repeated_test_rows(self.test),
            notes.conflicting_labels(self.conflicts),
        )
        self.retriever = retriever or Retriever(options.encoder)
        self.evaluation = Evaluation(self.task, self.test, options, self.retriever)
        self.train_rows = options.training_rows(len(task.labels))
        categories = sorted({category_of(task, example) for example in self.test})
        self.training = {category: self._training(category) for category in categories}

    def _ignored_search(self) -> str | None:
        if self.options.search and not self.method.grid:
            return f"{self.method.name} has no grid, so the search ({self.options.search}) is ignored."
        return None

    def _training(self, category: str) -> Training:
        task = self.task
        pool, test = (
            [x for x in rows if category_of(task, x) == category] for rows in (task.train, self.test)
        )
        if task.kind != "labels" or self.method.labels is not Labels.ROWS:  # it may not choose rows by label
            return Training(
                task, take(pool, self.train_rows, self.options.seed), self.options, self.retriever
            )
        rows = take_each_label(pool, self.train_rows, self.options.seed)
        self.notes += notes.warned(notes.missing_labels(task, rows, pool, test))
        return Training(task, rows, self.options, self.retriever)

    def form(self, session: Session) -> Form:
        return Form.of(session, self.task, self.options)

    def training_prompts(self, session: Session) -> Texts:
        """The few-shot prompts, which are this task's group when a method contrasts the tasks of a study."""
        form = self.form(session)
        return [prompt for training in self.training.values() for prompt in form.prompts(training.few_shot)]

    def token_limit(self, session: Session) -> TokenLimit:
        return token_limit(session, self.task, self.task.test, self.options.max_new_tokens)

    def check_options(self, session: EngineSession) -> None:
        config = session.engine.config
        chosen_layers(self.options.each_layer, config.layers)
        self.options.top_heads(config.layers * config.heads)

    def check(self, session: EngineSession) -> None:
        """What needs the model's config and tokenizer, and no weight."""
        self.check_options(session)
        self.evaluation.check(session)

    def run(self, session: EngineSession, others: Sequence["Amplification"] = ()) -> Results:
        """`others` are the runs whose tasks the method contrasts this one with."""
        self.check(session)
        evaluation, limit = self.evaluation, self.token_limit(session)
        prompted, left_out = evaluation.prompted(session)
        said = self.notes + notes.warned(plain_note(session, self.options.placement), limit.note, left_out)
        groups = [other.training_prompts(session) for other in others] or None
        found = {category: find(session, each, groups) for category, each in self.training.items()}
        said += notes.warned(*(each.note for each in found.values()))
        said += [_no_winner(category) for category, each in found.items() if not each.intervention]
        applied = {category: each.intervention for category, each in found.items()}
        answers = evaluation.answers(session, prompted, limit, applied)
        responses = evaluation.responses(answers)
        runs = {row: read_runs(responses, row) for row in answers}
        mask_labels = sum(len(training.labelled) for training in self.training.values())
        rows = {row: evaluation.row(row, answers[row], runs, mask_labels) for row in answers}
        results = [rows[row] for row in prompted]
        beside = [row for name, row in rows.items() if name not in prompted]
        said += notes.warned(
            notes.few_labels_given(self.task, responses, ["few-shot"], notes.CHECK_THE_TASK),
            notes.unfinished_thinking(results),
        )
        said += notes.of_session(session)
        saved = {category: self._labelled_mask(session, x) for category, x in found.items() if not x.vector}
        zero_shot, few_shot, amplified = results[:3]
        masked = runs["amplified"]["free"]
        rivals = [(rows[row], runs[row]) for row in rows if row not in MASKED]
        judged = [
            x for name, row in rows.items() if name not in ("random", "majority") for x in row.each_reading
        ]
        record = AmplifyResults(
            **stamp(),
            kind="amplify",
            model=session.name,
            backend=session.backend,
            task=task_record(self.task),
            config=self._config(session, others),
            method=self.method.name,
            p=saved[""].p if "" in saved else None,
            alpha=saved[""].alpha if "" in saved else None,
            accuracy={row.condition: row.accuracy for row in results},
            ranked=self._accuracies(results, "ranked"),
            calibrated=self._accuracies(results, "calibrated"),
            baselines={row.condition: row.accuracy for row in beside} or None,
            majority=majority_rate([example.answers for example in self.test]),
            max_new_tokens=limit.tokens,
            repeated_rows=self.repeated_rows,
            conflicts=self.conflicts,
            gap_closed=amplified.gain / few_shot.gain if few_shot.gain > 0 else None,
            versus_random=gain_over_control(self.task, self.test, masked, runs["random"]["free"]),
            versus_baseline=evaluation.judge.rivalry(masked, rivals),
            prompt_tokens_saved=1 - zero_shot.prompt_tokens / few_shot.prompt_tokens,
            results=results,
            baseline_results=beside,
            masks=[self._mask_record(category, mask, found[category]) for category, mask in saved.items()],
            vectors=[each.vector for each in found.values() if each.vector],
            errors=errors_of(self.task, self.test, judged, responses),
            notes=list(dict.fromkeys(said)),
        )
        return Results(record, responses, saved, self._recipe(session, answers, applied))

    def _recipe(self, session: EngineSession, answers: Answers, applied: Interventions) -> Recipe:
        trainings = self.training.values()
        conditions = self.evaluation.ingredients(answers, [row for each in trainings for row in each.rows])
        taught = {text_key(row) for each in trainings for row in each.unlabelled}
        untaught = tuple(row for row in self.task.train if not taught or text_key(row) not in taught)
        recipe = write_recipe(
            session, self.task, untaught, self.test, conditions, self.options.seed, self.retriever
        )
        fingerprint = session.engine.checkpoint.fingerprint
        vectors = {name: stored_vector(x, fingerprint) for name, x in applied.items() if isinstance(x, Patch)}
        return recipe.model_copy(update={"vectors": vectors})

    def _accuracies(self, rows: Sequence[AmplifyRow], reading: ReadingName) -> dict[str, float] | None:
        if reading not in self.evaluation.readings.names:
            return None
        return {row.condition: row.read_as(reading).accuracy for row in rows}

    def _config(self, session: EngineSession, others: Sequence["Amplification"]) -> dict[str, Any]:
        options = values_of(self.options) | {"method": self.method.name, "train": self.train_rows}
        options["placement"] = self.form(session).placement
        config = config_of(session, self.task, options)
        return config | {"others": [other.task.name for other in others]} if others else config

    def _labelled_mask(self, session: EngineSession, found: Found) -> Mask:
        engine = session.engine
        mask = found.intervention or Mask(torch.ones(engine.config.layers, engine.config.neurons))
        assert isinstance(mask, Mask)
        return replace(
            mask, model=engine.name, method=self.method.name, fingerprint=engine.checkpoint.fingerprint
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
