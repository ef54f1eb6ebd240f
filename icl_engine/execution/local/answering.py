"""The job that answers a batch of prompts: their responses, and the likelihoods of their labels."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

from torch import Tensor

from icl_engine.execution.backlog import Outputs
from icl_engine.execution.local.ranking import bounded_logprobs, label_tree
from icl_engine.execution.responses import response_text
from icl_engine.model.step import indices
from icl_engine.runtime.decoder import Decoder
from icl_engine.runtime.engine import Completion, Engine
from icl_engine.runtime.likelihood import LikelihoodBatch
from icl_engine.runtime.scheduling.cutting import in_groups
from icl_engine.runtime.scheduling.scheduler import EXPECTED_TOKENS, running_room, slots_for
from icl_engine.runtime.scheduling.tree import MaskedPrompt

Gains = Sequence[Tensor | None]
# Each is a prompt's index, its response and its labels' likelihoods.
_Found = Iterator[tuple[int, Completion, list[float]]]


def complete(engine: Engine, prompts: Sequence[MaskedPrompt], gains: Gains, outputs: Outputs) -> list[Any]:
    """Return the fields of each `Answer`. A prompt is computed once, for both its response and its labels."""
    if outputs.continues:
        return _continued(engine, prompts, gains)
    answers: list[Any] = [None] * len(prompts)
    with engine.computing() as decoder:
        find = _with_likely_labels if outputs.rankings else _with_all_labels
        for index, completion, logprobs in find(engine, decoder, prompts, gains, outputs):
            tokens, text, ids = prompts[index].tokens, completion.text, completion.token_ids
            # A stop within a token would not show in the ids.
            if not (outputs.decoding.stop or engine.end_texts):
                text = response_text(engine, tokens, ids)
            answers[index] = [text, completion.finish_reason, len(tokens), len(ids), ids, logprobs]
    return answers


def _continued(engine: Engine, prompts: Sequence[MaskedPrompt], gains: Gains) -> list[Any]:
    """Score the one branch of each prompt. Prompts that are the same are computed once, with all their branches."""
    continuations = [prompt.branches.predicted for prompt in prompts if prompt.branches]
    with engine.computing() as decoder:
        found = LikelihoodBatch(decoder, [replace(x, branches=None) for x in prompts], continuations).finish(
            gains
        )
    return [
        ["", "length", len(prompt.tokens) + len(each.token_logprobs), 0, [], [each.logprob]]
        for prompt, each in zip(prompts, found, strict=True)
    ]


def _with_all_labels(
    engine: Engine, decoder: Decoder, prompts: Sequence[MaskedPrompt], gains: Gains, outputs: Outputs
) -> _Found:
    responses = [indices(tokens) for tokens in outputs.labels.responses]
    batch = LikelihoodBatch(decoder, [x for x in prompts for _ in responses], responses * len(prompts))
    completions = engine.complete(batch.attach_to(prompts), gains, outputs.decoding, batch.record)
    logprobs = (each.logprob for each in batch.finish(gains))
    for index, completion in enumerate(completions):
        yield index, completion, outputs.labels.totals(list(islice(logprobs, len(responses))))


def _with_likely_labels(
    engine: Engine, decoder: Decoder, prompts: Sequence[MaskedPrompt], gains: Gains, outputs: Outputs
) -> _Found:
    """Take only as many prompts at a time as stay in the cache from the first round of labels to the last."""
    room = running_room(prompts[0], slots_for(prompts, decoder.budget))
    extra = max(outputs.labels.rows, min(outputs.decoding.max_new_tokens, EXPECTED_TOKENS))
    for group in in_groups(prompts, room, len(prompts), extra):
        some = [prompts[index] for index in group]
        completions = engine.complete(some, gains, outputs.decoding)
        logprobs = bounded_logprobs(decoder, some, gains, label_tree(outputs.labels), outputs.rankings)
        yield from zip(group, completions, logprobs, strict=True)
