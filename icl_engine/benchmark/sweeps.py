"""The sweeps: the next token's logits after each prompt, under each of many patches or masks in turn."""

import copy
import math
from collections.abc import Sequence
from itertools import cycle, islice
from typing import Any, ClassVar, Protocol, Self, cast

import torch
from torch import Tensor

from icl_engine.benchmark.baseline import CPU_SWEEP_BATCH
from icl_engine.benchmark.workloads import Generation, Peer, Setup, disagreement
from icl_engine.model.step import Indices
from icl_engine.runtime.interventions.mask import Mask
from icl_engine.runtime.interventions.patches import Patch

SWEEP_TOKENS, TRIAL_TOKENS = 100, 4


class PatchingPeer(Protocol):
    def patched_logits(self, prompts: Sequence[Indices], patches: Sequence[Patch]) -> Tensor: ...


class Sweep(Generation):
    """A sweep over prompts that all open differently, so that only the sweep itself gives work to share."""

    divisor: ClassVar[int]  # of the number of prompts asked for, since every prompt runs under many patches

    def __init__(self, setup: Setup, count: int) -> None:
        """Make the prompts, and one more whose activations the patches hold."""
        openings: dict[int, list[int]] = {}
        texts = [row.text for row in setup.task.test]
        for first in range(len(texts)):
            text = " ".join(islice(cycle(texts), first, first + SWEEP_TOKENS))
            tokens = setup.engine.tokenizer.encode_after("", text)[:SWEEP_TOKENS]
            openings.setdefault(tokens[0], tokens)
            if len(openings) > math.ceil(count / self.divisor):
                break
        *prompts, self.source_prompt = openings.values()
        super().__init__(setup, prompts or [self.source_prompt], max_new_tokens=0)
        self.patches = self._patches()

    def _patches(self) -> list[Patch]:
        raise NotImplementedError

    def as_trial(self) -> Self:
        self.prompts = [prompt[:TRIAL_TOKENS] for prompt in self.prompts]
        return self

    def sample(self) -> Self:
        sample = copy.copy(self)
        sample.prompts, sample.patches = self.prompts[:1], self.patches[:CPU_SWEEP_BATCH]
        return sample

    @property
    def peer_rows(self) -> int:
        return 1  # its batch is fixed

    @property
    def rows(self) -> list[Indices]:
        return [prompt for prompt in self.prompts for _ in self.patches]

    def ours(self) -> Any:
        return self.engine.next_token_logits(self.rows, patch=self.patches * len(self.prompts))

    def theirs(self, peer: Peer) -> Any:
        return cast(PatchingPeer, peer).patched_logits(self.rows, self.patches * len(self.prompts))

    def check(self, ours: Any, theirs: Any) -> int:
        limit = self.near_tie
        if self.engine.dtype != "float32":  # rounding moves a few of so many logits far
            limit = max(limit, 0.1 * float(theirs.abs().max()))
        if not (errors := (ours - theirs).abs().amax(1)).max() <= limit:
            raise disagreement(f"the logits of row {int(errors.argmax())} of the sweep")
        return 0

    def tokens(self, ours: Any) -> int:
        return sum(map(len, self.rows))


class LayerSweep(Sweep):
    divisor = 3

    def _patches(self) -> list[Patch]:
        return [Patch(*each) for each in enumerate(self.engine.activations([self.source_prompt])[0])]


class HeadSweep(Sweep):
    divisor = 12

    def _patches(self) -> list[Patch]:
        (source,) = self.engine.activations([self.source_prompt], "heads").unflatten(
            2, (self.engine.config.heads, -1)
        )
        return [
            Patch(layer, vector, "heads", head=head)
            for layer, heads in enumerate(source)
            for head, vector in enumerate(heads)
        ]


class KnockOut(Sweep):
    """Switches off each layer's FFN in turn. The engine is given masks, and the peer patches that do the same."""

    divisor = 6

    def __init__(self, setup: Setup, count: int) -> None:
        super().__init__(setup, count)
        config = self.engine.config
        self.masks = [Mask(1 - row[:, None].expand(-1, config.neurons)) for row in torch.eye(config.layers)]

    def _patches(self) -> list[Patch]:
        config = self.engine.config
        return [
            Patch(layer, torch.zeros(config.neurons), "neurons", at="all") for layer in range(config.layers)
        ]

    def ours(self) -> Any:
        return self.engine.next_token_logits(self.rows, self.masks * len(self.prompts))
