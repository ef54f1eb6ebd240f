"""The decomposition experiment: each condition against zero-shot, on the same test rows."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, asdict, dataclass, replace
from itertools import islice
from pathlib import Path

from icl_engine.analysis.matching import majority_rate
from icl_engine.analysis.summary import summarise
from icl_engine.choices import ORIGINAL
from icl_engine.errors import ArgumentError, TaskError
from icl_engine.execution.cluster import Cluster
from icl_engine.execution.opening import Model, open_session
from icl_engine.execution.remote import RemoteModel
from icl_engine.execution.session import Answer, Ask, Session
from icl_engine.execution.store import open_store
from icl_engine.experiments import notes
from icl_engine.experiments.conditions import ZERO_SHOT, Condition, conditions_of, seeds_of
from icl_engine.experiments.options import CompareOptions
from icl_engine.experiments.placement import placement_for, plain_note, try_placements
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
from icl_engine.experiments.rewrites import Rewrites, read_rewrites, rewrite
from icl_engine.experiments.token_limit import TokenLimit, token_limit
from icl_engine.files import PathLike
from icl_engine.options import called_with, listed, values_of
from icl_engine.results.run import DecomposeResults, DecomposeRow, PlacementTrial, Response, stamp
from icl_engine.runtime.sampling import Decoding
from icl_engine.tasks.demonstration_plan import DemonstrationPlan
from icl_engine.tasks.loading import load_task
from icl_engine.tasks.prompts import cut_continuation
from icl_engine.tasks.retrieval import Retriever
from icl_engine.tasks.sampling import take
from icl_engine.tasks.task import Task, unseen_in_test

Answers = Mapping[Condition, Sequence[Sequence[Answer]]]  # [seeds][examples]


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

    `rewriter` restyles the demonstrations; by default `model` does. `ray` is the address of a Ray cluster to
    compute on. Where a list is taken, so is one value. A count of rows may be None, for all.
    """
    if call.ray and isinstance(call.model, RemoteModel):
        raise ArgumentError(f"Ray spreads the work of a local model, and {call.model.name} is a remote one")
    experiment = Comparison(call.task if isinstance(call.task, Task) else load_task(call.task), call)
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
        self.task = replace(task, train=take(task.train, options.train, options.seed))
        self.options = options
        self.rewrites_file = Path(options.rewrites).expanduser() if options.rewrites else None
        read_rewrites(self.rewrites_file)
        self.test = take(task.test, options.test, options.seed)
        self.repeated_rows = len(self.task.train) - len(unseen_in_test(self.task))
        self.retriever = retriever or Retriever(options.encoder)
        self._plans: dict[tuple[str, int, int], DemonstrationPlan] = {}  # by choice, shots and seed
        self.conditions = conditions_of(options)
        conditions = dict.fromkeys([ZERO_SHOT, *self.conditions])
        self.runs = [(condition, seed) for condition in conditions for seed in seeds_of(condition, options)]
        for condition in conditions:
            plan = self._plan(condition, options.each_seed[0], retrieve=False)
            next(plan.prompts("turns", condition.lists_labels))
        self.notes = notes.warned(notes.repeated_test_rows(self.test))
        if any(condition.shots for condition in conditions):
            self.notes += notes.warned(
                notes.repeated_rows(self.repeated_rows, "No query is shown a copy of its own text."),
                notes.missing_labels(task, self.task.train, task.train, self.test),
            )

    def _plan(self, condition: Condition, seed: int, retrieve: bool = True) -> DemonstrationPlan:
        choice = condition.demos or "random"
        choice = choice if retrieve else choice.replace("retrieval", "random")
        if (key := (choice, condition.shots, seed)) not in self._plans:
            self._plans[key] = DemonstrationPlan.choose(
                self.task, self.test, condition.shots, seed, choice, self.retriever
            )
        plan = self._plans[key]
        return plan.with_wrong_labels(seed) if condition.setting == "wrong-labels" else plan

    def placement(self, session: Session) -> str:
        """Before any trial."""
        return placement_for(session, self.options.placement, "system")

    def _placement_trial(self, session: Session, limit: TokenLimit) -> PlacementTrial | None:
        options = self.options
        if options.placement or session.is_paid or not session.takes_chats:
            return None
        # So that a prompt too long stops the run before any work.
        session.prompt_length(max(self.asks("system", limit), key=lambda x: len(str(x.prompt))))
        return try_placements(
            session, self.task, self.conditions, options.seed, self.retriever, options.max_new_tokens
        )

    def token_limit(self, session: Session) -> TokenLimit:
        """It fits all the task's test rows, so that a larger sample of them reuses the stored responses."""
        return token_limit(session, self.task, self.task.test, self.options.max_new_tokens)

    def asks(
        self, placement: str, limit: TokenLimit, rewrites: Rewrites | None = None, retrieve: bool = True
    ) -> Iterator[Ask]:
        """Every run's, one after another. Without `retrieve`, random demonstrations stand in, for counting."""
        options = self.options
        for condition, seed in self.runs:
            decoding = Decoding(limit.tokens, options.temperature, options.top_k, options.top_p, seed)
            plan = self._plan(condition, seed, retrieve)
            if rewrites and condition.style != ORIGINAL:
                plan = plan.with_answers(
                    {x: new for (style, x), new in rewrites.items() if style == condition.style}
                )
            for index, prompt in enumerate(plan.prompts(placement, condition.lists_labels)):
                name = f"{asked_as('test', index, self.test[index])}, {condition.name}"
                yield Ask(name, prompt, decoding, usual_limit=limit.usual)

    def rewrites(self, session: Session) -> Rewrites:
        """A file that the user names serves whoever wrote it. The run folder's serves its writer alone."""
        wanted = dict.fromkeys(
            (condition.style, example.answers[0])
            for condition, seed in self.runs
            if condition.style != ORIGINAL
            for shown in self._plan(condition, seed).shown
            for example in shown
        )
        if not wanted:
            return {}
        if self.rewrites_file:
            return rewrite(session, wanted, self.rewrites_file, self.task.max_new_tokens, by_any_model=True)
        path = session.folder / "rewrites.yaml" if session.folder else None
        return rewrite(session, wanted, path, self.task.max_new_tokens)

    def run(self, session: Session, rewrites: Rewrites | None = None) -> Results:
        task, limit = self.task, self.token_limit(session)
        said = self.notes + notes.warned(plain_note(session, self.options.placement), limit.note)
        trial = self._placement_trial(session, limit)
        placement = "turns" if trial and trial.is_clear else self.placement(session)
        flat = session.answer(self.asks(placement, limit, rewrites or self.rewrites(session)), "Answering")
        if placement == "plain":
            flat = [_without_continuation(task, answer) for answer in flat]
        answers: dict[Condition, list[list[Answer]]] = {}
        responses: list[Response] = []
        remaining = iter(flat)
        for condition, seed in self.runs:
            answers.setdefault(condition, []).append(run := list(islice(remaining, len(self.test))))
            responses += response_records(task, condition.name, seed, self.test, run, strict=False)
        rows = {condition: self._row(condition, answers) for condition in answers}
        few_shot = [condition.name for condition in answers if condition.shots]
        advice = notes.CHECK_THE_TASK
        if session.takes_chats:
            advice = f"The model may not follow demonstrations in the placement {placement}: try another --placement."
        said += notes.warned(
            notes.few_labels_given(task, responses, few_shot, advice),
            notes.unfinished_thinking(rows.values()),
            *session.notes,
        )
        record = DecomposeResults(
            **stamp(),
            kind="decompose",
            model=session.name,
            backend=session.backend,
            task=task_record(task),
            config=config_of(session, task, values_of(self.options) | {"placement": placement}),
            baseline=rows[ZERO_SHOT],
            results=[rows[condition] for condition in self.conditions],
            majority=majority_rate([x.answers for x in self.test]) if task.kind == "labels" else None,
            max_new_tokens=limit.tokens,
            repeated_rows=self.repeated_rows,
            placement_trial=trial,
            usage=usage_of(flat),
            notes=_reading_notes(self.conditions, flat) + said,
        )
        return Results(record, responses)

    def _row(self, condition: Condition, answers: Answers) -> DecomposeRow:
        every = [answer for run in answers[condition] for answer in run]
        return DecomposeRow(
            condition=condition.name,
            **asdict(condition),
            seeds=list(seeds_of(condition, self.options)),
            uses_gold_label=condition.uses_gold_label,
            **dict(
                summarise(self.task, self.test, texts_of(answers[condition]), texts_of(answers[ZERO_SHOT]))
            ),
            **dict(usage_of(every)),
            **endings_of(every),
        )


def _without_continuation(task: Task, answer: Answer) -> Answer:
    if not answer.text:
        return answer
    text = cut_continuation(task, answer.text, answer.is_cut)
    return replace(answer, text=text, went_on=text != answer.text.rstrip())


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
