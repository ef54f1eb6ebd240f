"""The methods that find a vector, to be patched in at a zero-shot prompt's last token."""

from collections.abc import Callable
from dataclasses import replace

from icl_engine.execution.local.session import EngineSession
from icl_engine.methods.finders import Found
from icl_engine.methods.training import TrainingSet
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
from icl_engine.runtime.targets import answer_targets
from icl_engine.tasks.demonstrations.plan import DemonstrationPlan
from icl_engine.tasks.sampling import shuffled

SHUFFLED_PROMPTS = 25


def task_vector(session: EngineSession, training: TrainingSet) -> Found:
    prompts = session.engine.tokenise(training.prompts(session, training.few_shot))
    means = mean_activations(session, prompts, "residual")
    return _at_best_layer(session, training, lambda layer: Patch(layer, means[layer]))


def function_vector(session: EngineSession, training: TrainingSet) -> Found:
    config, options, shown = session.engine.config, training.options, training.few_shot
    means = mean_activations(session, session.engine.tokenise(training.prompts(session, shown)), "heads")
    some = shuffled(len(shown.queries), options.seed, "heads")[:SHUFFLED_PROMPTS]
    misled = replace(shown, queries=[shown.queries[i] for i in some], shown=[shown.shown[i] for i in some])
    questions = questions_of(session, training, misled.with_shuffled_answers(options.seed), ended=False)
    effects = head_effects(session, questions, means)
    strongest = effects.flatten().argsort(descending=True, stable=True)[: options.top_heads(effects.numel())]
    heads = [divmod(place, config.heads) for place in strongest.tolist()]
    vector = session.run(Job(written_by_heads, (means, heads)))["vector"]
    found = _at_best_layer(session, training, lambda layer: Patch(layer, vector, mode="add"))
    assert found.vector
    record = found.vector.model_copy(update={"heads": heads, "head_effects": effects.tolist()})
    return replace(found, vector=record)


def questions_of(
    session: EngineSession, training: TrainingSet, plan: DemonstrationPlan, ended: bool
) -> list[Question]:
    """Tokenise each prompt and its answer. With `ended`, the end of the turn or of the line is part of an answer."""
    format, accepted = training.format(session), list(map(training.task.scorer.exact_answers, plan.queries))
    prompts, questions = training.prompts(session, plan), []
    targets = answer_targets(session.engine, prompts, accepted, format.end_of_answer if ended else "")
    for prompt, target, answers in zip(prompts, targets, accepted, strict=True):
        answer = target.tokens[target.predicted]
        if not ended and not isinstance(prompt, str) and len(answer) > 1:
            answer = answer[:-1]
        questions.append(Question(indices(target.tokens[: target.predicted[0]]), indices(answer), answers))
    return questions


def _at_best_layer(session: EngineSession, training: TrainingSet, patch_at: Callable[[int], Patch]) -> Found:
    """Pick the layer whose patch gets most training rows exactly right, and among equals the likeliest answers."""
    patches = list(map(patch_at, chosen_layers(training.options.each_layer, session.engine.config.layers)))
    decoding = training.decoding(session)
    questions = questions_of(session, training, training.zero_shot, ended=True)
    tried = try_patches(session, questions, patches, decoding)
    best = patches[tried.index(max(tried))]
    record = VectorRecord(
        category=training.category,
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
