"""The settings at which transformers does a piece of work fastest on this machine."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cache
from typing import NamedTuple

from icl_engine.benchmark import machine
from icl_engine.benchmark.baseline import BATCH, Transformers
from icl_engine.benchmark.onednn import has_onednn, on_onednn
from icl_engine.benchmark.workloads import Generation

BATCHES = (8, BATCH, 128)


class Settings(NamedTuple):
    batch: int
    products: str  # "torch" or "oneDNN"


@contextmanager
def _applied(peer: Transformers, settings: Settings) -> Iterator[None]:
    peer.batch = settings.batch
    try:
        with on_onednn(peer.model) if settings.products == "oneDNN" else nullcontext():
            yield
    finally:
        peer.batch = BATCH


@contextmanager
def best_settings(work: Generation) -> Iterator[Settings]:
    """The products are chosen first and then the batch, each by a run of the work's sample."""
    peer, sample = work.baseline, work.sample()

    @cache
    def seconds(settings: Settings) -> float:
        with _applied(peer, settings):
            work.warm_up(peer)
            return machine.measure(lambda: sample.theirs(peer), peer.device).seconds

    # The packed weights are a second copy, and a third in a backward pass.
    can_pack = (
        has_onednn(next(peer.model.parameters())) and machine.free_bytes(peer.device) > 3 * peer.weight_bytes
    )
    best = Settings(min(BATCH, sample.batchable), "torch")
    if can_pack:
        best = min(best, best._replace(products="oneDNN"), key=seconds)
    if len(batches := sorted({min(batch, sample.batchable) for batch in BATCHES})) > 1:
        best = min((best._replace(batch=batch) for batch in batches), key=seconds)
    with _applied(peer, best):
        work.warm_up(peer)
        yield best
