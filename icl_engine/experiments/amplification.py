"""The amplification experiment: find a mask on training rows, then test it beside its baselines."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace

import torch

from icl_engine.analysis.matching import majority_rate
from icl_engine.analysis.summary import Summary, summarise
from icl_engine.errors import TaskError
from icl_engine.execution.cluster import Cluster
from icl_engine.execution.local import EngineSession
from icl_engine.execution.opening import Model, open_engine_session, with_weights
from icl_engine.execution.session import Answer, Ask
from icl_engine.execution.store import open_store
from icl_engine.experiments.finders import Found, find_mask, fixed_random_mask
from icl_engine.experiments.options import AmplifyOptions
from icl_engine.experiments.recording import asked_as, config_of, response_records, task_record, usage_of
from icl_engine.experiments.results import Results
from icl_engine.experiments.training import Training
from icl_engine.files import PathLike
from icl_engine.neurons.mask import Mask
from icl_engine.options import called_with, values_of
from icl_engine.results.folder import mask_file
from icl_engine.results.run import AMPLIFY_ROWS, AmplifyResults, AmplifyRow, MaskRecord, stamp
from icl_engine.runtime.sampling import Decoding
from icl_engine.runtime.template import Chat
from icl_engine.tasks.demonstration_plan import DemonstrationPlan
from icl_engine.tasks.loading import load_task
from icl_engine.tasks.sampling import take
from icl_engine.tasks.task import Task, category_of

Masks = Mapping[str, Mask | None]  # by category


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

    `ray` is the address of a Ray cluster to compute on. A count of rows may be None, for all.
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

    def __init__(self, task: Task, options: AmplifyOptions) -> None:
        if task.kind not in ("labels", "open"):
            raise TaskError(
                f"a mask is judged by exact match, which does not suit the {task.kind} task {task.name}"
            )
        if not task.train or not task.test:
            raise TaskError(f"the task {task.name} is empty: it needs training and test examples")
        self.task, self.options, self.method, self.notes = task, options, options.chosen_method, []
        if options.search and not self.method.grid:
            self.notes.append(f"{self.method.name} has no grid, so the search ({options.search}) is ignored.")
            warnings.warn(self.notes[-1], stacklevel=4)
        self.test = take(task.test, options.test, options.seed)
        self.zero_shot = DemonstrationPlan.choose(task, self.test)
        self.few_shot = DemonstrationPlan.choose(task, self.test, options.shots, options.seed)
        categories = sorted({category_of(task, example) for example in self.test})
        self.training = {category: self._training(category) for category in categories}

    def _training(self, category: str) -> Training:
        rows = [example for example in self.task.train if category_of(self.task, example) == category]
        return Training(self.task, take(rows, self.options.train, self.options.seed), self.options)

    def training_chats(self) -> list[Chat]:
        """The few-shot prompts, which are this task's group when a method contrasts the tasks of a study."""
        return [chat for training in self.training.values() for chat in training.few_shot.chats()]

    def asks(self, row: str, masks: Masks | None = None) -> Iterator[Ask]:
        plan = self.few_shot if row == "few-shot" else self.zero_shot
        for index, (example, prompt) in enumerate(zip(self.test, plan.prompts("turns"), strict=True)):
            mask = masks[category_of(self.task, example)] if masks else None
            name = f"{asked_as('test', index, example)}, {row}"
            yield Ask(name, prompt, Decoding(self.task.max_new_tokens), mask)

    def run(self, session: EngineSession, others: Sequence["Amplification"] = ()) -> Results:
        """`others` are the runs whose tasks the method contrasts this one with."""
        task, seed = self.task, self.options.seed
        for ask in self.asks("few-shot"):  # lengths alone, so that a prompt too long stops the run at once
            session.prompt_length(ask)
        groups = [other.training_chats() for other in others] or None
        found = {category: find_mask(session, each, groups) for category, each in self.training.items()}
        masks: dict[str, Masks] = {
            "amplified": {category: each.mask for category, each in found.items()},
            "random": {
                category: shuffled_control(each.mask, seed) if each.mask else fixed_random_mask(session, seed)
                for category, each in found.items()
            },
        }
        asks = (ask for row in AMPLIFY_ROWS for ask in self.asks(row, masks.get(row)))
        flat, size = session.answer(asks, "Testing"), len(self.test)
        answers = {row: flat[i * size : (i + 1) * size] for i, row in enumerate(AMPLIFY_ROWS)}
        saved = {category: self._labelled_mask(session, each) for category, each in found.items()}
        responses = [
            record
            for row in AMPLIFY_ROWS
            for record in response_records(task, row, None, self.test, answers[row], strict=True)
        ]
        return Results(self._record(session, others, found, saved, answers), responses, saved)

    def _record(
        self,
        session: EngineSession,
        others: Sequence["Amplification"],
        found: Mapping[str, Found],
        saved: Mapping[str, Mask],
        answers: Mapping[str, Sequence[Answer]],
    ) -> AmplifyResults:
        def summary(row: str, baseline: str) -> Summary:
            runs, before = ([[answer.text for answer in answers[name]]] for name in (row, baseline))
            return summarise(self.task, self.test, runs, before, strict=True)

        labels = {"few-shot": len(self.few_shot.demonstrations)}
        labels["amplified"] = sum(len(training.labelled) for training in self.training.values())
        rows = [
            AmplifyRow(
                condition=row,
                labels_used=labels.get(row, 0),
                **dict(summary(row, "zero-shot")),
                **dict(usage_of(answers[row])),
            )
            for row in AMPLIFY_ROWS
        ]
        zero_shot, few_shot, amplified, _ = rows
        config = config_of(session, self.task, values_of(self.options))
        if others:
            config["others"] = [other.task.name for other in others]
        return AmplifyResults(
            **stamp(),
            kind="amplify",
            model=session.name,
            backend=session.backend,
            task=task_record(self.task),
            config=config,
            method=self.method.name,
            p=saved[""].p if "" in saved else None,
            alpha=saved[""].alpha if "" in saved else None,
            accuracy={row.condition: row.accuracy for row in rows},
            majority=majority_rate([example.answers for example in self.test]),
            gap_closed=amplified.gain / few_shot.gain if few_shot.gain > 0 else None,
            versus_random=summary("amplified", "random").as_gain(),
            prompt_tokens_saved=1 - zero_shot.prompt_tokens / few_shot.prompt_tokens,
            results=rows,
            masks=[self._mask_record(category, saved[category], each) for category, each in found.items()],
            notes=self.notes + [_no_winner(category) for category, each in found.items() if not each.mask],
        )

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


def shuffled_control(mask: Mask, seed: int) -> Mask:
    """The same gains on neurons drawn at random."""
    order = torch.randperm(mask.gains.numel(), generator=torch.Generator().manual_seed(seed))
    return Mask(mask.gains.flatten()[order].view_as(mask.gains))


def _no_winner(category: str) -> str:
    rows = f"training rows of {category}" if category else "training rows"
    return (
        f"No cell scored above 0 on the {rows} that it was tried on, so there is no winner: "
        "the amplified row is the unmasked model's, and the random row has p = 0.25 and alpha = 1.7."
    )
