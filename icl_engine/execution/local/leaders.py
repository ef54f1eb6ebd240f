"""The two likeliest of many labels, without scoring the rest to their ends.

A response is no likelier than its opening, so a label can be dropped once its opening falls below two whole labels.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from torch import Tensor

from icl_engine.execution.labels import LabelTokens, Tokens
from icl_engine.model.step import indices
from icl_engine.runtime.decoder import Decoder
from icl_engine.runtime.likelihood import LikelihoodBatch, LikelihoodRequest
from icl_engine.runtime.scheduling.tree import MaskedPrompt
from icl_engine.scoring.ranking import total_logprob

_FIRST_GUESSES = 4


def leading_totals(
    decoder: Decoder, prompts: Sequence[MaskedPrompt], gains: Sequence[Tensor | None], labels: LabelTokens
) -> list[list[float]]:
    """Each label's log-probability after each prompt. It is exact for the two highest, and else an upper bound."""
    followers: dict[Tokens, set[Tokens]] = defaultdict(set)
    for tokens in labels.responses:
        for length in range(len(tokens)):
            followers[tokens[:length]].add(tokens[: length + 1])
    known: list[dict[Tokens, float]] = [{(): 0.0} for _ in prompts]

    def score_after(openings: Iterable[Iterable[Tokens]]) -> None:
        """Every token that may follow each prompt's openings: their logits are there anyway."""
        wanted = [
            (index, tokens)
            for index, own in enumerate(openings)
            for opening in sorted(own)
            for tokens in sorted(followers[opening] - known[index].keys())
        ]
        pairs = [LikelihoodRequest(prompts[index], indices(tokens)) for index, tokens in wanted]
        for (index, tokens), found in zip(wanted, LikelihoodBatch(decoder, pairs).finish(gains), strict=True):
            known[index][tokens] = found.logprob

    score_after([()] for _ in prompts)
    while any(openings := [_next_openings(labels, each) for each in known]):
        score_after(openings)
    return [[_bound(own, each) for own in labels.by_label] for each in known]


def _bound(responses: Sequence[Tokens], known: dict[Tokens, float]) -> float:
    """Of one label, from the longest opening that is known of each of its responses."""
    openings = {next(x[:end] for end in range(len(x), -1, -1) if x[:end] in known) for x in responses}
    return total_logprob([known[opening] for opening in sorted(openings)])


def _next_openings(labels: LabelTokens, known: dict[Tokens, float]) -> set[Tokens]:
    """Of the labels that may yet be among the two best."""
    by_bound = sorted(labels.by_label, key=lambda own: -_bound(own, known))
    whole = [place for place, own in enumerate(by_bound) if all(tokens in known for tokens in own)]
    unsettled = by_bound[: whole[1] if len(whole) > 1 else _FIRST_GUESSES]
    return {x[:end] for own in unsettled for x in own if x not in known for end in range(len(x))}
