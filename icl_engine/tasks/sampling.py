"""Seeded samples and splits."""

import random
from collections import Counter
from collections.abc import Sequence

from icl_engine.errors import ArgumentError
from icl_engine.tasks.task import Example

Split = tuple[tuple[Example, ...], tuple[Example, ...]]  # train, test


def shuffled(size: int, seed: int, purpose: str) -> list[int]:
    """A permutation. The purpose keeps one seed's several draws independent of each other."""
    order = list(range(size))
    random.Random(f"{purpose} {seed}").shuffle(order)
    return order


def take(examples: Sequence[Example], count: int | None, seed: int) -> tuple[Example, ...]:
    """All the examples, or a sample of `count` that every larger sample includes."""
    if count is not None and count < 1:
        raise ArgumentError(f"the number of examples must be at least 1, not {count}")
    if count is None or count >= len(examples):
        return tuple(examples)
    return tuple(examples[index] for index in shuffled(len(examples), seed, "take")[:count])


def sample_in_order(examples: Sequence[Example], count: int | None, seed: int) -> tuple[Example, ...]:
    return tuple(examples[index] for index in sorted(shuffled(len(examples), seed, "test")[:count]))


def split_halves(examples: Sequence[Example]) -> Split:
    """The first half of each group trains, and the rest tests."""
    sizes = Counter(example.group for example in examples)
    seen: Counter[str] = Counter()
    tested = set()
    for index, example in enumerate(examples):
        seen[example.group] += 1
        if seen[example.group] > sizes[example.group] // 2:
            tested.add(index)
    return _split(examples, tested)


def split_stratified(examples: Sequence[Example], test_size: int, seed: int, by_label: bool) -> Split:
    """Each label of each group gives its share of the test examples. A label seen once trains."""
    strata = [(example.group, example.answers[0] if by_label else "") for example in examples]
    sizes = Counter(strata)
    seen: Counter[tuple[str, str]] = Counter()
    depths = {}  # how far through its stratum each example comes
    for index in shuffled(len(examples), seed, "split"):
        seen[strata[index]] += 1
        depths[index] = seen[strata[index]] / sizes[strata[index]]
    return _split(examples, set(sorted(depths, key=depths.__getitem__)[:test_size]))


def _split(examples: Sequence[Example], tested: set[int]) -> Split:
    return (
        tuple(example for index, example in enumerate(examples) if index not in tested),
        tuple(example for index, example in enumerate(examples) if index in tested),
    )
