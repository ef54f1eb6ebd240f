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
from icl_engine.runtime.scheduling.depths import Depths
from icl_engine.runtime.scheduling.passes import Draft, passes
from icl_engine.runtime.scheduling.request import Request
from icl_engine.runtime.scheduling.scheduler import Decode, Prefill, Scheduler
from icl_engine.runtime.scheduling.tree import MaskedPrompt
from icl_engine.runtime.scheduling.waves import Wave

# This is called with a prompt's index, and the scores of the tokens that its branches predict.
ScoresCallback = Callable[[int, TokenScores], None]
# This is called with the indices of some prompts, and the logits from which the next token of each is chosen.
LogitsCallback = Callable[[list[int], Tensor], None]


class Decoder:
    """Runs the model on tokenised prompts, and owns the KV cache. A prompt's `gain_row` indexes the call's `gains`."""

    def __init__(self, model: Transformer) -> None:
        self.model = model
        self.cache: Tensor | None = None
        self.rows_computed = self.outputs_computed = 0
        self.layers_skipped = 0  # how often one of those rows took a layer's result from another row

    def release(self) -> None:
        """Give the KV memory back, for scoring to use."""
        self.cache = None

    def reserve(self, slots: int) -> None:
        if self.cache is None or self.cache.shape[3] < slots:
            self.release()
            self.cache = self.model.new_cache(slots)

    @property
    def budget(self) -> int:
        """The most slots that a call may use. Free memory is not measured again while a cache holds it."""
        if self.cache is None:
            self._budget = memory.cache_slots(self.model.ops)
        return self._budget

    def move(self, sources: Indices, first: int) -> None:
        """Copy the keys and values of `sources` to the slots from `first` on, a layer at a time to save memory."""
        assert self.cache is not None
        if not len(moved := np.flatnonzero(sources != first + np.arange(len(sources)))):
            return
        read = self.model.ops.upload(sources[moved[0] :])
        for layer in self.cache:
            layer[:, :, first + moved[0] : first + len(sources)] = layer.index_select(2, read)

    def _prefills(self, prompts: Sequence[MaskedPrompt], gains: CallGains) -> Iterator[Prefill]:
        scheduler = Scheduler(self.model.ops, self, gains)
        scheduler.add([Request(index, prompt) for index, prompt in enumerate(prompts)])
        return scheduler.prefills()

    def _run(self, step: Step, table: Tensor | None, model: Transformer | None = None) -> Tensor:
        assert self.cache is not None
        model = model or self.model
        return model.forward(model.prepare(step), self.cache, table)

    def decode_step(self, step: Step, table: Tensor | None) -> Tensor:
        """Return the logits of a step in which each row is a sequence's newest token."""
        return self.model.logits(self._run(step, table))

    def _layerwise(self, wave: Wave, step: Step, depths: Depths, variants: Indices) -> LayerwisePass:
        assert self.cache is not None
        return LayerwisePass(self.model, step, self.cache, wave.table, depths, wave.edits, variants)

    def _prefill(
        self,
        prefill: Prefill,
        will_decode: bool = False,
        probe: Probe | None = None,
        draft: Draft | None = None,
    ) -> Tensor:
        """Return the final hidden state of the tree's output rows."""
        wave, step, cached_rows = prefill
        rows = indices(np.arange(0 if probe else cached_rows, wave.tree.rows))
        draft = draft if draft and draft.suits(wave) else None
        if probe or wave.is_layerwise:
            layerwise = self._layerwise(wave, step, wave.depths, wave.variants.applied(wave.tree))
            hidden = replace(layerwise, keeps_keys=will_decode, probe=probe, draft=draft).run()
        else:
            parts = passes(self.model, draft, step, rows)
            hidden = torch.cat([self._run(step.part(x, step.outputs), wave.table, by) for by, x in parts])
        self.rows_computed += len(rows)
        self.outputs_computed += len(hidden)
        self.layers_skipped += wave.skipped
        return hidden

    def _decode(self, decode: Decode) -> Tensor:
        wave, places, step = decode
        self.rows_computed += len(places)
        self.outputs_computed += len(places)
        if not (wave.is_patched and any(wave.prompts[place].all_token_edits for place in places)):
            return self.decode_step(step, wave.table)
        layerwise = self._layerwise(wave, step, Depths.unshared(len(places)), wave.variants.before[places])
        return self.model.logits(layerwise.run())

    def _logits_after_prompts(self, wave: Wave, hidden: Tensor) -> Tensor:
        return self.model.logits(hidden[self.model.ops.upload(wave.tree.last_outputs)])

    def _score_branches(self, wave: Wave, hidden: Tensor, on_scores: ScoresCallback) -> None:
        if not (sources := wave.tree.sources):
            return
        rows = np.searchsorted(wave.tree.step.outputs, np.concatenate(list(sources.values())))
        tokens = np.concatenate([prompt.branches.predicted for prompt in wave.prompts if prompt.branches])
        scores, start = score_tokens(self.model, hidden, indices(rows), tokens), 0
        if not np.isfinite(scores.logprobs).all():
            raise not_finite()
        for place, own in sources.items():
            on_scores(wave.requests[place].index, scores.part(start, start + len(own)))
            start += len(own)

    def score(self, prompts: Sequence[MaskedPrompt], gains: CallGains, on_scores: ScoresCallback) -> None:
        for prefill in self._prefills(prompts, gains):
            self._score_branches(prefill.wave, self._prefill(prefill), on_scores)

    def next_logits(self, prompts: Sequence[MaskedPrompt], gains: CallGains) -> Tensor:
        model, ops = self.model, self.model.ops
        hidden = torch.empty(len(prompts), model.config.hidden, dtype=ops.dtype, device=ops.device)
        for prefill in self._prefills(prompts, gains):
            wave = prefill.wave
            places, outputs = indices([request.index for request in wave.requests]), wave.tree.last_outputs
            hidden[ops.upload(places)] = self._prefill(prefill)[ops.upload(outputs)]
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
        """Return the activations [prompts, layers, width] at each prompt's last token."""
        shape = (self.model.config.layers, self.model.config.width(site))
        activations = torch.empty(len(prompts), *shape, dtype=torch.float32)
        for prefill in self._prefills(prompts, gains):
            wave = prefill.wave
            probe = Probe(site, activations.new_empty(len(wave.tree.step.outputs), *shape))
            self._prefill(prefill, probe=probe)
            activations[[request.index for request in wave.requests]] = probe.values[wave.tree.last_outputs]
        if not activations.isfinite().all():
            raise not_finite()
        return activations

    def generate(
        self,
        prompts: Sequence[MaskedPrompt],
        gains: CallGains,
        decoding: Decoding,
        should_continue: Callable[[int, list[int]], bool],
        on_scores: ScoresCallback | None = None,
        on_logits: LogitsCallback | None = None,
        draft: Draft | None = None,
    ) -> list[list[int]]:
        """Return each prompt's new tokens. The scores of any branches go to `on_scores` on the way.

        A response ends at `max_new_tokens`, at a full context, or once `should_continue(index, tokens)` is false.
        A `draft` computes most of each prompt, which must then have no branches.
        """
        if not decoding.max_new_tokens:
            return [[] for _ in prompts]
        config = self.model.config
        requests = [Request(index, x, decoding.noise_offset(x.tokens)) for index, x in enumerate(prompts)]
        scheduler = Scheduler(self.model.ops, self, gains, decoding.max_new_tokens)
        scheduler.add(requests)

        def extend(batch: list[Request], logits: Tensor) -> None:
            # Each token takes `vocab` of its request's random numbers.
            counters = [request.noise_offset + len(request.generated) * config.vocab for request in batch]
            finished, tokens = set(), self._choose(logits, decoding, counters)
            if on_logits:
                on_logits([request.index for request in batch], logits)
            for request, token in zip(batch, tokens, strict=True):
                request.generated.append(token)
                most = min(decoding.max_new_tokens, config.context + 1 - len(request.prompt.tokens))
                if not should_continue(request.index, request.generated) or len(request.generated) == most:
                    finished.add(request)
            scheduler.finish(finished)

        while scheduler.has_work:
            if prefill := scheduler.admit():
                wave, hidden = prefill.wave, self._prefill(prefill, scheduler.response_slots > 0, draft=draft)
                if on_scores:
                    self._score_branches(wave, hidden, on_scores)
                extend(wave.requests, self._logits_after_prompts(wave, hidden))
            elif decode := scheduler.next_step():
                extend(scheduler.running, self._decode(decode))
        return [request.generated for request in requests]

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
