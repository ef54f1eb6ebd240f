"""Counting a study's prompts, which also checks them. No weights load."""

from collections import Counter
from collections.abc import Hashable, Iterator
from contextlib import contextmanager

from icl_engine.choices import ORIGINAL
from icl_engine.errors import ArgumentError, Error
from icl_engine.evaluation.judging import MASKED
from icl_engine.execution.local.session import EngineSession
from icl_engine.execution.opening import open_session
from icl_engine.execution.remote.model import RemoteModel
from icl_engine.execution.session import Ask, Session, effective
from icl_engine.execution.store import key_of, open_store
from icl_engine.experiments.study.plan import Lineup, LocalSource, Plan, Runs
from icl_engine.results.study import Counts, DryRun, TaskCounts
from icl_engine.scoring.control import DRAWS
from icl_engine.tasks.demonstrations.choosing import stand_in

_TRAINING = "training"


def check_plan(plan: Plan) -> None:
    """What a dry run leaves out too: the keys, the weight files, the masks, the encoder and retrieved prompts."""
    for source in plan.sources:
        if isinstance(source, RemoteModel) and source.lacks_key:
            raise ArgumentError(
                f"{source.name} needs a key: set {source.api_key_env}, or choose models with --model"
            )
    dry_run(plan, retrieve=True)
    for source in plan.sources:
        if isinstance(source, LocalSource):
            source.checkpoint.stored  # noqa: B018 (downloads the weights, and reads their headers)
    for lineup in plan.lineups:
        comparisons = (runs.decompose for runs in lineup.runs.values())
        if masked := next((each for each in comparisons if each and each.masks), None):
            with _tokenising(lineup) as session:
                masked.check(session)


@contextmanager
def _tokenising(lineup: Lineup) -> Iterator[Session]:
    model = lineup.source if isinstance(lineup.source, RemoteModel) else lineup.source.tokenising_engine()
    with open_store(None) as store, open_session(model, store) as session:
        yield session


def dry_run(plan: Plan, retrieve: bool = False) -> DryRun:
    """A prompt that several runs share counts once, and one that is too long is refused."""
    counts = []
    for lineup in plan.lineups:
        server = lineup.source.api_base if isinstance(lineup.source, RemoteModel) else None
        with _tokenising(lineup) as session:
            for task, runs in lineup.runs.items():
                try:
                    counted = _count(session, runs, retrieve)
                except Error as error:
                    raise type(error)(f"{task} on {lineup.name}: {error}") from error
                counts.append(TaskCounts(model=lineup.name, api_base=server, task=task, **dict(counted)))
    return DryRun(**dict(plan.describe()), dry_run=True, counts=counts, total=Counts.sum_of(counts))


def _asks(session: Session, runs: Runs, retrieve: bool) -> Iterator[tuple[Hashable, Ask]]:
    """Each ask, and what besides its prompt and decoding sets it apart."""
    for number, run in enumerate(runs.amplify):
        assert isinstance(session, EngineSession)
        run.check_options(session)
        form, limit = run.form(session), run.token_limit(session)
        for row, plans in run.evaluation.prompted(session, retrieve)[0].items():
            for draw in range(DRAWS if row == "random" else 1):
                apart: Hashable = (number, row, draw) if row in MASKED else None
                if row == "retrieval":  # its prompts may be stand-ins
                    apart = (row, run.options.seed)
                yield from ((apart, ask) for ask in run.evaluation.asks(form, row, plans, limit))
        for training in run.training.values():
            yield from ((_TRAINING, ask) for ask in training.few_shot_asks(session))
    if comparison := runs.decompose:
        asks = comparison.asks(
            comparison.placement(session), comparison.token_limit(session), retrieve=retrieve
        )
        for condition, ask in asks:
            # Their prompts are stand-ins, which may equal another condition's.
            choice = condition.demos or "random"
            stands_in = condition.style != ORIGINAL or choice != stand_in(choice)
            yield condition if stands_in else ask.intervention, ask


def _count(session: Session, runs: Runs, retrieve: bool) -> Counts:
    counted = Counter(dict.fromkeys(Counts.model_fields, 0) | {"runs": len(runs)})
    lengths: dict[str, int] = {}
    seen = set()
    for apart, ask in _asks(session, runs, retrieve):
        if (key := key_of(ask.prompt)) not in lengths:
            lengths[key] = session.prompt_length(ask)
        if (whole := hash((key, effective(ask.decoding), ask.labels, apart))) in seen:
            continue
        seen.add(whole)
        if apart == _TRAINING:
            counted.update(training_prompts=1, training_tokens=lengths[key])
        else:
            sent = session.requests_for(ask)
            counted.update(
                prompts=sent, prompt_tokens=sent * lengths[key], new_tokens=ask.decoding.max_new_tokens
            )
    for run in runs.amplify:
        if axes := run.options.grid:
            rows = sum(len(training.rows) for training in run.training.values())
            counted.update(grid_trials=len(axes.ps) * len(axes.alphas) * rows)
    return Counts(**counted)
