"""Finding the two likeliest of many labels, without scoring the rest to their ends.

A response is no likelier than its prefix, so a label can be dropped once its prefix falls below two whole labels.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from torch import Tensor

from icl_engine.execution.labels import LabelTokens, Tokens
from icl_engine.model.step import indices
from icl_engine.runtime.decoder import Decoder
from icl_engine.runtime.likelihood import LikelihoodBatch
from icl_engine.runtime.scheduling.tree import MaskedPrompt
from icl_engine.scoring.ranking import total_logprob

_FIRST_GUESSES = 4


def top_two_logprobs(
    decoder: Decoder, prompts: Sequence[MaskedPrompt], gains: Sequence[Tensor | None], labels: LabelTokens
) -> list[list[float]]:
    """Return each label's log-probability after each prompt: exact for the best two, an upper bound for others."""
    followers: dict[Tokens, set[Tokens]] = defaultdict(set)
    for tokens in labels.responses:
        for length in range(len(tokens)):
            followers[tokens[:length]].add(tokens[: length + 1])
    known: list[dict[Tokens, float]] = [{(): 0.0} for _ in prompts]

    def score_after(prefixes: Iterable[Iterable[Tokens]]) -> None:
        """Score every token that may follow each prompt's prefixes, since their logits are computed anyway."""
        unscored = [
            (index, tokens)
            for index, own in enumerate(prefixes)
            for prefix in sorted(own)
            for tokens in sorted(followers[prefix] - known[index].keys())
        ]
        continuations = [indices(tokens) for _, tokens in unscored]
        batch = LikelihoodBatch(decoder, [prompts[index] for index, _ in unscored], continuations)
        for (index, tokens), found in zip(unscored, batch.finish(gains), strict=True):
            known[index][tokens] = found.logprob

    score_after([()] for _ in prompts)
    while any(prefixes := [_next_prefixes(labels, each) for each in known]):
        score_after(prefixes)
    return [[_upper_bound(own, each) for own in labels.by_label] for each in known]


def _upper_bound(responses: Sequence[Tokens], known: dict[Tokens, float]) -> float:
    """Bound one label's log-probability, from the longest scored prefix of each of its responses."""
    prefixes = {next(x[:end] for end in range(len(x), -1, -1) if x[:end] in known) for x in responses}
    return total_logprob([known[prefix] for prefix in sorted(prefixes)])


def _next_prefixes(labels: LabelTokens, known: dict[Tokens, float]) -> set[Tokens]:
    """Return the prefixes to score next: those of the labels that may yet be among the best two."""
    by_bound = sorted(labels.by_label, key=lambda own: -_upper_bound(own, known))
    whole = [place for place, own in enumerate(by_bound) if all(tokens in known for tokens in own)]
    unsettled = by_bound[: whole[1] if len(whole) > 1 else _FIRST_GUESSES]
    return {x[:end] for own in unsettled for x in own if x not in known for end in range(len(x))}
