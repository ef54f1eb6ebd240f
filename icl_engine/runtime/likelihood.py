"""The likelihoods of continuations. Those of one prompt become its branches, in parts that each fit a wave."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from torch import Tensor

from icl_engine.model.step import Indices
from icl_engine.runtime.decoder import Decoder
from icl_engine.runtime.logprobs import TokenScores
from icl_engine.runtime.scheduling.cutting import in_groups
from icl_engine.runtime.scheduling.tree import Branches, MaskedPrompt, Order

MOST_BRANCHES = 1024  # a part has no more, since the time to build it grows with the square of its branches


@dataclass(frozen=True)
class Likelihood:
    """A continuation's natural log-probability, that of each token, and whether greedy decoding would write it."""

    logprob: float
    token_logprobs: list[float]
    greedy: bool


# This is called with a request's index and its likelihood, as soon as that is known.
Callback = Callable[[int, Likelihood], None]


class _Part(NamedTuple):
    prompt: MaskedPrompt  # its branches are the continuations
    requests: list[int]  # the index of each branch's request


class LikelihoodBatch:
    """Scores requests, each a prompt and its continuation: while the prompts are answered, or else in `finish`."""

    def __init__(
        self,
        decoder: Decoder,
        prompts: Sequence[MaskedPrompt],
        continuations: Sequence[Indices],
        callback: Callback | None = None,
    ) -> None:
        self.decoder, self.continuations, self.callback = decoder, continuations, callback
        self._likelihoods: dict[int, Likelihood] = {}
        self._attached: dict[int, _Part] = {}  # by the index of the prompt that each is attached to
        self._branches: dict[tuple[bytes, ...], Branches] = {}  # many prompts have the same labels
        by_prompt: dict[Order, list[int]] = {}
        for index, prompt in enumerate(prompts):
            by_prompt.setdefault(prompt.order(), []).append(index)
        self._parts = [part for same in by_prompt.values() for part in self._in_parts(prompts[same[0]], same)]

    def _in_parts(self, prompt: MaskedPrompt, same_prompt: list[int]) -> Iterator[_Part]:
        budget = self.decoder.budget
        room = max(budget - len(prompt.tokens), budget // 8)

        def is_long(fed: int) -> bool:
            return self.decoder.model.config.is_long(len(prompt.tokens) - 1 + fed)

        fed = [Branches.fed(self.continuations[index]) for index in same_prompt]
        for group in in_groups(fed, room, MOST_BRANCHES, is_long=is_long):
            requests = [same_prompt[place] for place in group]
            continuations = [self.continuations[index] for index in requests]
            if (key := tuple(each.tobytes() for each in continuations)) not in self._branches:
                self._branches[key] = Branches.of(continuations)
            yield _Part(replace(prompt, branches=self._branches[key]), requests)

    def attach_to(self, prompts: Sequence[MaskedPrompt]) -> list[MaskedPrompt]:
        """Return the prompts, each with one part of its branches. Generate from them with `on_scores=self.record`."""
        is_long = self.decoder.model.config.is_long
        same_rope = (x for x in self._parts if is_long(x.prompt.longest) == is_long(len(x.prompt.tokens)))
        parts = {part.prompt.order(): part for part in same_rope}
        self._attached = {i: part for i, x in enumerate(prompts) if (part := parts.pop(x.order(), None))}
        return [self._attached[i].prompt if i in self._attached else x for i, x in enumerate(prompts)]

    def record(self, index: int, scores: TokenScores) -> None:
        start = 0
        for request in self._attached[index].requests:
            end = start + len(self.continuations[request])
            own, start = scores.part(start, end), end
            logprobs = own.logprobs.tolist()
            self._likelihoods[request] = Likelihood(math.fsum(logprobs), logprobs, bool(own.greedy.all()))
            if self.callback:
                self.callback(request, self._likelihoods[request])

    def finish(self, gains: Sequence[Tensor | None]) -> list[Likelihood]:
        """Score the requests that are left, and return the likelihood of every request."""
        left = [part for part in self._parts if part.requests[0] not in self._likelihoods]
        self._attached = dict(enumerate(left))
        self.decoder.score([part.prompt for part in left], gains, self.record)
        return [self._likelihoods[index] for index in range(len(self.continuations))]
