"""The amplification experiment: find a mask on training rows, then test it beside its baselines."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, NamedTuple

import torch

from icl_engine.analysis.control import DRAWS, gain_over_control
from icl_engine.analysis.matching import majority_rate
from icl_engine.analysis.ranking import CALIBRATION_ROWS
from icl_engine.choices import ReadingName
from icl_engine.errors import PromptError, TaskError
from icl_engine.execution.cluster import Cluster
from icl_engine.execution.local import EngineSession
from icl_engine.execution.opening import Model, open_engine_session, with_weights
from icl_engine.execution.session import Answer, Ask, Session
from icl_engine.execution.store import open_store
from icl_engine.experiments import notes
from icl_engine.experiments.baselines import Baselines
from icl_engine.experiments.control import control_masks
from icl_engine.experiments.finders import Found, find_mask
from icl_engine.experiments.judging import MASKED, WITHOUT_A_MODEL, Judge, ReadRuns, read_runs
from icl_engine.experiments.options import AmplifyOptions
from icl_engine.experiments.placement import plain_note
from icl_engine.experiments.readings import Answered, Readings, rows_of_each_category
from icl_engine.experiments.recording import (
    asked_as,
    config_of,
    endings_of,
    task_record,
    usage_of,
)
from icl_engine.experiments.results import Results
from icl_engine.experiments.token_limit import TokenLimit, token_limit
from icl_engine.experiments.training import Form, Training
from icl_engine.files import PathLike
from icl_engine.methods import Labels
from icl_engine.neurons.mask import Mask, chosen_layers
from icl_engine.neurons.targets import Texts
from icl_engine.options import called_with, values_of
from icl_engine.results.folder import mask_file
from icl_engine.results.run import AmplifyResults, AmplifyRow, MaskRecord, Response, stamp
from icl_engine.runtime.sampling import Decoding
from icl_engine.tasks.demonstration_plan import DemonstrationPlan
from icl_engine.tasks.loading import load_task
from icl_engine.tasks.retrieval import Retriever
from icl_engine.tasks.sampling import take, take_each_label
from icl_engine.tasks.task import Task, category_of, unseen_in_test

Masks = Mapping[str, Mask | None]  # by category
Answers = dict[str, list[Answered]]  # by row, for each draw


class _Plans(NamedTuple):
    test: DemonstrationPlan
    training: DemonstrationPlan  # of the reference rows


Prompted = Mapping[str, _Plans]  # by row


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
    experiment = Amplification(call.task if isinstance(call.task, Task) else load_task(call.task), call)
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
                f"a mask is judged by exact match, which does not suit the {task.kind} task {task.name}"
            )
        if not task.train or not task.test:
            raise TaskError(f"the task {task.name} is empty: it needs training and test examples")
        if not (unseen := unseen_in_test(task)):
            raise TaskError(
                f"every training row of {task.name} repeats a test text, so none is left to train on"
            )
        self.repeated_rows = len(task.train) - len(unseen)
        self.task, self.options, self.method = replace(task, train=unseen), options, options.chosen_method
        self.test = take(task.test, options.test, options.seed if test_seed is None else test_seed)
        self.notes = notes.warned(
            self._ignored_search(),
            notes.repeated_rows(
                self.repeated_rows, "Such rows are not trained on, or shown as demonstrations."
            ),
            notes.repeated_test_rows(self.test),
        )
        self.few_shot = DemonstrationPlan.choose(self.task, self.test, options.shots, options.seed)
        self.train_rows = options.training_rows(len(task.labels))
        categories = sorted({category_of(task, example) for example in self.test})
        self.training = {category: self._training(category) for category in categories}
        self.judge, self.readings = Judge(self.task, self.test), self._readings()
        retriever = retriever or Retriever(options.encoder)
        self.baselines = (
            Baselines(self.task, self.test, options, retriever) if task.kind == "labels" else None
        )

    def _readings(self) -> Readings:
        task, names = self.task, self.options.each_reading
        if task.kind != "labels" or names == ("free",):
            return Readings(task, ("free",), strict=True)
        count = min(CALIBRATION_ROWS, self.train_rows or CALIBRATION_ROWS)
        rows = rows_of_each_category(task, task.train, self.test, count, self.options.seed)
        return Readings(task, names, strict=True, reference_rows=rows)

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
            return Training(task, take(pool, self.train_rows, self.options.seed), self.options)
        rows = take_each_label(pool, self.train_rows, self.options.seed)
        self.notes += notes.warned(notes.missing_labels(task, rows, pool, test))
        return Training(task, rows, self.options)

    def form(self, session: Session) -> Form:
        return Form.of(session, self.task, self.options)

    def training_prompts(self, session: Session) -> Texts:
        """The few-shot prompts, which are this task's group when a method contrasts the tasks of a study."""
        form = self.form(session)
        return [prompt for training in self.training.values() for prompt in form.prompts(training.few_shot)]

    def token_limit(self, session: Session) -> TokenLimit:
        return token_limit(session, self.task, self.task.test, self.options.max_new_tokens)

    def prompted(self, session: Session, retrieve: bool = True) -> tuple[Prompted, str | None]:
        """The rows that the model answers, and why retrieval is not among them, if so."""
        task, options, splits = self.task, self.options, (self.test, self.readings.reference_rows)
        zero_shot = _Plans(*(DemonstrationPlan.choose(task, rows) for rows in splits))
        few_shot = _Plans(
            *(DemonstrationPlan.choose(task, rows, options.shots, options.seed) for rows in splits)
        )
        rows = {"zero-shot": zero_shot, "few-shot": few_shot, "amplified": zero_shot, "random": zero_shot}
        if not self.baselines:
            return rows, None
        if retrieve and self.baselines.encoder_note:
            return rows, self.baselines.encoder_note
        try:
            retrieved = _Plans(*(self.baselines.retrieved(each, retrieve) for each in splits))
            self._check_lengths(session, "retrieval", retrieved)
        except (PromptError, TaskError) as error:
            return rows, f"The baseline retrieval is left out: {error}"
        return rows | {"retrieval": retrieved}, None

    def asks(
        self, form: Form, row: str, plans: _Plans, limit: TokenLimit, masks: Masks | None = None
    ) -> Iterator[Ask]:
        """The test rows, then the reference rows, where only a baseline writes: its reading is chosen on them."""
        for split, plan in zip(plans._fields, plans, strict=True):
            writes = split == "test" or row not in MASKED
            decoding = Decoding(limit.tokens, stop=form.stops) if writes else Decoding(0)
            for index, (example, prompt) in enumerate(
                zip(plan.queries, plan.prompts(form.placement), strict=True)
            ):
                mask = masks[category_of(self.task, example)] if masks else None
                yield Ask(
                    f"{asked_as(split, index, example)}, {row}",
                    prompt,
                    decoding,
                    mask,
                    labels=self.readings.labels,
                )

    def _check_lengths(self, session: Session, row: str, plans: _Plans) -> None:
        for ask in self.asks(self.form(session), row, plans, TokenLimit(1)):
            session.prompt_length(ask)

    def check(self, session: EngineSession) -> None:
        """What needs the model's config and tokenizer, and no weight."""
        chosen_layers(self.options.each_layer, session.engine.config.layers)
        self._check_lengths(session, "few-shot", self.prompted(session, retrieve=False)[0]["few-shot"])

    def run(self, session: EngineSession, others: Sequence["Amplification"] = ()) -> Results:
        """`others` are the runs whose tasks the method contrasts this one with."""
        self.check(session)
        limit, (prompted, left_out) = self.token_limit(session), self.prompted(session)
        said = self.notes + notes.warned(plain_note(session, self.options.placement), limit.note, left_out)
        groups = [other.training_prompts(session) for other in others] or None
        found = {category: find_mask(session, each, groups) for category, each in self.training.items()}
        said += notes.warned(*(each.note for each in found.values()))
        said += [_no_winner(category) for category, each in found.items() if not each.mask]
        answers = self._tested(session, prompted, limit, found)
        for row, labels in (self.baselines.answers() if self.baselines else {}).items():
            answers[row] = [Answered([Answer(label, "stop", 0, 0) for label in labels], [])]
        responses = self._responses(answers)
        runs = {row: read_runs(responses, row) for row in answers}
        rows = {row: self._row(row, answers[row], runs) for row in answers}
        results = [rows[row] for row in prompted]
        beside = [row for name, row in rows.items() if name not in prompted]
        said += notes.warned(
            notes.few_labels_given(self.task, responses, ["few-shot"], notes.CHECK_THE_TASK),
            notes.unfinished_thinking(results),
        )
        saved = {category: self._labelled_mask(session, each) for category, each in found.items()}
        zero_shot, few_shot, amplified = results[:3]
        masked, rivals = (
            runs["amplified"]["free"],
            [(rows[row], runs[row]) for row in rows if row not in MASKED],
        )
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
            gap_closed=amplified.gain / few_shot.gain if few_shot.gain > 0 else None,
            versus_random=gain_over_control(self.task, self.test, masked, runs["random"]["free"]),
            versus_baseline=self.judge.rivalry(masked, rivals),
            prompt_tokens_saved=1 - zero_shot.prompt_tokens / few_shot.prompt_tokens,
            results=results,
            baseline_results=beside,
            masks=[self._mask_record(category, saved[category], each) for category, each in found.items()],
            notes=list(dict.fromkeys(said)),
        )
        return Results(record, responses, saved)

    def _tested(
        self, session: EngineSession, prompted: Prompted, limit: TokenLimit, found: Mapping[str, Found]
    ) -> Answers:
        seed, layers, form = self.options.seed, self.options.each_layer, self.form(session)
        controls = {name: control_masks(session, each.mask, seed, layers) for name, each in found.items()}
        draws: dict[str, list[Masks | None]] = {row: [None] for row in prompted}
        draws["amplified"] = [{category: each.mask for category, each in found.items()}]
        draws["random"] = [
            {category: masks[draw] for category, masks in controls.items()} for draw in range(DRAWS)
        ]
        asks = (
            ask
            for row in draws
            for masks in draws[row]
            for ask in self.asks(form, row, prompted[row], limit, masks)
        )
        answers = iter(session.answer(asks, "Testing"))
        return {row: [Answered.taken(answers, self.test, self.readings) for _ in draws[row]] for row in draws}

    def _responses(self, answers: Answers) -> list[Response]:
        responses = []
        for row, draws in answers.items():
            readings = replace(self.readings, names=("free",)) if row in WITHOUT_A_MODEL else self.readings
            for draw, answered in enumerate(draws):
                responses += readings.responses(row, draw if row == "random" else None, self.test, *answered)
        return responses

    def _row(self, row: str, draws: Sequence[Answered], runs: Mapping[str, ReadRuns]) -> AmplifyRow:
        labels = {"few-shot": len(self.few_shot.demonstrations)}
        labels["amplified"] = sum(len(training.labelled) for training in self.training.values())
        if self.baselines:
            labels |= {"retrieval": len(self.baselines.pool), "embeddings": len(self.baselines.rows)}
        every, reference = [answer for draw in draws for answer in draw.test], draws[0].reference
        return AmplifyRow(
            condition=row,
            labels_used=labels.get(row, 0),
            **dict(self.judge.summary(row, runs[row]["free"], runs["zero-shot"]["free"])),
            **dict(usage_of(every)),
            **endings_of(every),
            readings=self.judge.readings(row, runs[row], runs["zero-shot"]),
            training_accuracy=self.readings.training_accuracy(reference)
            if reference and row not in MASKED
            else None,
        )

    def _accuracies(self, rows: Sequence[AmplifyRow], reading: ReadingName) -> dict[str, float] | None:
        if reading not in self.readings.names:
            return None
        return {row.condition: row.read_as(reading).accuracy for row in rows}

    def _config(self, session: EngineSession, others: Sequence["Amplification"]) -> dict[str, Any]:
        options = values_of(self.options) | {"method": self.method.name, "train": self.train_rows}
        options["placement"] = self.form(session).placement
        config = config_of(session, self.task, options)
        return config | {"others": [other.task.name for other in others]} if others else config

    def _labelled_mask(self, session: EngineSession, found: Found) -> Mask:
        engine = session.engine
        mask = found.mask or Mask(torch.ones(engine.config.layers, engine.config.neurons))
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
