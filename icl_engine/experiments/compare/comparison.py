"""The decomposition experiment: each condition against a baseline, on the same test rows."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from pathlib import Path

from icl_engine.choices import ORIGINAL, ReadingName
from icl_engine.errors import ArgumentError, TaskError
from icl_engine.evaluation import notes
from icl_engine.evaluation.mistakes import errors_of
from icl_engine.evaluation.placement import placement_for, plain_note
from icl_engine.evaluation.readings import Answered, Readings, runs_of
from icl_engine.evaluation.recipes import Ingredients, write_recipe
from icl_engine.evaluation.recording import (
    asked_as,
    config_of,
    endings_of,
    task_record,
    usage_of,
)
from icl_engine.evaluation.token_limit import TokenLimit, token_limit
from icl_engine.execution.opening import Model, device_beside, open_session
from icl_engine.execution.ray.cluster import Cluster
from icl_engine.execution.remote.model import RemoteModel
from icl_engine.execution.session import Answer, Ask, Session
from icl_engine.execution.store import open_store
from icl_engine.experiments.compare.demonstrating import Demonstrating, reference_rows
from icl_engine.experiments.compare.design import Condition, Design, Run
from icl_engine.experiments.compare.given_masks import check_masks, load_masks
from icl_engine.experiments.compare.placement_trial import try_placements
from icl_engine.experiments.compare.rewrites import Rewrites, read_rewrites, rewrite
from icl_engine.experiments.results import Results
from icl_engine.files import PathLike
from icl_engine.methods.options import CompareOptions
from icl_engine.options import called_with, listed, values_of
from icl_engine.results.run import DecomposeResults, DecomposeRow, PlacementTrial, Response, stamp
from icl_engine.runtime.sampling import Decoding
from icl_engine.scoring.orders import Ordered, summarise_orders
from icl_engine.scoring.parsing.matching import majority_rate
from icl_engine.tasks.conflicts import conflicts_in
from icl_engine.tasks.demonstrations.retrieval import Retriever
from icl_engine.tasks.loading import load_task
from icl_engine.tasks.prompts import cut_continuation, without_ending
from icl_engine.tasks.sampling import take
from icl_engine.tasks.task import Example, Task, unseen_in_test
from icl_engine.tasks.wording import Wording

Answers = Mapping[Run, Answered]


@dataclass(frozen=True)
class _CompareCall(CompareOptions):
    model: Model
    task: Task | PathLike = "sample"
    _: KW_ONLY
    out: PathLike | None = None
    progress: bool = False
    rewriter: Model | None = None
    ray: Cluster | str | None = None


@called_with(_CompareCall)
def compare(call: _CompareCall) -> Results:
    """What `icl-engine decompose` does. With `out`, write that run folder, or go on with the run in it.

    `demos` may hold your own `function(query, pool, shots)`, which gives examples of the pool and may take a `seed`.
    `rewriter` restyles the demonstrations; by default `model` does. `ray` is the address of a Ray cluster to
    compute on. Where a list is taken, so is one value. A count of rows may be None, for all.
    """
    if call.ray and isinstance(call.model, RemoteModel):
        raise ArgumentError(f"Ray spreads the work of a local model, and {call.model.name} is a remote one")
    task = call.task if isinstance(call.task, Task) else load_task(call.task)
    experiment = Comparison(task, call, Retriever(call.encoder, device_beside(call.model, call.ray)))
    with open_store(call.out) as store:
        rewrites = None
        if call.rewriter:  # first and alone, as its workers hold the cluster
            with open_session(call.rewriter, store, call.progress, call.ray) as session:
                rewrites = experiment.rewrites(session)
        with open_session(call.model, store, call.progress, call.ray) as session:
            results = experiment.run(session, rewrites)
        if store.folder:
            results.save(store.folder)
    return results


class Comparison:
    """Making one checks all that can be checked with no model and no encoder."""

    def __init__(self, task: Task, options: CompareOptions, retriever: Retriever | None = None) -> None:
        if not task.test:
            raise TaskError(f"the task {task.name} is empty: it has no test examples")
        if listed(options.styles) != (ORIGINAL,) and task.kind != "generation":
            raise ArgumentError(f"styles apply to generation tasks, and {task.name} is of kind {task.kind}")
        if options.each_reading != ("free",) and task.kind != "labels":
            raise ArgumentError(
                f"ranked and calibrated reading need a task with labels, and {task.name} is of kind {task.kind}"
            )
        self.task = replace(task, train=take(task.train, options.train, options.seed))
        self.options = options
        self.rewrites_file = Path(options.rewrites).expanduser() if options.rewrites else None
        read_rewrites(self.rewrites_file)
        self.test = take(task.test, options.test, options.seed)
        self.repeated_rows = len(self.task.train) - len(unseen_in_test(self.task))
        self.retriever = retriever or Retriever(options.encoder)
        self.design = Design(self.task, options)
        self.masks, conditions = load_masks(self.design.masks), self.design.conditions
        self.tested = Demonstrating(self.task, self.test, self.retriever)
        for condition in conditions:
            plan = self.tested.shown(self.design.runs_of(condition)[0], retrieve=False)
            next(plan.prompts("turns", condition.lists_labels))
        reference: Sequence[Example] = ()
        if "calibrated" in options.each_reading:
            reference = reference_rows(task, self.task, self.test, conditions, options.seed)
        self.splits = {"test": self.tested, "training": Demonstrating(self.task, reference, self.retriever)}
        self.readings = Readings(self.task, options.each_reading, strict=False, reference_rows=reference)
        self.conflicts = conflicts_in(task)
        self.notes = notes.warned(
            notes.repeated_test_rows(self.test),
            notes.conflicting_labels(self.conflicts),
            *_design_notes(self.design),
        )
        if any(condition.shots for condition in conditions):
            self.notes += notes.warned(
                notes.repeated_rows(self.repeated_rows, "No query is shown a copy of its own text."),
                notes.missing_labels(task, self.task.train, task.train, self.test),
            )

    def placement(self, session: Session) -> str:
        """Before any trial. Masks are tried under the placement that `amplify` finds them under."""
        given = [placement_for(session, each, "system") for each in self.options.each_placement]
        return given[0] if given else placement_for(session, None, "turns" if self.masks else "system")

    def check(self, session: Session) -> None:
        """That the masks are this model's."""
        check_masks(session, self.masks)

    def _placement_trial(self, session: Session, limit: TokenLimit) -> PlacementTrial | None:
        options = self.options
        if options.placement or self.masks or session.is_paid or not session.takes_chats:
            return None
        # So that a prompt too long stops the run before any work.
        session.prompt_length(
            max((ask for _, ask in self.asks("system", limit)), key=lambda x: len(str(x.prompt)))
        )
        return try_placements(
            session,
            self.task,
            self.design.conditions,
            options.seed,
            self.retriever,
            options.max_new_tokens,
        )

    def token_limit(self, session: Session) -> TokenLimit:
        """It fits all the task's test rows, so that a larger sample of them reuses the stored responses."""
        tasks = [framing.wording.task for framing in self.design.framings]
        limits = [token_limit(session, task, task.test, self.options.max_new_tokens) for task in tasks]
        return max(limits, key=lambda limit: (limit.tokens, limit.note is not None))

    def _readings(self, wording: Wording) -> Readings:
        return replace(self.readings, task=wording.task)

    def asks(
        self, placement: str, limit: TokenLimit, rewrites: Rewrites | None = None, retrieve: bool = True
    ) -> Iterator[tuple[Condition, Ask]]:
        """Each run's test rows, then its reference rows. Without `retrieve`, random demonstrations stand in."""
        options = self.options
        for run in self.design.runs:
            condition, framing = run.condition, run.condition.framing
            mask, labels = self.masks.get(condition.mask or ""), self._readings(framing.wording).labels
            for split, demonstrating in self.splits.items():
                plan, decoding = demonstrating.shown(run, rewrites, retrieve), Decoding(0)
                if split == "test" and "free" in self.readings.names:
                    decoding = Decoding(
                        limit.tokens, options.temperature, options.top_k, options.top_p, run.seed
                    )
                prompts = plan.prompts(framing.placement or placement, condition.lists_labels)
                for index, prompt in enumerate(prompts):
                    name = f"{asked_as(split, index, plan.queries[index])}, {condition.name}"
                    yield condition, Ask(name, prompt, decoding, mask, limit.usual, labels)

    def rewrites(self, session: Session) -> Rewrites:
        """A file that the user names serves whoever wrote it. The run folder's serves its writer alone."""
        wanted = dict.fromkeys(
            (run.condition.style, example.answers[0])
            for run in self.design.runs
            if run.condition.style != ORIGINAL
            for shown in self.tested.chosen(run).shown
            for example in shown
        )
        if not wanted:
            return {}
        if self.rewrites_file:
            return rewrite(session, wanted, self.rewrites_file, self.task.max_new_tokens, by_any_model=True)
        path = session.folder / "rewrites.yaml" if session.folder else None
        return rewrite(session, wanted, path, self.task.max_new_tokens)

    def _answers(self, session: Session, placement: str, limit: TokenLimit, rewrites: Rewrites) -> Answers:
        given = iter(session.answer((ask for _, ask in self.asks(placement, limit, rewrites)), "Answering"))
        answers = {}
        for run in self.design.runs:
            framing = run.condition.framing
            read = (_as_read(framing.wording.task, x, framing.placement or placement) for x in given)
            answers[run] = Answered.taken(read, self.test, self.readings)
        return answers

    def _responses(self, run: Run, answered: Answered) -> list[Response]:
        wording = run.condition.framing.wording
        found = self._readings(wording).responses(
            run.condition.name, run.seed, wording.examples(self.test), *answered
        )
        return [replace(response, order=run.order) for response in found]

    def run(self, session: Session, rewrites: Rewrites | None = None) -> Results:
        self.check(session)
        task, design, limit, readings = self.task, self.design, self.token_limit(session), self.readings
        said = self.notes + notes.warned(plain_note(session, self.options.placement), limit.note)
        trial = self._placement_trial(session, limit)
        placement = "turns" if trial and trial.turns > trial.system else self.placement(session)
        rewrites = rewrites or self.rewrites(session)
        answers = self._answers(session, placement, limit, rewrites)
        responses = [
            response for run, answered in answers.items() for response in self._responses(run, answered)
        ]
        conditions = design.conditions
        rows = {
            (condition, reading): self._row(condition, reading, placement, answers, responses)
            for reading in readings.names
            for condition in conditions
        }
        few_shot = [condition.name for condition in conditions if condition.shots]
        advice = notes.CHECK_THE_TASK
        if session.takes_chats and len(self.options.each_placement) < 2:
            advice = f"The model may not follow demonstrations in the placement {placement}: try another --placement."
        said += notes.warned(
            notes.few_labels_given(task, responses, few_shot, advice),
            notes.unfinished_thinking(rows.values()),
        )
        said += notes.of_session(session)
        every = [answer for answered in answers.values() for part in answered for answer in part]
        baseline, *baseline_readings = (rows[design.baselines[0], reading] for reading in readings.names)
        record = DecomposeResults(
            **stamp(),
            kind="decompose",
            model=session.name,
            backend=session.backend,
            task=task_record(task),
            config=config_of(session, task, values_of(self.options) | design.config(placement)),
            baseline=baseline,
            baseline_readings=baseline_readings,
            other_baselines=[rows[x, reading] for reading in readings.names for x in design.baselines[1:]],
            results=[rows[condition, reading] for reading in readings.names for condition in design.asked],
            majority=majority_rate([x.answers for x in self.test]) if task.kind == "labels" else None,
            max_new_tokens=limit.tokens,
            repeated_rows=self.repeated_rows,
            conflicts=self.conflicts,
            placement_trial=trial,
            usage=usage_of(every, with_echoes=True),
            errors=[
                each
                for (condition, _), row in rows.items()
                for each in errors_of(condition.framing.wording.task, self.test, [row], responses)
            ],
            notes=_reading_notes(conditions, every) + said,
        )
        usable = {x.name: self._ingredients(x, answers, rewrites) for x in conditions if x.suits_new_texts}
        return Results(
            record,
            responses,
            self.masks,
            write_recipe(
                session, task, unseen_in_test(task), self.test, usable, self.options.seed, self.retriever
            ),
        )

    def _ingredients(self, condition: Condition, answers: Answers, rewrites: Rewrites) -> Ingredients:
        """Under its first seed and order."""
        first = self.design.runs_of(condition)[0]
        return replace(
            self.tested.ingredients(first, rewrites), offsets=self.readings.offsets(answers[first].reference)
        )

    def _row(
        self,
        condition: Condition,
        reading: ReadingName,
        placement: str,
        answers: Answers,
        responses: Sequence[Response],
    ) -> DecomposeRow:
        design, framing = self.design, condition.framing
        baseline, wording = design.baseline_of(condition), framing.wording
        every = [answer for run in design.runs_of(condition) for answer in answers[run].test]
        if reading != "free":  # nothing that the model wrote counts
            every = [Answer("", "stop", answer.echoed_tokens or answer.prompt_tokens, 0) for answer in every]
        own, before = (
            Ordered(runs_of(responses, x.name, reading), design.orders_of(x)) for x in (condition, baseline)
        )
        summary, by_order = summarise_orders(wording.task, wording.examples(self.test), own, before)
        return DecomposeRow(
            condition=condition.name,
            reading=reading,
            measured_from=baseline.name,
            placement=framing.placement or placement,
            setting=condition.setting,
            demos=str(condition.demos) if condition.demos else None,
            shots=condition.shots,
            style=condition.style,
            template=framing.template,
            label_words=framing.label_words,
            mask=condition.mask,
            seeds=list(design.seeds_of(condition)),
            orders=own.orders,
            order_accuracies=by_order,
            uses_gold_label=condition.uses_gold_label,
            **dict(summary),
            **dict(usage_of(every)),
            **endings_of(every),
        )


def _as_read(task: Task, answer: Answer, placement: str) -> Answer:
    """Without what follows the answer itself: a template's ending, and in plain text any further example."""
    if not answer.text:
        return answer
    text = cut_continuation(task, answer.text, answer.is_cut) if placement == "plain" else answer.text
    return replace(answer, text=without_ending(task, text), went_on=text.rstrip() != answer.text.rstrip())


def _design_notes(design: Design) -> Iterator[str]:
    if stale := dict.fromkeys(label for each in design.framings for label in each.wording.stale_labels):
        yield (
            f"The instruction names {', '.join(stale)}, for which the prompts have other words. "
            "Give an instruction that does not."
        )
    orders = {x.shots: design.orders_of(x) for x in design.conditions if x.shots}
    for shots in (shots for shots, count in orders.items() if count < design.options.orders):
        yield f"A {shots}-shot prompt is run in all the orders that it has, which is {orders[shots]}."


def _reading_notes(conditions: Sequence[Condition], answers: Sequence[Answer]) -> list[str]:
    found = []
    if any(condition.uses_gold_label for condition in conditions):
        found.append(
            "The homo and hetero choices read each query's gold label: they are probes, not methods."
        )
    if missing := [answer for answer in answers if answer.text is None]:
        found.append(
            f"{len(missing)} responses had no text. Their examples are left out, not counted as wrong."
        )
    if any(answer.is_cut for answer in missing):
        found.append("Hidden reasoning took every token of some responses. Raise --max-new-tokens.")
    return found
