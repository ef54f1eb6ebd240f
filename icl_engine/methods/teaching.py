"""The methods that train free gains, and what each learns from."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from icl_engine.execution.local.session import EngineSession
from icl_engine.execution.session import Answer, fits
from icl_engine.methods.finders import Found
from icl_engine.methods.training import TrainingSet
from icl_engine.methods.tuning import TrainingExample, tune
from icl_engine.results.run import TuningRecord
from icl_engine.runtime.engine import Engine
from icl_engine.runtime.interventions.mask import Mask
from icl_engine.runtime.targets import answer_targets, continuation_target
from icl_engine.scoring.classifier import classify
from icl_engine.scoring.confidence import Lead
from icl_engine.tasks.demonstrations.selector import Selector
from icl_engine.tasks.task import Example

SUREST_SHARE = 0.5  # this share is kept of the inputs to which calibrated few-shot gives each label
NEIGHBOURS, LEAST_FOR_NEIGHBOURS = 5, 40  # among fewer inputs, the nearest are not near


def tuned(session: EngineSession, training: TrainingSet) -> Found:
    inputs = _unlabelled(session, training, shown=())
    note = training.retriever.unavailable([row.text for row in training.rows]) if inputs else None
    taught = _taught_by_embeddings(training, inputs) if inputs and not note else []
    examples, extra = (training_examples(session, training, rows) for rows in (training.rows, taught))
    note = note and f"The mask learns from no unlabelled input, which costs accuracy: {note}"
    return replace(_tuned_on(session, training, examples, extra, unlabelled=len(extra)), note=note)


def distilled(session: EngineSession, training: TrainingSet) -> Found:
    """Train a mask on the model's own few-shot answers. No gold answer is read but the demonstrations'."""
    shown = training_examples(session, training, training.demonstrations)
    texts = {example.text for example in training.demonstrations}
    further = _unlabelled(session, training, training.demonstrations)
    inputs = [row for row in (*training.rows, *further) if row.text not in texts]
    if not training.task.scorer.ranks or not inputs:
        return _tuned_on(
            session, training, shown + _taught_by_writing(session, training, inputs), unlabelled=len(inputs)
        )
    note = training.retriever.unavailable([row.text for row in inputs])
    taught = _taught_by_ranking(session, training, inputs, with_neighbours=not note)
    found = _tuned_on(
        session, training, shown + training_examples(session, training, taught), unlabelled=len(inputs)
    )
    return replace(found, note=note and f"Few-shot's labels are not averaged over similar inputs: {note}")


def _tuned_on(
    session: EngineSession,
    training: TrainingSet,
    examples: Sequence[TrainingExample],
    extra: Sequence[TrainingExample] = (),
    *,
    unlabelled: int,
) -> Found:
    tuning = tune(session, examples, training.options.seed, extra, training.share)
    record = TuningRecord(
        steps=tuning.steps, held_out_losses=tuning.held_out_losses, unlabelled_rows=unlabelled
    )
    return Found(Mask(tuning.gains), tuning=record)


def training_examples(
    session: EngineSession, training: TrainingSet, rows: Sequence[Example]
) -> list[TrainingExample]:
    """Make a training example of each row: its zero-shot prompt, followed by its first answer."""
    task, ending = training.task, training.format(session).end_of_answer
    prompts = training.prompts(session, Selector(task).plan(rows))
    targets = answer_targets(session.engine, prompts, [row.answers for row in rows], ending)
    return list(map(TrainingExample, targets, [row.answers[0] if task.scorer.ranks else "" for row in rows]))


def _unlabelled(session: EngineSession, training: TrainingSet, shown: tuple[Example, ...]) -> list[Example]:
    """Return the unlabelled rows that fit the context after the demonstrations `shown`."""
    asks = training.showing(session, shown).asks(training.unlabelled, "training")
    return [row for row, ask in zip(training.unlabelled, asks, strict=True) if fits(session, ask)]


def _taught_by_embeddings(training: TrainingSet, inputs: Sequence[Example]) -> list[Example]:
    known, queries = (training.retriever.embed([x.text for x in rows]) for rows in (training.rows, inputs))
    labels = classify(known, [answers[0] for answers in training.answers], queries)
    return [replace(row, answers=(label,)) for row, label in zip(inputs, labels, strict=True)]


def _few_shot_answers(
    session: EngineSession, training: TrainingSet, inputs: Sequence[Example]
) -> list[Answer]:
    asks = training.showing(session, training.demonstrations).asks(inputs, "training")
    return session.answer(asks, "Predicting with demonstrations")


def _taught_by_ranking(
    session: EngineSession, training: TrainingSet, inputs: Sequence[Example], with_neighbours: bool
) -> list[Example]:
    """Label the inputs of which calibrated few-shot is surest. Similar inputs have a say, which evens out its noise."""
    logprobs = np.array([x.label_logprobs for x in _few_shot_answers(session, training, inputs)])
    scores = logprobs - logprobs.mean(axis=0)
    if with_neighbours and len(inputs) >= LEAST_FOR_NEIGHBOURS:
        vectors = training.retriever.embed([row.text for row in inputs])
        nearest = training.retriever.nearest(vectors, vectors, NEIGHBOURS + 1)[:, 1:]  # the first is itself
        scores = scores + scores[nearest].mean(axis=1)
    leads = map(Lead.of, scores)
    by_label = defaultdict(list)
    for lead, row in sorted(zip(leads, inputs, strict=True), key=lambda pair: -pair[0].margin):
        by_label[lead.best].append(replace(row, answers=(training.task.labels[lead.best],)))
    return [row for rows in by_label.values() for row in rows[: math.ceil(SUREST_SHARE * len(rows))]]


def _taught_by_writing(
    session: EngineSession, training: TrainingSet, inputs: Sequence[Example]
) -> list[TrainingExample]:
    """Make a training example of each input from few-shot's greedy response to it."""
    engine, answers = session.engine, _few_shot_answers(session, training, inputs)
    line_end = training.format(session).end_of_answer
    # The template's end of the turn, which need not be the tokenizer's EOS.
    end_of_turn = (
        training_examples(session, training, training.demonstrations[:1])[0].target.tokens[-1:].tolist()
    )
    prompts, examples = training.prompts(session, Selector(training.task).plan(inputs)), []
    for index, tokens in enumerate(engine.tokenise(prompts)):
        prompt, answer = prompts[index], answers[index]
        ending: list[int] = []
        if answer.finish_reason == "stop":
            ending = (
                _plain_ending(engine, prompt, answer, line_end) if isinstance(prompt, str) else end_of_turn
            )
        target = continuation_target(engine, tokens, [*answer.token_ids, *ending], index)
        examples.append(TrainingExample(target))
    return examples


def _plain_ending(engine: Engine, prompt: str, answer: Answer, line_end: str) -> list[int]:
    """Return the tokens that end the answer, after any text that shared a token with the stop."""
    keep_space = engine.tokenizer.is_within_text(engine.tokens_of(prompt))
    said = engine.tokenizer.decode(answer.token_ids, keep_space=keep_space)
    rest = str(answer.text).removeprefix(said)
    return engine.tokenizer.encode_after(prompt + said, rest + line_end)
