"""The methods that find a vector, to be patched in at a zero-shot prompt's last token."""

from collections.abc import Sequence
from dataclasses import replace

from icl_engine.execution.local.session import EngineSession
from icl_engine.methods.finders import Found
from icl_engine.methods.training import Training
from icl_engine.methods.vector_jobs import (
    Question,
    head_effects,
    mean_activations,
    try_patches,
    written_by_heads,
)
from icl_engine.model.step import indices
from icl_engine.results.run import LayerScore, VectorRecord
from icl_engine.runtime.interventions.mask import chosen_layers
from icl_engine.runtime.interventions.patches import Patch
from icl_engine.runtime.runner import Job
from icl_engine.runtime.sampling import Decoding
from icl_engine.runtime.targets import answer_targets
from icl_engine.tasks.demonstrations.plan import DemonstrationPlan
from icl_engine.tasks.sampling import shuffled
from icl_engine.tasks.task import category_of

SHUFFLED_PROMPTS = 25


def task_vector(session: EngineSession, training: Training) -> Found:
    prompts = session.engine.tokenise(training.form(session).prompts(training.few_shot))
    means = mean_activations(session, prompts, "residual")
    return _at_best_layer(
        session, training, [Patch(layer, means[layer]) for layer in _layers(session, training)]
    )


def function_vector(session: EngineSession, training: Training) -> Found:
    config, options, shown = session.engine.config, training.options, training.few_shot
    means = mean_activations(session, session.engine.tokenise(training.form(session).prompts(shown)), "heads")
    some = shuffled(len(shown.queries), options.seed, "heads")[:SHUFFLED_PROMPTS]
    misled = replace(shown, queries=[shown.queries[i] for i in some], shown=[shown.shown[i] for i in some])
    questions = _questions(session, training, misled.with_shuffled_answers(options.seed), ended=False)
    effects = head_effects(session, questions, means)
    strongest = effects.flatten().argsort(descending=True, stable=True)[: options.top_heads(effects.numel())]
    heads = [divmod(place, config.heads) for place in strongest.tolist()]
    vector = session.run(Job(written_by_heads, (means, heads)))["vector"]
    found = _at_best_layer(
        session, training, [Patch(x, vector, mode="add") for x in _layers(session, training)]
    )
    assert found.vector
    return replace(
        found, vector=found.vector.model_copy(update={"heads": heads, "head_effects": effects.tolist()})
    )


def _layers(session: EngineSession, training: Training) -> list[int]:
    return chosen_layers(training.options.each_layer, session.engine.config.layers)


def _questions(
    session: EngineSession, training: Training, plan: DemonstrationPlan, ended: bool
) -> list[Question]:
    """With `ended`, the end of the turn or of the line is part of an answer."""
    form, accepted = training.form(session), [query.answers for query in plan.queries]
    prompts, questions = form.prompts(plan), []
    targets = answer_targets(session.engine, prompts, accepted, form.end_of_answer if ended else "")
    for prompt, target, answers in zip(prompts, targets, accepted, strict=True):
        answer = target.tokens[target.predicted]
        if not ended and not isinstance(prompt, str) and len(answer) > 1:
            answer = answer[:-1]
        questions.append(Question(indices(target.tokens[: target.predicted[0]]), indices(answer), answers))
    return questions


def _at_best_layer(session: EngineSession, training: Training, patches: Sequence[Patch]) -> Found:
    """The highest exact match wins, and among equals the likeliest answers."""
    decoding = Decoding(training.token_limit(session), stop=training.form(session).stops)
    tried = try_patches(
        session, _questions(session, training, training.zero_shot, ended=True), patches, decoding
    )
    best = patches[tried.index(max(tried))]
    record = VectorRecord(
        category=category_of(training.task, training.rows[0]),
        layer=best.layer,
        mode=best.mode,
        norm=float(best.vector.norm()),
        train_rows=len(training.rows),
        layers=[LayerScore(layer=x.layer, **each._asdict()) for x, each in zip(patches, tried, strict=True)],
    )
    note = None
    if not max(tried).accuracy:
        note = "At no layer does the vector get a training row right, so it goes where the answers are likeliest."
    return Found(best, vector=record, note=note)
