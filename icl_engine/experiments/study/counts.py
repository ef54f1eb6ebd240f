"""Counting a study's prompts, which also checks them. No weights load."""

from collections import Counter
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from itertools import chain

from icl_engine.choices import ORIGINAL
from icl_engine.errors import ArgumentError, Error
from icl_engine.evaluation.evaluate import requests
from icl_engine.execution.local.session import EngineSession
from icl_engine.execution.opening import open_session
from icl_engine.execution.remote.model import RemoteModel
from icl_engine.execution.session import Ask, Session, effective
from icl_engine.execution.store import key_of, open_store
from icl_engine.experiments.compare.given_masks import check_masks
from icl_engine.experiments.study.plan import LocalSource, ModelRuns, Planned, Runs
from icl_engine.results.row import WITH_INTERVENTION
from icl_engine.results.study import Counts, DryRun, TaskCounts
from icl_engine.tasks.demonstrations.choosing import stand_in

_TRAINING = "training"


def check_plan(plan: Planned) -> None:
    """Check what a dry run does, and also the keys, the weight files, the masks, the encoder and retrieved prompts."""
    for source in plan.sources:
        if isinstance(source, RemoteModel) and source.lacks_key:
            raise ArgumentError(
                f"{source.name} needs a key: set {source.api_key_env}, or choose models with --model"
            )
    dry_run(plan, retrieve=True)
    for source in plan.sources:
        if isinstance(source, LocalSource):
            source.checkpoint.stored  # noqa: B018 (downloads the weights, and reads their headers)
    for planned in plan.models:
        comparisons = (runs.decompose for runs in planned.runs.values())
        if masked := next((each for each in comparisons if each and each.masks), None):
            with _tokenising(planned) as session:
                check_masks(session, masked.masks)


@contextmanager
def _tokenising(planned: ModelRuns) -> Iterator[Session]:
    model = planned.source if isinstance(planned.source, RemoteModel) else planned.source.tokenising_engine()
    with open_store(None) as store, open_session(model, store) as session:
        yield session


def dry_run(plan: Planned, retrieve: bool = False) -> DryRun:
    """Count a study's prompts and tokens. A prompt that several runs share counts once, and one too long is refused."""
    counts = []
    for planned in plan.models:
        server = planned.source.api_base if isinstance(planned.source, RemoteModel) else None
        with _tokenising(planned) as session:
            for task, runs in planned.runs.items():
                try:
                    counted = _count(session, runs, retrieve)
                except Error as error:
                    raise type(error)(f"{task} on {planned.name}: {error}") from error
                counts.append(TaskCounts(model=planned.name, api_base=server, task=task, **dict(counted)))
    return DryRun(**dict(plan.describe()), dry_run=True, counts=counts, total=Counts.sum_of(counts))


def _asks(session: Session, runs: Runs, retrieve: bool) -> Iterator[tuple[Hashable, Ask]]:
    """Yield each request, with a key that tells it from others that have the same prompt and decoding."""
    for number, run in enumerate(runs.amplify):
        assert isinstance(session, EngineSession)
        run.check_options(session)
        conditions = run.conditions.listed(session, run.token_limit(session), retrieve)[0]
        tested = ((x, ask) for x in conditions for ask in requests(x, run.test, run.conditions.reference))
        for condition, ask in chain(tested, run.validation(session, conditions).asks(conditions)):
            # The mask and `combined` share their requests.
            apart: Hashable = (number, condition.seed) if condition.name in WITH_INTERVENTION else None
            if condition.name == "retrieval":  # random demonstrations may stand in for the retrieved ones
                apart = (condition.name, run.options.seed)
            yield apart, ask
        for training in run.training.values():
            yield from ((_TRAINING, ask) for ask in training.few_shot_asks(session))
    if comparison := runs.decompose:
        placement, limit = comparison.placement(session), comparison.token_limit(session)
        comparison.check_reuse(session)
        for _, race in comparison.set_races(session, placement):
            yield from ((None, ask) for ask in race.most_asks())
        for treatment in comparison.design.treatments:
            choice = treatment.demos or "random"
            # Prompts that only stand in for the real ones may equal those of another treatment.
            stands_in = treatment.style != ORIGINAL or choice != stand_in(choice)
            for condition in comparison.conditions(treatment, placement, limit, retrieve=retrieve):
                asks = requests(condition, comparison.test, comparison.reference)
                yield from ((treatment if stands_in else ask.intervention, ask) for ask in asks)


def _count(session: Session, runs: Runs, retrieve: bool) -> Counts:
    counted = Counter(dict.fromkeys(Counts.model_fields, 0) | {"runs": len(runs)})
    lengths: dict[str, int] = {}
    seen = set()
    for apart, ask in _asks(session, runs, retrieve):
        if (key := key_of(ask.prompt, ask.continuation)) not in lengths:
            lengths[key] = session.prompt_length(ask)
        if (whole := hash((key, effective(ask.decoding), ask.labels, apart))) in seen:
            continue
        seen.add(whole)
        if apart == _TRAINING:
            counted.update(training_prompts=1, training_tokens=lengths[key])
        else:
            sent = session.requests_for(ask)
            if ask.continuation:  # an API also gets the prompt alone, once for all its continuations
                sent = 1 if (alone := hash(key_of(ask.prompt))) in seen else sent
                seen.add(alone)
            counted.update(
                prompts=sent, prompt_tokens=sent * lengths[key], new_tokens=ask.decoding.max_new_tokens
            )
    for run in runs.amplify:
        if axes := run.options.grid:
            rows = sum(len(training.rows) for training in run.training.values())
            counted.update(grid_trials=len(axes.ps) * len(axes.alphas) * rows)
    return Counts(**counted)
