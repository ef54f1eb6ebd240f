"""The scheduler: which prompts start next, which sequences get a token, and which give their memory back.

Prompts are admitted in waves, each a prefix tree, as others end. A response takes its slots a page at a time.
If they run out, the newest sequences wait again, and are computed anew with what they have written.
"""

from collections import deque
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple, Protocol

import numpy as np

from icl_engine.model.backends.ops import Ops
from icl_engine.model.step import SLOT, Indices, Step, indices
from icl_engine.runtime.interventions.gains import CallGains, mark_gains
from icl_engine.runtime.memory import MOST_SEQUENCES
from icl_engine.runtime.scheduling.cutting import how_many_fit, in_groups, in_order
from icl_engine.runtime.scheduling.slots import NO_SLOTS, Slots
from icl_engine.runtime.scheduling.tree import MaskedPrompt
from icl_engine.runtime.scheduling.waves import Wave, some_agree

MOST_IN_A_SWEEP = 4096  # where nothing is decoded: one prompt may come with a patch for each head
LEAST_PAGE = 32  # slots. A later page has a quarter of those that its response has filled
EXPECTED_TOKENS = 128  # of a response, until longer ones use the memory up
# How much of the seats and the slots must be free for a wave to join others. A sweep shares only within a wave.
REFILL_SHARE, SWEEP_REFILL_SHARE = 0.25, 0.75


class Cache(Protocol):
    @property
    def budget(self) -> int:
        """In slots. One sequence may exceed it."""

    def reserve(self, slots: int) -> None:
        """What it holds may be lost."""

    def move(self, sources: Indices, first: int) -> None: ...


class Prefill(NamedTuple):
    wave: Wave
    step: Step  # its tree's, with the slots that it was given
    known: int  # so many of its first rows have their keys and values there, from the wave before


class Decode(NamedTuple):
    wave: Wave  # has all that run, and perhaps some that have ended
    places: Indices  # of each row, in the wave
    step: Step


class Scheduler:
    """Of one call. The caller adds each new token to `made`, and says which prompts have come to their `end`."""

    def __init__(
        self, ops: Ops, cache: Cache, prompts: Sequence[MaskedPrompt], gains: CallGains, most_tokens: int = 0
    ) -> None:
        self.ops, self.cache, self.budget, self.is_long = ops, cache, cache.budget, ops.config.is_long
        self.given, self.gains = prompts, gains
        self.prompts = list(prompts)  # with what each had written when it last had to wait
        self.made: list[list[int]] = [[] for _ in prompts]
        # The slots of a whole response. Its last token's keys are never needed.
        self.room = min(max(most_tokens - 1, 0), ops.config.context)
        self.expected = min(self.room, EXPECTED_TOKENS)

        self.marks = mark_gains(gains, ops.config.layers, ops.config.neurons)
        self.is_sweep = some_agree(self.marks) or any(prompt.edits for prompt in prompts)
        is_wide = self.is_sweep and not most_tokens and len(gains) <= MOST_SEQUENCES
        self.seats = MOST_IN_A_SWEEP if is_wide else MOST_SEQUENCES

        self.unplanned = list(range(len(prompts)))
        self.queues: deque[deque[int]] = deque()  # each is sorted, and no wave takes from two
        self.running: list[int] = []
        self.peak_slots: int | None = None  # what the planned prompts can use at once, if that is worked out
        self.slots, self.long = Slots(cache.move), False
        self.stem: MaskedPrompt | None = None  # the prompt of `slots.stem`
        self.batch: Wave | None = None

    @property
    def has_work(self) -> bool:
        return bool(self.running or self.queues or self.unplanned)

    def waves(self) -> Iterator[Prefill]:
        """Where nothing is decoded."""
        while prefill := self.admit():
            yield prefill
            self.end(prefill.wave.places)

    def admit(self) -> Prefill | None:
        """The next wave, if there is room for one that is worth a pass. Its prompts are running from here on."""
        if not (members := self._next_members()):
            return None
        wave, first = self._wave(members), self.prompts[members[0]]
        tree, slots = wave.tree, self.slots
        if not self.running:
            self._reserve(wave)
        known = 0
        if not wave.is_layerwise and tree.step.long == self.long:
            known = min(first.shared(self.stem), len(slots.stem), int(tree.step.outputs[0]))
        first_slot = slots.take(tree.rows, known)
        slots.add(tree.prompt_spans, first_slot, len(self.running))
        slots.stem = NO_SLOTS if wave.is_layerwise else tree.rows_of(len(members) - 1) + first_slot
        self.stem, self.long = self.prompts[members[-1]], tree.step.long
        self.batch = None if self.running else wave
        self.running += members
        spans = tree.step.spans.copy()
        spans[:, SLOT] += first_slot
        return Prefill(wave, replace(tree.step, slots=tree.step.slots + first_slot, spans=spans), known)

    def next_step(self) -> Decode | None:
        """A row for the newest token of each running sequence, if any is left."""
        self._wait_again([x for x in self.running if self.is_long(self._length(x)) != self.long])
        self._add_pages()
        if not self.running:
            return None
        wave = self.batch = self.batch or self._wave(list(self.running))
        places, positions = indices([wave.places[index] for index in self.running]), self._positions()
        step = Step(
            tokens=indices([self.made[index][-1] for index in self.running]),
            positions=positions,
            slots=self.slots.of(positions),
            gain_rows=wave.gain_rows[places],
            spans=self.slots.spans,
            outputs=indices(np.arange(len(places))),
            long=self.long,
        )
        return Decode(wave, places, step)

    def end(self, ended: Collection[int]) -> None:
        if ended:
            rows = [row for row, index in enumerate(self.running) if index not in ended]
            self.running = [self.running[row] for row in rows]
            self.slots.keep(indices(rows))

    def _length(self, index: int) -> int:
        return len(self.given[index].tokens) + len(self.made[index])

    def _positions(self) -> Indices:
        return indices([self._length(index) - 1 for index in self.running])

    def _wave(self, members: list[int]) -> Wave:
        return Wave.of(self.ops, members, self.prompts, self.gains, self.marks)

    def _next_members(self) -> list[int]:
        if not (self.queues or self.unplanned):
            return []
        promised = sum(max(0, self.expected - len(self.made[index])) for index in self.running)
        budget = min(self.budget, self.slots.capacity) if self.running else self.budget
        seats, slots = self.seats - len(self.running), budget - self.slots.held - promised
        share = SWEEP_REFILL_SHARE if self.is_sweep else REFILL_SHARE
        if self.running and (seats < share * self.seats or slots < share * budget):
            return []
        if not self.queues:
            self.queues.extend(map(deque, self._plan(self.unplanned)))
            self.unplanned, self.peak_slots = [], None
        queue = self.queues[0]
        if self.running and self.is_long(self.prompts[queue[0]].longest) != self.long:
            return []
        count = how_many_fit((self.prompts[index] for index in queue), slots, seats, self.expected)
        members = [queue.popleft() for _ in range(count if self.running else max(count, 1))]
        if not queue:
            self.queues.popleft()
        return members

    def _reserve(self, wave: Wave) -> None:
        """Give the cache the size that the call can use. Nothing is running, so the cache may be made anew."""
        rows, count = wave.tree.rows, len(wave.members)
        if self.queues and self.peak_slots is None:
            self.peak_slots = self._peak_slots([wave.members, *self.queues])
        # A power of two, so that calls of about one size keep one cache, and the graphs that read it.
        ample = 1 << max(rows + self.room * count, self.peak_slots or 0).bit_length()
        if (slots := max(rows + self.expected * count, min(ample, self.budget))) > self.slots.capacity:
            self.cache.reserve(slots)
            self.slots.capacity, self.slots.stem = slots, NO_SLOTS

    def _peak_slots(self, queues: Sequence[Iterable[int]]) -> int:
        """About the most slots that these prompts use at once, if none of them has to wait for memory."""
        prompts = [self.prompts[index] for queue in queues for index in queue]
        shared = np.array([b.shared(a) for a, b in zip([None, *prompts], prompts, strict=False)])
        own = np.array([len(prompt.tokens) + prompt.branch_rows + self.room for prompt in prompts]) - shared
        totals, seats = np.concatenate([[0], np.cumsum(own)]), min(self.seats, len(own))
        seated = (totals[seats:] - totals[:-seats]).max()  # prompts that run together are neighbours
        # Each wave holds its own copy of a prefix, and a wave joins only while a share of the slots is free.
        copies = shared.max() / REFILL_SHARE if self.room else shared.max()
        return int((seated + copies) / (1 - REFILL_SHARE))

    def _add_pages(self) -> None:
        while self.running:
            positions = self._positions()
            if not len(rows := indices(np.flatnonzero(self.slots.of(positions) < 0))):
                return
            filled = indices([len(self.made[self.running[row]]) - 1 for row in rows])
            sizes = np.minimum(np.maximum(filled // 4, LEAST_PAGE), self.room - filled)
            if self.slots.held + sizes.sum() <= self.slots.capacity:
                return self.slots.add_pages(rows, positions[rows], sizes)
            self.expected = min(self.room, max(self.expected, 2 * int(filled.max())))
            self._wait_again(self.running[-1:])

    def _wait_again(self, members: list[int]) -> None:
        for index in members:
            tokens = np.concatenate([self.given[index].tokens, indices(self.made[index])])
            self.prompts[index] = replace(self.given[index], tokens=tokens, branches=None)
        self.unplanned += members
        self.end(set(members))

    def _plan(self, members: list[int]) -> list[list[int]]:
        """One mask's prompts after another's, which shares the most tokens, unless going by text computes less."""
        by_variant = in_order(self.prompts, members, self.is_long)
        variants = len({(self.prompts[index].gain_row, self.prompts[index].everywhere) for index in members})
        if not self.is_sweep or variants == 1 or len(self._full_waves(by_variant)) == 1:
            return by_variant
        return min(by_variant, self._by_text(members, variants), key=self._work)

    def _by_text(self, members: list[int], variants: int) -> list[list[int]]:
        """A few texts at a time, under all their masks and patches, which shares the most layers."""
        texts = [MaskedPrompt(0, self.prompts[index].tokens) for index in members]
        rows = max(self.budget // variants, 2 * max(len(text.tokens) for text in texts))
        groups = in_groups(texts, rows, max(1, self.seats // variants) * variants)
        return [
            queue
            for few in groups
            for queue in in_order(self.prompts, (members[i] for i in few), self.is_long)
        ]

    def _full_waves(self, queues: list[list[int]]) -> list[list[int]]:
        return [
            [queue[place] for place in group]
            for queue in queues
            for group in in_groups([self.prompts[i] for i in queue], self.budget, self.seats, self.expected)
        ]

    def _work(self, queues: list[list[int]]) -> int:
        return sum(self._wave(members).work for members in self._full_waves(queues))
