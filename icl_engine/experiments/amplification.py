"""The amplification experiment: find a mask on training rows, then test it beside its baselines."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from itertools import islice
from typing import Any

import torch

from icl_engine.analysis.control import DRAWS, gain_over_control, summarise_control
from icl_engine.analysis.matching import majority_rate
from icl_engine.analysis.summary import Runs, Summary, summarise
from icl_engine.errors import TaskError
from icl_engine.execution.cluster import Cluster
from icl_engine.execution.local import EngineSession
from icl_engine.execution.opening import Model, open_engine_session, with_weights
from icl_engine.execution.session import Answer, Ask, Session
from icl_engine.execution.store import open_store
from icl_engine.experiments import notes
from icl_engine.experiments.control import control_masks
from icl_engine.experiments.finders import Found, find_mask
from icl_engine.experiments.options import AmplifyOptions
from icl_engine.experiments.placement import plain_note
from icl_engine.experiments.recording import (
    asked_as,
    config_of,
    endings_of,
    response_records,
    task_record,
    texts_of,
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
from icl_engine.results.run import AMPLIFY_ROWS, AmplifyResults, AmplifyRow, MaskRecord, stamp
from icl_engine.runtime.sampling import Decoding
from icl_engine.tasks.demonstration_plan import DemonstrationPlan
from icl_engine.tasks.loading import load_task
from icl_engine.tasks.sampling import take, take_each_label
from icl_engine.tasks.task import Task, category_of, unseen_in_test

Masks = Mapping[str, Mask | None]  # by category
Answers = Mapping[str, Sequence[Sequence[Answer]]]  # by row, [draws][examples]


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

    def __init__(self, task: Task, options: AmplifyOptions, test_seed: int | None = None) -> None:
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
        self.zero_shot = DemonstrationPlan.choose(self.task, self.test)
        self.few_shot = DemonstrationPlan.choose(self.task, self.test, options.shots, options.seed)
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

    def asks(self, form: Form, row: str, limit: TokenLimit, masks: Masks | None = None) -> Iterator[Ask]:
        plan = self.few_shot if row == "few-shot" else self.zero_shot
        decoding = Decoding(limit.tokens, stop=form.stops)
        for index, (example, prompt) in enumerate(zip(self.test, plan.prompts(form.placement), strict=True)):
            mask = masks[category_of(self.task, example)] if masks else None
            yield Ask(f"{asked_as('test', index, example)}, {row}", prompt, decoding, mask)

    def check(self, session: EngineSession) -> None:
        """What needs the model's config and tokenizer, and no weight."""
        chosen_layers(self.options.each_layer, session.engine.config.layers)
        for ask in self.asks(self.form(session), "few-shot", TokenLimit(1)):
            session.prompt_length(ask)

    def run(self, session: EngineSession, others: Sequence["Amplification"] = ()) -> Results:
        """`others` are the runs whose tasks the method contrasts this one with."""
        self.check(session)
        limit = self.token_limit(session)
        said = self.notes + notes.warned(plain_note(session, self.options.placement), limit.note)
        groups = [other.training_prompts(session) for other in others] or None
        found = {category: find_mask(session, each, groups) for category, each in self.training.items()}
        said += notes.warned(*(each.note for each in found.values()))
        said += [_no_winner(category) for category, each in found.items() if not each.mask]
        answers = self._tested(session, limit, found)
        responses = [
            record
            for row, runs in answers.items()
            for draw, run in enumerate(runs)
            for record in response_records(
                self.task, row, draw if row == "random" else None, self.test, run, strict=True
            )
        ]
        rows = [self._row(row, answers) for row in AMPLIFY_ROWS]
        said += notes.warned(
            notes.few_labels_given(self.task, responses, ["few-shot"], notes.CHECK_THE_TASK),
            notes.unfinished_thinking(rows),
        )
        saved = {category: self._labelled_mask(session, each) for category, each in found.items()}
        zero_shot, few_shot, amplified, _ = rows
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
            accuracy={row.condition: row.accuracy for row in rows},
            majority=majority_rate([example.answers for example in self.test]),
            max_new_tokens=limit.tokens,
            repeated_rows=self.repeated_rows,
            gap_closed=amplified.gain / few_shot.gain if few_shot.gain > 0 else None,
            versus_random=gain_over_control(
                self.task, self.test, texts_of(answers["amplified"]), texts_of(answers["random"])
            ),
            prompt_tokens_saved=1 - zero_shot.prompt_tokens / few_shot.prompt_tokens,
            results=rows,
            masks=[self._mask_record(category, saved[category], each) for category, each in found.items()],
            notes=list(dict.fromkeys(said)),
        )
        return Results(record, responses, saved)

    def _tested(self, session: EngineSession, limit: TokenLimit, found: Mapping[str, Found]) -> Answers:
        seed, layers, form = self.options.seed, self.options.each_layer, self.form(session)
        controls = {name: control_masks(session, each.mask, seed, layers) for name, each in found.items()}
        runs: dict[str, list[Masks | None]] = {
            "zero-shot": [None],
            "few-shot": [None],
            "amplified": [{category: each.mask for category, each in found.items()}],
            "random": [
                {category: masks[draw] for category, masks in controls.items()} for draw in range(DRAWS)
            ],
        }
        asks = (ask for row in runs for masks in runs[row] for ask in self.asks(form, row, limit, masks))
        answers = iter(session.answer(asks, "Testing"))
        return {row: [list(islice(answers, len(self.test))) for _ in runs[row]] for row in runs}

    def _row(self, row: str, answers: Answers) -> AmplifyRow:
        labels = {"few-shot": len(self.few_shot.demonstrations)}
        labels["amplified"] = sum(len(training.labelled) for training in self.training.values())
        summary = self.summary(row, texts_of(answers[row]), texts_of(answers["zero-shot"]))
        every = [answer for run in answers[row] for answer in run]
        return AmplifyRow(
            condition=row,
            labels_used=labels.get(row, 0),
            **dict(summary),
            **dict(usage_of(every)),
            **endings_of(every),
        )

    def summary(self, row: str, runs: Runs, zero_shot: Runs) -> Summary:
        if row == "random":
            return summarise_control(self.task, self.test, runs, zero_shot)
        return summarise(self.task, self.test, runs, zero_shot, strict=True)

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
