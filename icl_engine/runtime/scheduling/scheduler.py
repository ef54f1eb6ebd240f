"""The scheduler: which requests start next, which get a token, and which give their memory back.

Requests are admitted in waves, each a prefix tree, as others finish. A response takes its slots a page at a time.
If the slots run out, the newest requests are preempted: they wait again, and are computed anew with their tokens.

A sweep is a call with patches, or with masks that agree in the first layer, so that rows can be shared by depth.
"""

from collections import deque
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from itertools import chain
from typing import NamedTuple, Protocol

import numpy as np

from icl_engine.model.backends.ops import Ops
from icl_engine.model.step import SLOT, Indices, Step, indices
from icl_engine.runtime.interventions.gains import CallGains, gain_ids_by_layer, share_first_layer
from icl_engine.runtime.memory import MOST_SEQUENCES
from icl_engine.runtime.scheduling.cutting import how_many_fit, in_groups, in_order
from icl_engine.runtime.scheduling.request import Request
from icl_engine.runtime.scheduling.slots import NO_SLOTS, Slots
from icl_engine.runtime.scheduling.tree import MaskedPrompt
from icl_engine.runtime.scheduling.waves import Wave

MOST_IN_A_SWEEP = (
    4096  # so many requests run at once if none decodes: a prompt may have a patch for each head
)
LEAST_PAGE = (
    32  # a page has this many slots, or a quarter of those that its response has filled if that is more
)
EXPECTED_TOKENS = 128  # the length that is assumed for a response, until longer ones use the memory up
# How much of the batch and of the slots must be free for a wave to join others. A sweep shares only within a wave.
REFILL_SHARE, SWEEP_REFILL_SHARE = 0.25, 0.75


class Cache(Protocol):
    @property
    def budget(self) -> int:
        """The most slots that a call may use. A single sequence may exceed it."""

    def reserve(self, slots: int) -> None:
        """Make room for this many slots. The keys and values that are held may be lost."""

    def move(self, sources: Indices, first: int) -> None: ...


class Prefill(NamedTuple):
    wave: Wave
    step: Step  # the step of the wave's tree, with the slots that it was given
    cached_rows: int  # this many of its first rows have their keys and values already, from the wave before


class Decode(NamedTuple):
    wave: Wave  # has every running request, and perhaps some that have finished
    places: Indices  # each row's place in the wave
    step: Step


class Scheduler:
    """Schedules one call. The caller appends each token to its request, and says which requests `finish`."""

    def __init__(self, ops: Ops, cache: Cache, gains: CallGains, max_new_tokens: int = 0) -> None:
        self.ops, self.cache, self.budget, self.is_long = ops, cache, cache.budget, ops.config.is_long
        self.gains, self.gain_ids = gains, gain_ids_by_layer(gains, ops.config.layers, ops.config.neurons)
        self.is_sweep = share_first_layer(self.gain_ids)
        self.may_run_wide = not max_new_tokens and len(gains) <= MOST_SEQUENCES
        # A response's last token needs no slot, since its keys are never read.
        self.response_slots = min(max(max_new_tokens - 1, 0), ops.config.context)
        self.expected_tokens = min(self.response_slots, EXPECTED_TOKENS)

        self.unplanned: list[Request] = []  # these are sorted into queues once `waiting` is empty
        self.waiting: deque[deque[Request]] = deque()  # each queue is sorted, and no wave takes from two
        self.running: list[Request] = []
        self.peak_slots: int | None = None  # what the waiting requests can use at once, if that is worked out
        self.slots, self.long = Slots(cache.move), False
        self.last_prompt: MaskedPrompt | None = None  # its keys and values are in `slots.last_prompt`
        self.decode_wave: Wave | None = None

    @property
    def max_running(self) -> int:
        return MOST_IN_A_SWEEP if self.is_sweep and self.may_run_wide else MOST_SEQUENCES

    @property
    def has_work(self) -> bool:
        return bool(self.running or self.waiting or self.unplanned)

    def add(self, requests: Sequence[Request]) -> None:
        self.unplanned += requests
        self.is_sweep = self.is_sweep or any(request.prompt.edits for request in requests)

    def prefills(self) -> Iterator[Prefill]:
        """Yield every wave of a call that decodes nothing."""
        while prefill := self.admit():
            yield prefill
            self.finish(prefill.wave.places)

    def admit(self) -> Prefill | None:
        """Start the next wave of requests, if there is room for one that is worth a pass."""
        if not (requests := self._take_waiting()):
            return None
        wave = self._wave(requests)
        tree, slots = wave.tree, self.slots
        if not self.running:
            self._reserve(wave)
        cached_rows = 0
        if not wave.is_layerwise and tree.step.long == self.long:
            shared = requests[0].to_prefill.shared(self.last_prompt)
            cached_rows = min(shared, len(slots.last_prompt), int(tree.step.outputs[0]))
        first_slot = slots.take(tree.rows, cached_rows)
        slots.add(tree.prompt_spans, first_slot, len(self.running))
        slots.last_prompt = NO_SLOTS if wave.is_layerwise else tree.rows_of(len(requests) - 1) + first_slot
        self.last_prompt, self.long = requests[-1].to_prefill, tree.step.long
        self.decode_wave = None if self.running else wave
        self.running += requests
        spans = tree.step.spans.copy()
        spans[:, SLOT] += first_slot
        return Prefill(wave, replace(tree.step, slots=tree.step.slots + first_slot, spans=spans), cached_rows)

    def next_step(self) -> Decode | None:
        """Return a step with a row for the newest token of each running request, if any is left."""
        if outgrown := [request for request in self.running if self.is_long(request.length) != self.long]:
            self.preempt(outgrown)  # under LongRoPE all their keys change
        self._add_pages()
        if not self.running:
            return None
        wave = self.decode_wave = self.decode_wave or self._wave(list(self.running))
        places, positions = indices([wave.places[request] for request in self.running]), self._positions()
        step = Step(
            tokens=indices([request.generated[-1] for request in self.running]),
            positions=positions,
            slots=self.slots.of(positions),
            gain_rows=wave.gain_rows[places],
            spans=self.slots.spans,
            outputs=indices(np.arange(len(places))),
            long=self.long,
        )
        return Decode(wave, places, step)

    def finish(self, requests: Collection[Request]) -> None:
        """Stop running these requests, and free their slots."""
        if requests:
            rows = [row for row, request in enumerate(self.running) if request not in requests]
            self.running = [self.running[row] for row in rows]
            self.slots.keep(indices(rows))

    def preempt(self, requests: Sequence[Request]) -> None:
        """Free these requests' slots, and let them wait to be computed anew with what they have generated."""
        for request in requests:
            tokens = np.concatenate([request.prompt.tokens, indices(request.generated)])
            request.to_prefill = replace(request.prompt, tokens=tokens, branches=None)
        self.finish(set(requests))
        self.add(requests)

    def _positions(self) -> Indices:
        return indices([request.length - 1 for request in self.running])

    def _wave(self, requests: list[Request]) -> Wave:
        return Wave(self.ops, requests, self.gains, self.gain_ids)

    def _take_waiting(self) -> list[Request]:
        if not (self.waiting or self.unplanned):
            return []
        promised = sum(max(0, self.expected_tokens - len(request.generated)) for request in self.running)
        budget = min(self.budget, self.slots.capacity) if self.running else self.budget
        free_places, free_slots = self.max_running - len(self.running), budget - self.slots.held - promised
        share = SWEEP_REFILL_SHARE if self.is_sweep else REFILL_SHARE
        if self.running and (free_places < share * self.max_running or free_slots < share * budget):
            return []
        if not self.waiting:
            self.waiting.extend(map(deque, self._plan(self.unplanned)))
            self.unplanned, self.peak_slots = [], None
        queue = self.waiting[0]
        if self.running and self.is_long(queue[0].to_prefill.longest) != self.long:
            return []
        count = how_many_fit((x.to_prefill for x in queue), free_slots, free_places, self.expected_tokens)
        requests = [queue.popleft() for _ in range(count if self.running else max(count, 1))]
        if not queue:
            self.waiting.popleft()
        return requests

    def _reserve(self, wave: Wave) -> None:
        """Give the cache the size that the call can use. Nothing is running, so the cache may be made anew."""
        rows, count = wave.tree.rows, len(wave.requests)
        if self.waiting and self.peak_slots is None:
            self.peak_slots = self._peak_slots([x.to_prefill for x in chain(wave.requests, *self.waiting)])
        # The size is a power of two, so that calls of about one size keep one cache, and the graphs that read it.
        ample = 1 << max(rows + self.response_slots * count, self.peak_slots or 0).bit_length()
        if (slots := max(rows + self.expected_tokens * count, min(ample, self.budget))) > self.slots.capacity:
            self.cache.reserve(slots)
            self.slots.capacity, self.slots.last_prompt = slots, NO_SLOTS

    def _peak_slots(self, prompts: Sequence[MaskedPrompt]) -> int:
        """Estimate the most slots that these prompts use at once, if none of them has to wait for memory."""
        shared = np.array([b.shared(a) for a, b in zip([None, *prompts], prompts, strict=False)])
        own = np.array([len(x.tokens) + x.branch_rows + self.response_slots for x in prompts]) - shared
        totals, count = np.concatenate([[0], np.cumsum(own)]), min(self.max_running, len(own))
        together = (totals[count:] - totals[:-count]).max()  # prompts that run together are neighbours
        # Each wave holds its own copy of a prefix, and a wave joins only while a share of the slots is free.
        copies = shared.max() / REFILL_SHARE if self.response_slots else shared.max()
        return int((together + copies) / (1 - REFILL_SHARE))

    def _add_pages(self) -> None:
        """Give a page to each running request that has filled its last, preempting the newest until they fit."""
        while self.running:
            positions = self._positions()
            if not len(rows := indices(np.flatnonzero(self.slots.of(positions) < 0))):
                return
            filled = indices([len(self.running[row].generated) - 1 for row in rows])
            sizes = np.minimum(np.maximum(filled // 4, LEAST_PAGE), self.response_slots - filled)
            if self.slots.held + sizes.sum() <= self.slots.capacity:
                return self.slots.add_pages(rows, positions[rows], sizes)
            self.expected_tokens = min(self.response_slots, max(self.expected_tokens, 2 * int(filled.max())))
            self.preempt(self.running[-1:])

    def _plan(self, requests: list[Request]) -> list[list[Request]]:
        """Queue the requests by mask, which shares the most tokens, unless queueing by text computes less."""
        by_variant = self._sorted(requests)
        variants = len({(x.prompt.gain_row, x.prompt.all_token_edits) for x in requests})
        if not self.is_sweep or variants == 1 or len(self._full_waves(by_variant)) == 1:
            return by_variant
        return min(by_variant, self._by_text(requests, variants), key=self._work)

    def _sorted(self, requests: list[Request]) -> list[list[Request]]:
        queues = in_order([request.to_prefill for request in requests], self.is_long)
        return [[requests[i] for i in queue] for queue in queues]

    def _by_text(self, requests: list[Request], variants: int) -> list[list[Request]]:
        """Queue a few texts at a time under all their masks and patches, which shares the most layers."""
        texts = [MaskedPrompt(0, request.to_prefill.tokens) for request in requests]
        rows = max(self.budget // variants, 2 * max(len(text.tokens) for text in texts))
        groups = in_groups(texts, rows, max(1, self.max_running // variants) * variants)
        return [queue for group in groups for queue in self._sorted([requests[i] for i in group])]

    def _full_waves(self, queues: list[list[Request]]) -> list[list[Request]]:
        limits = self.budget, self.max_running, self.expected_tokens
        return [
            [queue[i] for i in group]
            for queue in queues
            for group in in_groups([x.to_prefill for x in queue], *limits)
        ]

    def _work(self, queues: list[list[Request]]) -> int:
        return sum(self._wave(requests).work for requests in self._full_waves(queues))
