"""From training rows to a mask: by scores and a search, or by a method's own function."""

from collections.abc import Sequence
from dataclasses import dataclass

from icl_engine.execution.local import EngineSession
from icl_engine.execution.session import Answer, Ask
from icl_engine.experiments.recording import asked_as
from icl_engine.experiments.training import Form, Training
from icl_engine.methods import METHODS, Axes
from icl_engine.neurons.grid import search_grid
from icl_engine.neurons.mask import Mask, ranks, tie_at_cut, top_gains
from icl_engine.neurons.scores import Scoring, score
from icl_engine.neurons.targets import Target, Texts, answer_targets, continuation_target
from icl_engine.neurons.tuning import tune
from icl_engine.results.run import CellRecord, GridRecord, TuningRecord
from icl_engine.runtime.engine import Engine
from icl_engine.runtime.sampling import Decoding
from icl_engine.tasks.demonstration_plan import DemonstrationPlan

FIXED_CELL = (0.25, 1.7)  # the paper's random baseline
Groups = Sequence[Texts]  # other tasks' prompts, for a method that contrasts tasks


@dataclass(frozen=True)
class Found:
    mask: Mask | None  # None where no cell scored above 0
    grid: GridRecord | None = None
    tuning: TuningRecord | None = None
    note: str | None = None


def find_mask(session: EngineSession, training: Training, others: Groups | None = None) -> Found:
    for ask in training.few_shot_asks(session):  # so that a row too long is named before any work
        session.prompt_length(ask)
    if axes := training.options.grid:
        return _searched(session, training, axes, others)
    return training.method.load()(session, training)


def _searched(session: EngineSession, training: Training, axes: Axes, others: Groups | None) -> Found:
    options, form = training.options, training.form(session)
    zero_shot = form.prompts(training.zero_shot)
    prompts = form.prompts(training.few_shot) if training.reads_few_shot else zero_shot
    scoring = Scoring(
        prompts,
        training.answers,
        options.statistic,
        options.weight,
        others or [zero_shot],
        options.seed,
        form.end_of_answer,
    )
    scores, search = score(session, training.method, scoring), options.search or "exact"
    ranked = ranks(scores, options.each_layer)
    grid = search_grid(
        session, zero_shot, training.answers, ranked, *axes, search, training.token_limit(session), form.stops
    )
    cells = [CellRecord(p=cell.p, alpha=cell.alpha, accuracy=cell.accuracy) for cell in grid.cells]
    record = GridRecord(search=search, loss_bound=grid.loss_bound, trials=grid.trials, cells=cells)
    if not grid.best:
        return Found(None, record)
    p, alpha, _ = grid.best
    return Found(
        Mask(top_gains(ranked, p, alpha), p=p, alpha=alpha), record, note=tie_at_cut(scores, ranked, p)
    )


def tuned(session: EngineSession, training: Training) -> Found:
    form = training.form(session)
    targets = answer_targets(
        session.engine, form.prompts(training.zero_shot), training.answers, form.end_of_answer
    )
    labels = [answers[0] for answers in training.answers] if training.task.kind == "labels" else []
    return _tuned_on(session, targets, training.options.seed, labels)


def distilled(session: EngineSession, training: Training) -> Found:
    """The targets are the model's own few-shot responses. No answer is read but the demonstrations'."""
    engine, task, shown = session.engine, training.task, training.demonstrations
    unlabelled = [row for row in training.rows if row.text not in {example.text for example in shown}]
    few_shot = DemonstrationPlan(task, unlabelled, [shown] * len(unlabelled))
    form = training.form(session)
    decoding = Decoding(training.token_limit(session), stop=form.stops)
    asks = [
        Ask(asked_as("training", index, row), chat, decoding)
        for index, (row, chat) in enumerate(zip(unlabelled, form.prompts(few_shot), strict=True))
    ]
    taught = session.answer(asks, "Predicting with demonstrations")
    shown_alone = form.prompts(DemonstrationPlan.choose(task, shown))
    targets = answer_targets(engine, shown_alone, [x.answers for x in shown], form.end_of_answer)
    end_of_turn = targets[0].tokens[-1:].tolist()  # the template's, which need not be the tokenizer's EOS
    prompts = form.prompts(DemonstrationPlan.choose(task, unlabelled))
    for index, tokens in enumerate(engine.tokenise(prompts)):
        prompt, answer = prompts[index], taught[index]
        ending: list[int] = []
        if answer.finish_reason == "stop":
            ending = _plain_ending(engine, prompt, answer, form) if isinstance(prompt, str) else end_of_turn
        targets.append(continuation_target(engine, tokens, [*answer.token_ids, *ending], index))
    return _tuned_on(session, targets, training.options.seed)


def _plain_ending(engine: Engine, prompt: str, answer: Answer, form: Form) -> list[int]:
    """The end of the answer, after any text that shared a token with the stop."""
    said = engine.tokenizer.decode(answer.token_ids)
    rest = str(answer.text).removeprefix(said)
    return engine.tokenizer.encode_after(prompt + said, rest + form.end_of_answer)


def _tuned_on(session: EngineSession, targets: list[Target], seed: int, labels: Sequence[str] = ()) -> Found:
    tuning = tune(session, targets, seed, labels)
    return Found(
        Mask(tuning.gains), tuning=TuningRecord(steps=tuning.steps, held_out_losses=tuning.held_out_losses)
    )


def random_fixed(session: EngineSession, training: Training) -> Found:
    return Found(fixed_random_mask(session, training.options.seed))


def fixed_random_mask(session: EngineSession, seed: int, layers: Sequence[int] | None = None) -> Mask:
    return Mask.top(score(session, METHODS["random"], Scoring([], seed=seed)), *FIXED_CELL, layers=layers)
