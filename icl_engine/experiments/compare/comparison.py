"""The decomposition experiment: each condition against a baseline, on the same test rows."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from itertools import islice, product
from pathlib import Path

from icl_engine.choices import ORIGINAL, RELABELLINGS, REUSED, SELECTED, ReadingName
from icl_engine.errors import ArgumentError, TaskError
from icl_engine.evaluation import notes
from icl_engine.evaluation.condition import Condition
from icl_engine.evaluation.evaluate import evaluate, reference_rows, requests
from icl_engine.evaluation.held_out import held_out_rows
from icl_engine.evaluation.inputs import inputs_of, mask_digests
from icl_engine.evaluation.mistakes import errors_of
from icl_engine.evaluation.prompt_format import PromptFormat, placement_for, plain_note
from icl_engine.evaluation.recipes import save_conditions
from icl_engine.evaluation.rows import Evaluated, run_header
from icl_engine.evaluation.token_limit import TokenLimit, token_limit
from icl_engine.execution.opening import Model, check_takes_revision, device_beside, open_session
from icl_engine.execution.ray.cluster import Cluster
from icl_engine.execution.remote.model import RemoteModel
from icl_engine.execution.session import Answer, Session
from icl_engine.execution.store import open_store
from icl_engine.experiments.compare.design import Design, Treatment
from icl_engine.experiments.compare.given_masks import check_masks, load_masks
from icl_engine.experiments.compare.placement_trial import try_placements
from icl_engine.experiments.compare.rewrites import Rewrites, read_rewrites, rewrite
from icl_engine.experiments.compare.selection import CANDIDATES, SetRace, race_rows
from icl_engine.experiments.results import Results
from icl_engine.files import PathLike
from icl_engine.methods.options import CompareOptions
from icl_engine.options import called_with, listed, values_of
from icl_engine.results.inputs import RewriterRecord
from icl_engine.results.recipe import StoredRewrite
from icl_engine.results.row import Row, has_more_orders, row_name
from icl_engine.results.run import PlacementTrial, RunResults, Usage
from icl_engine.runtime.sampling import Decoding
from icl_engine.scoring.parsing.matching import majority_rate
from icl_engine.scoring.ranking import CALIBRATION_ROWS
from icl_engine.tasks.conflicts import conflicts_in
from icl_engine.tasks.demonstrations.choosing import stand_in
from icl_engine.tasks.demonstrations.plan import DemonstrationPlan
from icl_engine.tasks.demonstrations.retrieval import Retriever
from icl_engine.tasks.demonstrations.selector import Selector
from icl_engine.tasks.loading import load_task
from icl_engine.tasks.sampling import take
from icl_engine.tasks.task import Example, Task, by_category, require_one_label, unseen_in_test


@dataclass(frozen=True)
class _CompareCall(CompareOptions):
    model: Model
    task: Task | PathLike = "sample"
    _: KW_ONLY
    revision: str | None = None
    out: PathLike | None = None
    progress: bool = False
    rewriter: Model | None = None
    ray: Cluster | str | None = None


@called_with(_CompareCall)
def compare(call: _CompareCall) -> Results:
    """Measure what demonstrations buy, and split each gain into its factors, as `icl-engine decompose` does.

    Args:
        model: An engine, a `RemoteModel`, or the Hub id or folder of a model.
        task: A task, or whatever `load_task` takes.
        revision: A branch, a tag or a commit of `model`, if that is given by its Hub id.
        out: The run folder to write. A run that is there goes on from its stored work.
        progress: Show progress bars.
        rewriter: The model that restyles the demonstrations; by default `model`.
        ray: The address of a Ray cluster to compute on.

    `demos` may hold your own `function(query, pool, shots)`, which gives examples of the pool and may take a `seed`.
    Where a list is taken, so is one value. A count of rows may be None, for all.
    """
    if call.ray and isinstance(call.model, RemoteModel):
        raise ArgumentError(f"Ray spreads the work of a local model, and {call.model.name} is a remote one")
    check_takes_revision(call.model, call.revision)
    task = call.task if isinstance(call.task, Task) else load_task(call.task)
    experiment = Comparison(task, call, Retriever(call.encoder, device_beside(call.model, call.ray)))
    with open_store(call.out) as store:
        rewrites = None
        if call.rewriter:  # first and alone, as its workers hold the cluster
            with open_session(call.rewriter, store, call.progress, call.ray) as session:
                rewrites = experiment.rewritten_by(session)
        with open_session(call.model, store, call.progress, call.ray, call.revision) as session:
            results = experiment.run(session, rewrites)
        if store.folder:
            results.save(store.folder)
    return results


class Comparison:
    """One run of `compare`. Making it checks all that can be checked with no model and no encoder."""

    def __init__(self, task: Task, options: CompareOptions, retriever: Retriever | None = None) -> None:
        if not task.test:
            raise TaskError(f"the task {task.name} is empty: it has no test examples")
        if listed(options.styles) != (ORIGINAL,) and not task.scorer.takes_styles:
            raise ArgumentError(f"styles apply to generation tasks, and {task.name} is of kind {task.kind}")
        if options.each_reading != ("free",):
            require_one_label(task, "readings by likelihood")
        self.given_task = task
        self.rewriter: RewriterRecord | None = None
        self.task = replace(task, train=take(task.train, options.train, options.seed))
        self.options, self.has_sampled_pool = options, len(self.task.train) < len(task.train)
        self.rewrites_file = Path(options.rewrites).expanduser() if options.rewrites else None
        read_rewrites(self.rewrites_file)
        self.test = take(task.test, options.test, options.seed)
        self.repeated_rows = len(self.task.train) - len(unseen_in_test(self.task))
        self.retriever = retriever or Retriever(options.encoder)
        self.design = Design(self.task, options)
        self.masks, self._chosen = load_masks(self.design.masks), dict[Hashable, DemonstrationPlan]()
        self._winners: dict[tuple[int, int], int] = {}  # the selected candidate, by shots and seed
        for treatment in self.design.treatments:  # its first prompt shows whether it suits the task
            selector = self._selector(treatment, options.each_seed[0], retrieve=False)
            format = PromptFormat(treatment.framing.wording, "turns", treatment.lists_labels)
            next(format.prompts(selector.plan(self.test)))
        self.reference = self._reference_rows(task) if "calibrated" in options.each_reading else []
        raced = [treatment.shots for treatment in self.design.selected]
        self.race_rows = race_rows(self.task, self.test, max(raced), options.seed) if raced else ()
        self.conflicts = conflicts_in(task)
        self.notes = notes.warned(
            notes.repeated_test_rows(self.test),
            notes.conflicting_labels(self.conflicts),
            *_design_notes(self.design),
        )
        if any(treatment.shots for treatment in self.design.treatments):
            self.notes += notes.warned(
                notes.repeated_rows(self.repeated_rows, "No query is shown a copy of its own text."),
                notes.missing_labels(task, self.task.train, task.train, self.test),
            )

    def _selector(self, treatment: Treatment, seed: int, retrieve: bool = True) -> Selector:
        choice = treatment.demos or "random"
        return Selector(
            self.task,
            treatment.shots,
            seed,
            choice if retrieve else stand_in(choice),
            self.retriever,
            relabelling=treatment.setting if treatment.setting in RELABELLINGS else None,
            candidate=self._winners.get((treatment.shots, seed), 0) if choice == SELECTED else 0,
            memo=self._chosen,  # so that treatments that differ in form alone get the same demonstrations
        )

    def _reference_rows(self, whole: Task) -> list[Example]:
        """Draw the rows that calibrate from the `whole` task, since `--train` may leave only the demonstrations."""
        choices = {(x.shots, stand_in(x.demos)) for x in self.design.treatments if x.demos and x.shots}

        def have_demonstrations(rows: Sequence[Example]) -> bool:
            try:
                for shots, choice in choices:
                    Selector(self.task, shots, 0, choice).plan(rows)
            except TaskError:  # no row is left to take a query's own place
                return False
            return True

        rows = reference_rows(whole, unseen_in_test(whole), self.test, CALIBRATION_ROWS, self.options.seed)
        if not have_demonstrations(rows):
            rows = [row for row in rows if have_demonstrations([row])]
        if lacking := by_category(whole, self.test).keys() - by_category(whole, rows).keys():
            where = f"{min(lacking)} in {whole.name}" if min(lacking) else whole.name
            raise TaskError(
                f"calibrated reading needs training inputs besides the demonstrations, and {where} has none"
            )
        return rows

    def placement(self, session: Session) -> str:
        """Return the placement before any trial. Masks get the one that `amplify` finds them under."""
        given = [placement_for(session, each, "system") for each in self.options.each_placement]
        return given[0] if given else placement_for(session, None, "turns" if self.masks else "system")

    def _placement_trial(self, session: Session, limit: TokenLimit) -> PlacementTrial | None:
        if self.options.placement or self.masks or session.is_paid or not session.takes_chats:
            return None
        conditions = (x for each in self.design.treatments for x in self.conditions(each, "system", limit))
        asks = (ask for condition in conditions for ask in requests(condition, self.test, self.reference))
        session.prompt_length(
            max(asks, key=lambda ask: len(str(ask.prompt)))
        )  # refuse one too long before any work
        return try_placements(session, self.task, self.design, self.retriever)

    def check_reuse(self, session: Session) -> None:
        """Refuse a model that cannot reuse encodings, if any treatment needs that."""
        if any(treatment.is_approximate for treatment in self.design.treatments):
            session.check_reuse()

    def set_races(self, session: Session, placement: str) -> Iterator[tuple[tuple[int, int], SetRace]]:
        """Yield a race for each number of shots and seed of `selected`. Its winner serves every form and setting."""
        if not (selected := self.design.selected):
            return
        setting = "di+icl" if all(each.lists_labels for each in selected) else "icl"
        framing, options = selected[0].framing, self.options
        limit = token_limit(session, framing.wording.task, self.race_rows, options.max_new_tokens)
        # A race has no rows to calibrate on.
        reading: ReadingName = "ranked" if (first := options.each_reading[0]) == "calibrated" else first
        for shots in dict.fromkeys(each.shots for each in selected):
            for each in self.conditions(Treatment(framing, setting, SELECTED, shots), placement, limit):
                if not each.order:
                    race = SetRace(session, replace(each, readings=(reading,)), self.race_rows)
                    yield (shots, each.selector.seed), race

    def token_limit(self, session: Session) -> TokenLimit:
        """Return a limit that fits all the task's test rows, so that a larger sample reuses the stored responses."""
        tasks = [framing.wording.task for framing in self.design.framings]
        limits = [token_limit(session, task, task.test, self.options.max_new_tokens) for task in tasks]
        return max(limits, key=lambda limit: (limit.tokens, limit.note is not None))

    def conditions(
        self,
        treatment: Treatment,
        placement: str,
        limit: TokenLimit,
        rewrites: Rewrites | None = None,
        retrieve: bool = True,
    ) -> Iterator[Condition]:
        """Yield a condition for each seed and order. Without `retrieve`, random demonstrations stand in."""
        options, framing = self.options, treatment.framing
        restyled = {old: new for (style, old), new in (rewrites or {}).items() if style == treatment.style}
        masked = by_category(self.task, self.test) if treatment.mask else ()
        for seed, order in self.design.draws_of(treatment):
            yield Condition(
                treatment.name,
                PromptFormat(framing.wording, framing.placement or placement, treatment.lists_labels),
                replace(self._selector(treatment, seed, retrieve), rewrites=restyled, order=order or 0),
                Decoding(limit.tokens, options.temperature, options.top_k, options.top_p, seed),
                limit.usual,
                options.each_reading,
                interventions=dict.fromkeys(masked, self.masks.get(treatment.mask or "")),
                mask_name=treatment.mask,
                fitted=self.race_rows if treatment.demos == SELECTED and treatment.shots else (),
                seed=seed,
                order=order,
            )

    def _to_rewrite(self) -> list[tuple[str, str]]:
        """List each style with each answer that is shown in it."""
        styled = (each for each in self.design.treatments if each.style != ORIGINAL)
        return list(dict.fromkeys((x.style, row.answers[0]) for x in styled for row in self._shown_in(x)))

    def rewritten_by(self, session: Session) -> Rewrites:
        """Return the rewrites of another model than the run's own, and record that model."""
        if rewrites := self.rewrites(session):
            identity = dict(session.identity)
            self.rewriter = RewriterRecord(model=session.name, commit=session.commit, identity=identity)
        return rewrites

    def rewrites(self, session: Session) -> Rewrites:
        """Restyle the demonstrations' answers. The run folder's file serves only the model that wrote it."""
        if not (wanted := self._to_rewrite()):
            return {}
        if self.rewrites_file:
            return rewrite(session, wanted, self.rewrites_file, self.task.max_new_tokens, by_any_model=True)
        path = session.folder / "rewrites.yaml" if session.folder else None
        return rewrite(session, wanted, path, self.task.max_new_tokens)

    def _shown_in(self, treatment: Treatment) -> Iterator[Example]:
        """Yield each example that the treatment gives the model. Before a race, that may be any candidate's."""
        is_open = treatment.demos == SELECTED and not self._winners
        for seed, candidate in product(self.design.seeds_of(treatment), range(CANDIDATES if is_open else 1)):
            selector = self._selector(treatment, seed)
            yield from (
                (replace(selector, candidate=candidate) if is_open else selector).plan(self.test).examples
            )

    def run(self, session: Session, rewrites: Rewrites | None = None) -> Results:
        check_masks(session, self.masks)
        self.check_reuse(session)
        task, design, readings = self.task, self.design, self.options.each_reading
        limit = self.token_limit(session)
        said = self.notes + notes.warned(plain_note(session, self.options.placement), limit.note)
        trial = self._placement_trial(session, limit)
        placement = "turns" if trial and trial.turns > trial.system else self.placement(session)
        self._winners = {key: race.winner() for key, race in self.set_races(session, placement)}
        rewrites = rewrites or self.rewrites(session)

        conditions = [
            x for each in design.treatments for x in self.conditions(each, placement, limit, rewrites)
        ]
        said += notes.warned(*dict.fromkeys(notes.little_reuse(x, self.test) for x in conditions))
        passes = evaluate(session, conditions, self.test, self.reference)
        remaining = iter(passes)
        evaluated = {
            x: Evaluated(
                list(islice(remaining, len(design.draws_of(x)))),
                design.orders_of(x),
                has_more_orders(x.shots, design.orders_of(x)),
            )
            for x in design.treatments
        }

        rows = [self._row(each, reading, evaluated) for reading in readings for each in design.by_baseline]
        responses = [response for one in passes for response in one.responses]
        answers = [answer for one in passes for answer in (*one.answers, *one.reference_answers)]
        advice = notes.CHECK_THE_TASK
        if session.takes_chats and len(self.options.each_placement) < 2:
            advice = f"The model may not follow demonstrations in the placement {placement}: try another --placement."
        said += notes.warned(
            notes.few_labels_given(task, responses, [x.name for x in design.treatments if x.shots], advice),
            notes.unfinished_thinking(rows),
        )
        given = {"masks": mask_digests(self.masks), "rewriter": self.rewriter}
        record = RunResults(
            **run_header(session, task, values_of(self.options) | design.config(placement)),
            inputs=inputs_of(session, self.given_task, self.retriever, self.options.seed, **given),
            kind="decompose",
            majority=majority_rate([x.answers for x in self.test]) if task.scorer.classifies else None,
            max_new_tokens=limit.tokens,
            repeated_rows=self.repeated_rows,
            conflicts=self.conflicts,
            placement_trial=trial,
            usage=_usage(answers),
            rows=rows,
            asked=[row_name(each.name, reading) for reading in readings for each in design.asked],
            errors=[
                x for reading in readings for each in evaluated.values() for x in errors_of(each, reading)
            ],
            notes=_reading_notes(design, len(self.race_rows), answers) + said + notes.of_session(session),
        )
        usable = [each.condition for treatment, each in evaluated.items() if treatment.suits_new_texts]
        spare, selected_on = (
            replace(task, train=unseen_in_test(task)),
            [x for each in usable for x in each.fitted],
        )
        held_out = held_out_rows(spare, list(by_category(task, self.test)), selected_on, self.options.seed)
        recipe = save_conditions(session, task, usable, self.test, held_out, self.retriever)
        if shown := [
            StoredRewrite(style=s, original=x, rewrite=rewrites[s, x]) for s, x in self._to_rewrite()
        ]:
            recipe = recipe.model_copy(update={"rewrites": shown})
        return Results(record, responses, self.masks, recipe)

    def _row(self, treatment: Treatment, reading: ReadingName, evaluated: dict[Treatment, Evaluated]) -> Row:
        design, own, seeds = self.design, evaluated[treatment], self.design.seeds_of(treatment)
        return own.row(
            evaluated[design.baseline_of(treatment)],
            reading,
            placement=own.condition.format.placement,
            setting=treatment.setting,
            demos=str(treatment.demos) if treatment.demos else None,
            shots=treatment.shots,
            style=treatment.style,
            template=treatment.framing.template,
            label_words=treatment.framing.label_words,
            mask=treatment.mask,
            seeds=list(seeds),
            draws=len(seeds) if design.is_drawn(treatment) else 0,
            has_sampled_pool=self.has_sampled_pool and treatment.shots > 0,
            orders=own.repeats,
            order_accuracies=None,
            uses_gold_label=treatment.uses_gold_label,
            **({"is_approximate": True} if treatment.is_approximate else {}),
        ).by_order()


def _usage(answers: Sequence[Answer]) -> Usage:
    """Count the tokens of the answers. Queries with the same demonstrations share their content-free prompts."""
    content_free = {tuple(x.label_logprobs): x for answer in answers for x in answer.content_free}
    every = [*answers, *content_free.values(), *(x for answer in answers for x in answer.channel)]
    return Usage(
        prompt_tokens=sum(answer.prompt_tokens + answer.echoed_tokens for answer in every),
        completion_tokens=sum(answer.completion_tokens for answer in every),
    )


def _design_notes(design: Design) -> Iterator[str]:
    if stale := dict.fromkeys(label for each in design.framings for label in each.wording.stale_labels):
        yield (
            f"The instruction names {', '.join(stale)}, for which the prompts have other words. "
            "Give an instruction that does not."
        )
    orders = {x.shots: design.orders_of(x) for x in design.treatments if x.shots}
    for shots in (shots for shots, count in orders.items() if count < design.options.orders):
        yield f"A {shots}-shot prompt is run in all the orders that it has, which is {orders[shots]}."


def _reading_notes(design: Design, race_rows: int, answers: Sequence[Answer]) -> list[str]:
    found = []
    if any(treatment.uses_gold_label for treatment in design.treatments):
        found.append(
            "The homo and hetero choices read each query's gold label: they are probes, not methods."
        )
    if any(treatment.is_approximate for treatment in design.treatments):
        found.append(
            f"{REUSED} is an approximation of retrieval: each demonstration is encoded once, after the training rows "
            "nearest to it, and its keys are moved into the prompts."
        )
    if race_rows:
        found.append(
            f"Each {SELECTED} set is the best of {CANDIDATES} in a race on {race_rows} training rows, "
            "so it rests on more labels than it shows."
        )
    if missing := [answer for answer in answers if answer.text is None]:
        found.append(
            f"{len(missing)} responses had no text. Their examples are left out, not counted as wrong."
        )
    if any(answer.is_cut for answer in missing):
        found.append("Hidden reasoning took every token of some responses. Raise --max-new-tokens.")
    return found
