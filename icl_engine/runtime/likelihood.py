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

MOST_BRANCHES = 1024  # in a part: building one takes time that grows with their square


@dataclass(frozen=True)
class Likelihood:
    logprob: float
    token_logprobs: list[float]
    greedy: bool  # whether greedy decoding writes exactly these tokens


class LikelihoodRequest(NamedTuple):
    prompt: MaskedPrompt
    continuation: Indices


# Is given a pair's index and its likelihood, as soon as that is known.
Found = Callable[[int, Likelihood], None]


class _Part(NamedTuple):
    prompt: MaskedPrompt  # with its branches
    pairs: list[int]  # in their order


class LikelihoodBatch:
    """Pairs that wait for their likelihoods. They are scored while their prompts are answered, or at the `finish`."""

    def __init__(
        self, decoder: Decoder, pairs: Sequence[LikelihoodRequest], found: Found | None = None
    ) -> None:
        self.decoder, self.pairs, self.found = decoder, pairs, found
        self._likelihoods: dict[int, Likelihood] = {}
        self._riding: dict[int, _Part] = {}  # by the index of the prompt that carries it
        self._branches: dict[tuple[bytes, ...], Branches] = {}  # many prompts have the same labels
        by_prompt: dict[Order, list[int]] = {}
        for index, pair in enumerate(pairs):
            by_prompt.setdefault(pair.prompt.order(), []).append(index)
        self._parts = [part for members in by_prompt.values() for part in self._in_parts(members)]

    def _in_parts(self, members: list[int]) -> Iterator[_Part]:
        prompt, budget = self.pairs[members[0]].prompt, self.decoder.budget
        room = max(budget - len(prompt.tokens), budget // 8)

        def is_long(fed: int) -> bool:
            return self.decoder.model.config.is_long(len(prompt.tokens) - 1 + fed)

        fed = [Branches.fed(self.pairs[index].continuation) for index in members]
        for group in in_groups(fed, room, MOST_BRANCHES, is_long=is_long):
            pairs = [members[place] for place in group]
            continuations = [self.pairs[index].continuation for index in pairs]
            if (key := tuple(each.tobytes() for each in continuations)) not in self._branches:
                self._branches[key] = Branches.of(continuations)
            yield _Part(replace(prompt, branches=self._branches[key]), pairs)

    def attach_to(self, prompts: Sequence[MaskedPrompt]) -> list[MaskedPrompt]:
        """The prompts, each with one part of its branches, to be answered with `take` as what is `scored`."""
        is_long = self.decoder.model.config.is_long
        alike = (x for x in self._parts if is_long(x.prompt.longest) == is_long(len(x.prompt.tokens)))
        parts = {part.prompt.order(): part for part in alike}
        self._riding = {
            i: part for i, prompt in enumerate(prompts) if (part := parts.pop(prompt.order(), None))
        }
        return [self._riding[i].prompt if i in self._riding else prompt for i, prompt in enumerate(prompts)]

    def record(self, index: int, scores: TokenScores) -> None:
        start = 0
        for pair in self._riding[index].pairs:
            end = start + len(self.pairs[pair].continuation)
            own, start = scores.part(start, end), end
            logprobs = own.logprobs.tolist()
            self._likelihoods[pair] = Likelihood(math.fsum(logprobs), logprobs, bool(own.greedy.all()))
            if self.found:
                self.found(pair, self._likelihoods[pair])

    def finish(self, gains: Sequence[Tensor | None]) -> list[Likelihood]:
        """Each pair's."""
        left = [part for part in self._parts if part.pairs[0] not in self._likelihoods]
        self._riding = dict(enumerate(left))
        self.decoder.score([part.prompt for part in left], gains, self.record)
        return [self._likelihoods[index] for index in range(len(self.pairs))]
