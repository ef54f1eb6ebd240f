"""The passes of the model that the scheduler calls for, and the token loop."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from icl_engine.errors import ModelError
from icl_engine.model.config import Site
from icl_engine.model.step import Indices, Step, indices
from icl_engine.model.transformer import Transformer
from icl_engine.runtime import memory
from icl_engine.runtime.interventions.gains import CallGains
from icl_engine.runtime.layerwise import LayerwisePass, Probe
from icl_engine.runtime.logprobs import TokenScores, score_tokens
from icl_engine.runtime.memory import MOST_SEQUENCES
from icl_engine.runtime.sampling import Decoding
from icl_engine.runtime.scheduling.cutting import in_steps
from icl_engine.runtime.scheduling.depths import Depths
from icl_engine.runtime.scheduling.scheduler import Decode, Prefill, Scheduler
from icl_engine.runtime.scheduling.tree import MaskedPrompt
from icl_engine.runtime.scheduling.waves import Wave

# Given a prompt's index and its tokens so far, whether to go on.
Watcher = Callable[[int, list[int]], bool]
# Is given a prompt's index, and the scores of the tokens that its branches predict.
ScoresCallback = Callable[[int, TokenScores], None]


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
        """The slots of a call. Free memory is not asked about while a cache holds it."""
        if self.cache is None:
            self._budget = memory.cache_slots(self.model.ops)
        return self._budget

    def move(self, sources: Indices, first: int) -> None:
        """Copy the keys and values of those slots to consecutive ones. A layer at a time, to need little memory."""
        assert self.cache is not None
        if not len(moved := np.flatnonzero(sources != first + np.arange(len(sources)))):
            return
        read = self.model.ops.upload(sources[moved[0] :])
        for layer in self.cache:
            layer[:, :, first + moved[0] : first + len(sources)] = layer.index_select(2, read)

    def _waves(self, prompts: Sequence[MaskedPrompt], gains: CallGains) -> Iterator[Prefill]:
        return Scheduler(self.model.ops, self, prompts, gains).waves()

    def _run(self, step: Step, table: Tensor | None) -> Tensor:
        assert self.cache is not None
        return self.model.forward(self.model.prepare(step), self.cache, table)

    def decode_step(self, step: Step, table: Tensor | None) -> Tensor:
        """The logits of a step in which each row is a sequence's newest token."""
        return self.model.logits(self._run(step, table))

    def _layerwise(self, wave: Wave, step: Step, depths: Depths, variants: Indices) -> LayerwisePass:
        assert self.cache is not None
        return LayerwisePass(self.model, step, self.cache, wave.table, depths, wave.edits, variants)

    def _prefill(self, prefill: Prefill, will_decode: bool = False, probe: Probe | None = None) -> Tensor:
        """The hidden state of the tree's outputs."""
        wave, step, known = prefill
        rows = indices(np.arange(0 if probe else known, wave.tree.rows))
        if probe or wave.is_layerwise:
            layerwise = self._layerwise(wave, step, wave.depths, wave.variants.applied(wave.tree))
            hidden = replace(layerwise, keeps_keys=will_decode, probe=probe).run()
        else:
            parts = (step.part(some, step.outputs) for some in in_steps(self.model.ops, rows))
            hidden = torch.cat([self._run(part, wave.table) for part in parts])
        self.rows_computed += len(rows)
        self.outputs_computed += len(hidden)
        self.layers_spared += wave.spared
        return hidden

    def _decode(self, decode: Decode) -> Tensor:
        wave, places, step = decode
        self.rows_computed += len(places)
        self.outputs_computed += len(places)
        if not (wave.is_patched and any(wave.prompts[place].everywhere for place in places)):
            return self.decode_step(step, wave.table)
        layerwise = self._layerwise(wave, step, Depths.unshared(len(places)), wave.variants.before[places])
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

    def score(self, prompts: Sequence[MaskedPrompt], gains: CallGains, scored: ScoresCallback) -> None:
        for prefill in self._waves(prompts, gains):
            for index, scores in self._score_branches(prefill.wave, self._prefill(prefill)):
                scored(index, scores)

    def next_logits(self, prompts: Sequence[MaskedPrompt], gains: CallGains) -> Tensor:
        model, ops = self.model, self.model.ops
        hidden = torch.empty(len(prompts), model.config.hidden, dtype=ops.dtype, device=ops.device)
        for prefill in self._waves(prompts, gains):
            members, outputs = indices(prefill.wave.members), prefill.wave.tree.last_outputs
            hidden[ops.upload(members)] = self._prefill(prefill)[ops.upload(outputs)]
        if ops.device.type == "cpu" and len(prompts):  # spares a copy of the logits
            logits = model.logits(hidden)
        else:
            logits = torch.empty(len(prompts), model.config.vocab, dtype=torch.float32)
            for first in range(0, len(prompts), MOST_SEQUENCES):
                logits[first : first + MOST_SEQUENCES] = model.logits(hidden[first : first + MOST_SEQUENCES])
        if not logits.amax(-1).isfinite().all():
            raise not_finite()
        return logits

    def activations(self, prompts: Sequence[MaskedPrompt], gains: CallGains, site: Site) -> Tensor:
        """[prompts, layers, width], at each prompt's last token."""
        shape = (self.model.config.layers, self.model.config.width(site))
        activations = torch.empty(len(prompts), *shape, dtype=torch.float32)
        for prefill in self._waves(prompts, gains):
            wave = prefill.wave
            probe = Probe(site, activations.new_empty(len(wave.tree.step.outputs), *shape))
            self._prefill(prefill, probe=probe)
            activations[wave.members] = probe.values[wave.tree.last_outputs]
        if not activations.isfinite().all():
            raise not_finite()
        return activations

    def generate(
        self,
        prompts: Sequence[MaskedPrompt],
        gains: CallGains,
        decoding: Decoding,
        go_on: Watcher,
        scored: ScoresCallback | None = None,
    ) -> list[list[int]]:
        """Each prompt's new tokens, until `go_on` says no, `max_new_tokens` are made or the context is full.

        Branches are `scored` on the way.
        """
        if not decoding.max_new_tokens:
            return [[] for _ in prompts]
        config = self.model.config
        scheduler = Scheduler(self.model.ops, self, prompts, gains, decoding.max_new_tokens)
        made, streams = scheduler.made, [decoding.stream(prompt.tokens) for prompt in prompts]

        def extend(members: list[int], logits: Tensor) -> None:
            # Each token takes `vocab` numbers of its prompt's stream.
            counters = [streams[index] + len(made[index]) * config.vocab for index in members]
            ended = set()
            for index, token in zip(members, self._choose(logits, decoding, counters), strict=True):
                made[index].append(token)
                most = min(decoding.max_new_tokens, config.context + 1 - len(prompts[index].tokens))
                if not go_on(index, made[index]) or len(made[index]) == most:
                    ended.add(index)
            scheduler.end(ended)

        while scheduler.has_work:
            if prefill := scheduler.admit():
                hidden = self._prefill(prefill, will_decode=scheduler.room > 0)
                if scored:
                    for index, scores in self._score_branches(prefill.wave, hidden):
                        scored(index, scores)
                extend(prefill.wave.members, self._logits_after_prompts(prefill.wave, hidden))
            elif decode := scheduler.next_step():
                extend(scheduler.running, self._decode(decode))
        return made

    def _choose(self, logits: Tensor, decoding: Decoding, counters: list[int]) -> list[int]:
        if decoding.temperature:
            placed = torch.tensor(counters).to(logits.device, non_blocking=True)
            chosen = self.model.ops.draw(logits, decoding.sampling, placed)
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
