"""Giving reused tokens their keys and values, from encodings that are kept or are computed now."""

from collections.abc import Callable, Sequence

import numpy as np

from icl_engine.model.step import Indices, indices
from icl_engine.runtime.memory import MOST_SEQUENCES
from icl_engine.runtime.scheduling.cutting import in_groups
from icl_engine.runtime.scheduling.prefills import Borrowed, Prefill
from icl_engine.runtime.scheduling.request import Request
from icl_engine.runtime.scheduling.tree import Order
from icl_engine.runtime.scheduling.waves import Wave

SOURCES_SHARE = 1 / 8  # of the slots, for the sources that are computed together
# This copies keys and values from some slots to others, and rotates each key by a number of positions.
Move = Callable[[Indices, Indices, Indices], None]


def fill_borrowed(prefill: Prefill, compute: Callable[[Prefill], object], move: Move) -> None:
    """Fill the slots of a running wave's borrowed rows. An encoding is copied before anything can make it give way."""
    slots, prefixes = prefill.slots, prefill.slots.cache.prefixes

    def copy(found: Sequence[tuple[Borrowed, Indices]]) -> None:
        if found:
            sources = [encoding[: x.piece.length][-len(x.rows) :] for x, encoding in found]
            distances = [np.full(len(x.rows), x.piece.position - x.piece.start) for x, _ in found]
            targets = prefill.step.slots[np.concatenate([x.rows for x, _ in found])]
            move(np.concatenate(sources), targets, indices(np.concatenate(distances)))

    kept, by_source = [], dict[Order, list[Borrowed]]()
    for each in prefill.borrowed:
        if len(encoding := prefixes.find(each.scope, each.encoded)) >= each.piece.length:
            kept.append((each, encoding))
        else:
            by_source.setdefault(each.source.order(), []).append(each)
    copy(kept)

    readers = list(by_source.values())
    sources = [own[0].source for own in readers]
    in_use = prefill.step.slots  # those of its branches too, which no running sequence holds
    room = min(int(SOURCES_SHARE * slots.limit), slots.limit - len(in_use))
    for group in in_groups(sources, room, MOST_SEQUENCES):
        prefixes.favour_encodings()
        wave = Wave(prefill.wave.call, [Request(index, sources[index]) for index in group])
        encoded = Prefill(wave, slots, in_use=in_use)
        compute(encoded)
        computed = [
            (each, encoded.step.slots[rows[each.piece.start :]])
            for index, rows in zip(group, wave.tree.paths(), strict=True)
            for each in readers[index]
        ]
        for each, encoding in computed:
            prefixes.keep(each.scope, each.encoded, encoding)
        copy(computed)
