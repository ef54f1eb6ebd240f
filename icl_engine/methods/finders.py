"""From training rows to a mask or a vector: by scores and a search, or by a method's own function."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from icl_engine.evaluation.condition import Condition
from icl_engine.execution.local.session import EngineSession
from icl_engine.execution.session import Intervention
from icl_engine.methods.catalog import METHODS, Axes
from icl_engine.methods.favouring import favoured
from icl_engine.methods.options import AmplifyOptions
from icl_engine.methods.scores import ScoringInputs, score
from icl_engine.methods.search.grid import search_grid
from icl_engine.methods.training import TrainingSet
from icl_engine.results.run import CellRecord, GridRecord, TuningRecord, VectorRecord
from icl_engine.runtime.interventions.mask import Mask, ranks, tie_at_cut, top_gains
from icl_engine.runtime.targets import Texts
from icl_engine.tasks.demonstrations.retrieval import Retriever
from icl_engine.tasks.task import Example, by_category, text_key

FIXED_CELL = (0.25, 1.7)  # the paper's random baseline
Groups = Sequence[Texts]  # other tasks' prompts, for a method that contrasts tasks


@dataclass(frozen=True)
class Found:
    """What a method found for one category, with the record of how it did."""

    intervention: Intervention | None  # None where no cell scored above 0
    grid: GridRecord | None = None
    tuning: TuningRecord | None = None
    vector: VectorRecord | None = None
    note: str | None = None


def find(session: EngineSession, training: TrainingSet, others: Groups | None = None) -> Found:
    for ask in training.few_shot_asks(session):  # so that a row too long is named before any work
        session.prompt_length(ask)
    if axes := training.options.grid:
        return _searched(session, training, axes, others)
    return training.method.load()(session, training)


def found_again(
    session: EngineSession,
    condition: Condition,
    rows: Sequence[Example],
    options: AmplifyOptions,
    retriever: Retriever,
    others: Groups | None = None,
) -> Condition | None:
    """Return the condition of a mask or a vector that is found on these rows alone, or None if they are too few.

    Any search is a race, since this mask only stands in for the run's own on held-out rows.
    """
    task = replace(condition.format.wording.original, train=tuple(rows))
    grouped = by_category(task, rows)
    own = {category: grouped.get(category, []) for category in condition.interventions}
    # A query is never shown a copy of its own text.
    most_shots = min(
        len(each) - max(Counter(map(text_key, each)).values(), default=0) for each in own.values()
    )
    if most_shots < options.chosen_method.least_shots:
        return None
    options, share = replace(options, shots=min(options.shots, most_shots)), len(rows) / len(condition.fitted)
    if options.grid and options.search != "race":
        options = replace(options, search="race", screen=bool(options.screen))
    found = {
        category: find(session, TrainingSet(task, each, options, retriever, share), others).intervention
        for category, each in own.items()
    }
    again = replace(condition, interventions=found, fitted=rows)
    return favoured(session, again) if condition.favour else again


def _searched(session: EngineSession, training: TrainingSet, axes: Axes, others: Groups | None) -> Found:
    options, decoding = training.options, training.decoding(session)
    zero_shot = training.prompts(session, training.zero_shot)
    prompts = training.prompts(session, training.few_shot) if training.reads_few_shot else zero_shot
    inputs = ScoringInputs(
        prompts,
        training.answers,
        options.statistic,
        options.weight,
        others or [zero_shot],
        options.seed,
        training.format(session).end_of_answer,
    )
    scores, search = score(session, training.method, inputs), options.search or "exact"
    ranked = ranks(scores, options.each_layer)
    limits = decoding.max_new_tokens, decoding.stop
    grid = search_grid(session, zero_shot, training.answers, ranked, *axes, search, *limits, options.screen)
    cells = [CellRecord(p=cell.p, alpha=cell.alpha, accuracy=cell.accuracy) for cell in grid.cells]
    record = GridRecord(search=search, loss_bound=grid.loss_bound, trials=grid.trials, cells=cells)
    if grid.screened:
        record = record.model_copy(update={"rechecked": grid.rechecked})
    if not grid.best:
        return Found(None, record)
    p, alpha, _ = grid.best
    mask = Mask(top_gains(ranked, p, alpha), p=p, alpha=alpha)
    return Found(mask, record, note=tie_at_cut(scores, ranked, p))


def random_fixed(session: EngineSession, training: TrainingSet) -> Found:
    return Found(fixed_random_mask(session, training.options.seed))


def fixed_random_mask(session: EngineSession, seed: int, layers: Sequence[int] | None = None) -> Mask:
    return Mask.top(
        score(session, METHODS["random"], ScoringInputs([], seed=seed)), *FIXED_CELL, layers=layers
    )
