"""The token loop: prompts run in waves that fit the KV memory, and finished rows leave the batch."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from icl_engine.errors import ModelError
from icl_engine.model.config import Site
from icl_engine.model.step import Indices, Step, indices, keep_rows
from icl_engine.model.transformer import Transformer
from icl_engine.runtime import memory
from icl_engine.runtime.depths import Depths
from icl_engine.runtime.layerwise import LayerwisePass, Probe
from icl_engine.runtime.logprobs import TokenScores, score_tokens
from icl_engine.runtime.sampling import Decoding, sample
from icl_engine.runtime.tree import MaskedPrompt
from icl_engine.runtime.waves import MOST_SEQUENCES, Wave, Waves

# Given a prompt's index and its tokens so far, whether to go on.
Watcher = Callable[[int, list[int]], bool]
# Is given a prompt's index, and the scores of the tokens that its branches predict.
Scored = Callable[[int, TokenScores], None]


class Response(NamedTuple):
    prompt_index: int
    prompt: MaskedPrompt
    made: list[int]

    @property
    def so_far(self) -> MaskedPrompt:
        if not self.made:
            return self.prompt
        return replace(
            self.prompt, tokens=np.concatenate([self.prompt.tokens, indices(self.made)]), branches=None
        )


class Decoder:
    """A prompt's `gain_row` indexes the `gains` given with it."""

    def __init__(self, model: Transformer) -> None:
        self.model = model
        self.cache: Tensor | None = None
        self.rows_computed = self.outputs_computed = 0
        self.layers_spared = 0  # passes of one of those rows through a layer that another row made for it

    def release(self) -> None:
        """Give the KV memory back, for scoring to use."""
        self.cache = None

    def reserve(self, slots: int) -> None:
        if self.cache is None or self.cache.shape[3] < slots:
            self.release()
            self.cache = self.model.new_cache(slots)

    @property
    def budget(self) -> int:
        """The slots of a wave. Free memory is not asked about while a cache holds it."""
        if self.cache is None:
            self._budget = memory.cache_slots(self.model.ops)
        return self._budget

    def _waves(
        self, prompts: Sequence[MaskedPrompt], gains: Sequence[Tensor | None], extra: int | None = None
    ) -> Iterator[Wave]:
        budget = self.budget
        for wave in Waves(self.model.ops, prompts, gains, budget, extra):
            slots = wave.tree.rows + (extra or 0) * len(wave.members)
            self.reserve(max(slots, min(budget, 1 << slots.bit_length())))  # room to spare: it is kept
            yield wave

    def _run(self, step: Step, table: Tensor | None) -> Tensor:
        assert self.cache is not None
        return self.model.forward(self.model.prepare(step), self.cache, table)

    def decode_step(self, step: Step, table: Tensor | None) -> Tensor:
        """The logits of a step in which each row is a sequence's newest token."""
        return self.model.logits(self._run(step, table))

    def _layerwise(self, wave: Wave, step: Step, depths: Depths, variants: Indices) -> LayerwisePass:
        assert self.cache is not None
        return LayerwisePass(self.model, step, self.cache, wave.table, depths, wave.edits, variants)

    def _prefill(self, wave: Wave, will_decode: bool = False, probe: Probe | None = None) -> Tensor:
        """The hidden state of the tree's outputs."""
        tree, ops = wave.tree, self.model.ops
        if probe or wave.is_patched or wave.spared:
            layerwise = self._layerwise(wave, tree.step, wave.depths, wave.variants.applied(tree))
            hidden = replace(layerwise, keeps_keys=will_decode, probe=probe).run()
        else:
            hidden = torch.cat([self._run(step, wave.table) for step in tree.steps(memory.step_rows(ops))])
        self.rows_computed += tree.rows
        self.outputs_computed += len(hidden)
        self.layers_spared += wave.spared
        return hidden

    def _decode(self, wave: Wave, alive: Indices, step: Step) -> Tensor:
        if not (wave.is_patched and any(wave.prompts[member].everywhere for member in alive)):
            return self.decode_step(step, wave.table)
        layerwise = self._layerwise(wave, step, Depths.unshared(len(alive)), wave.variants.before[alive])
        return self.model.logits(layerwise.run())

    def _logits_after_prompts(self, wave: Wave, hidden: Tensor) -> Tensor:
        return self.model.logits(hidden[self.model.ops.upload(wave.tree.last_outputs)])

    def _score_branches(self, wave: Wave, hidden: Tensor) -> Iterator[tuple[int, TokenScores]]:
        """For each prompt that has branches, by its index."""
        if not (sources := wave.tree.sources):
            return
        rows = np.searchsorted(wave.tree.step.outputs, np.concatenate(list(sources.values())))
        tokens = np.concatenate([prompt.branches.predicted for prompt in wave.prompts if prompt.branches])
        scores, start = score_tokens(self.model, hidden, indices(rows), tokens), 0
        if not np.isfinite(scores.logprobs).all():
            raise not_finite()
        for member, own in sources.items():
            yield wave.members[member], scores.part(start, start + len(own))
            start += len(own)

    def score(self, prompts: Sequence[MaskedPrompt], gains: Sequence[Tensor | None], scored: Scored) -> None:
        for wave in self._waves(prompts, gains):
            for index, scores in self._score_branches(wave, self._prefill(wave)):
                scored(index, scores)

    def next_logits(self, prompts: Sequence[MaskedPrompt], gains: Sequence[Tensor | None]) -> Tensor:
        model, ops = self.model, self.model.ops
        hidden = torch.empty(len(prompts), model.config.hidden, dtype=ops.dtype, device=ops.device)
        for wave in self._waves(prompts, gains):
            hidden[ops.upload(indices(wave.members))] = self._prefill(wave)[
                ops.upload(wave.tree.last_outputs)
            ]
        if ops.device.type == "cpu" and len(prompts):  # spares a copy of the logits
            logits = model.logits(hidden)
        else:
            logits = torch.empty(len(prompts), model.config.vocab, dtype=torch.float32)
            for first in range(0, len(prompts), MOST_SEQUENCES):
                logits[first : first + MOST_SEQUENCES] = model.logits(hidden[first : first + MOST_SEQUENCES])
        if not logits.amax(-1).isfinite().all():
            raise not_finite()
        return logits

    def activations(
        self, prompts: Sequence[MaskedPrompt], gains: Sequence[Tensor | None], site: Site
    ) -> Tensor:
        """[prompts, layers, width], at each prompt's last token."""
        shape = (self.model.config.layers, self.model.config.width(site))
        activations = torch.empty(len(prompts), *shape, dtype=torch.float32)
        for wave in self._waves(prompts, gains):
            probe = Probe(site, activations.new_empty(len(wave.tree.step.outputs), *shape))
            self._prefill(wave, probe=probe)
            activations[wave.members] = probe.values[wave.tree.last_outputs]
        if not activations.isfinite().all():
            raise not_finite()
        return activations

    def generate(
        self,
        prompts: Sequence[MaskedPrompt],
        gains: Sequence[Tensor | None],
        decoding: Decoding,
        go_on: Watcher,
        scored: Scored | None = None,
    ) -> list[list[int]]:
        """Each prompt's new tokens, until `go_on` says no, `max_new_tokens` are made or the context is full.

        Branches are `scored` on the way.
        """
        made: list[list[int]] = [[] for _ in prompts]
        waiting = list(range(len(prompts))) if decoding.max_new_tokens else []
        while waiting:  # a second time for those that outgrow LongRoPE's short frequencies
            responses = [Response(index, prompts[index], made[index]) for index in waiting]
            # The last token's keys are never needed.
            room = min(decoding.max_new_tokens - 1, self.model.config.context)
            waiting = []
            for wave in self._waves([each.so_far for each in responses], gains, room):
                hidden = self._prefill(wave, will_decode=room > 0)
                if scored:
                    for index, scores in self._score_branches(wave, hidden):
                        scored(responses[index].prompt_index, scores)
                members = [responses[i] for i in wave.members]
                waiting += self._extend(wave, hidden, members, room, decoding, go_on)
        return made

    def _extend(
        self,
        wave: Wave,
        hidden: Tensor,
        responses: Sequence[Response],
        room: int,
        decoding: Decoding,
        go_on: Watcher,
    ) -> list[int]:
        """Add to each member's response. Gives the prompts that became long, whose keys must be made anew."""
        config, outgrown = self.model.config, []
        # Each token takes `vocab` numbers of its prompt's stream.
        streams = np.array([decoding.stream(x.prompt.tokens) + len(x.made) * config.vocab for x in responses])
        alive, logits, count = list(range(len(responses))), self._logits_after_prompts(wave, hidden), 0
        while True:
            going = []
            for member, token in zip(
                alive, self._choose(logits, decoding, streams[alive], count), strict=True
            ):
                index, prompt, made = responses[member]
                made.append(token)
                length = len(prompt.tokens) + len(made)
                if not go_on(index, made) or len(made) == decoding.max_new_tokens or length > config.context:
                    continue
                if config.is_long(length) == wave.tree.step.long:
                    going.append(member)
                else:
                    outgrown.append(index)
            if not (alive := going):
                return outgrown
            tokens = indices([responses[member].made[-1] for member in alive])
            logits = self._decode(wave, indices(alive), _next_step(wave, indices(alive), tokens, count, room))
            self.rows_computed += len(alive)
            self.outputs_computed += len(alive)
            count += 1

    def _choose(self, logits: Tensor, decoding: Decoding, streams: np.ndarray, count: int) -> list[int]:
        if decoding.temperature:
            chosen = sample(logits, decoding, torch.from_numpy(streams).to(logits.device), count)
        else:
            chosen = self.model.ops.argmax(logits)
        # NaN wins an argmax, so the chosen logit shows it. This is the step's one wait for the device.
        tokens = chosen.where(logits.gather(1, chosen[:, None])[:, 0].isfinite(), -1).tolist()
        if -1 in tokens:
            raise not_finite()
        return tokens


def not_finite() -> ModelError:
    return ModelError(
        "the model's numbers are not finite: use smaller gains or patches, or a wider dtype, or check the weights"
    )


def _next_step(wave: Wave, alive: Indices, tokens: Indices, count: int, room: int) -> Step:
    """Each living sequence reads its prompt's spans, and the `room` slots of its own after the tree's."""
    rows, first_slots, lengths = (
        indices(np.arange(len(alive))),
        wave.tree.rows + alive * room,
        wave.tree.lengths[alive],
    )
    own = np.stack([first_slots, np.full_like(rows, count + 1), lengths, rows, rows + 1], 1)
    spans = np.concatenate([keep_rows(wave.tree.prompt_spans, alive), own])
    return Step(
        tokens, lengths + count, first_slots + count, wave.gain_rows[alive], spans, rows, wave.tree.step.long
    )
