"""Seeded samples and splits."""

import random
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence

from icl_engine.errors import ArgumentError
from icl_engine.tasks.task import Example, Task, text_key

PLAIN_ROWS = (
    48  # a sample of up to so many rows is left nearly as it is drawn, as few-shot studies draw theirs
)
Split = tuple[tuple[Example, ...], tuple[Example, ...]]  # the training examples, and the test examples


def shuffled(size: int, seed: int, purpose: str) -> list[int]:
    """Return a random permutation. `purpose` keeps one seed's several draws independent of each other."""
    order = list(range(size))
    random.Random(f"{purpose} {seed}").shuffle(order)
    return order


def take(
    examples: Sequence[Example], count: int | None, seed: int, first: Sequence[Example] = ()
) -> tuple[Example, ...]:
    """Return all the examples, or a sample of `count` that every larger sample with the same seed includes.

    Those of the examples that are listed as `first` are taken in that order, before any is drawn.
    """
    if count is not None and count < 1:
        raise ArgumentError(f"the number of examples must be at least 1, not {count}")
    if count is None or count >= len(examples):
        return tuple(examples)
    return tuple(_in_drawn_order(examples, seed, first)[:count])


def _in_drawn_order(examples: Sequence[Example], seed: int, first: Sequence[Example]) -> list[Example]:
    drawn = [examples[index] for index in shuffled(len(examples), seed, "take")]
    places = {example: place for place, example in enumerate(dict.fromkeys(first))}
    return sorted(drawn, key=lambda example: places.get(example, len(places))) if places else drawn


def take_each_label(
    task: Task, examples: Sequence[Example], count: int | None, seed: int, first: Sequence[Example] = ()
) -> tuple[Example, ...]:
    """Sample as `take` does, and give every label its least number of rows.

    A row with a label that the sample is short of replaces the last row that can be spared. Every label has one row,
    and half of the rows beyond the first PLAIN_ROWS are shared evenly among the labels.
    """
    sample, labels_of = list(take(examples, count, seed, first)), task.scorer.labels_of
    ordered, count = _in_drawn_order(examples, seed, first), len(sample)
    counts = Counter(label for example in sample for label in labels_of(example))
    for least in sorted({1, max(1, (count - PLAIN_ROWS) // (2 * max(1, len(task.labels))))}):
        taken, place = set(sample), count - 1
        for example in ordered:
            if example in taken or all(counts[label] >= least for label in labels_of(example)):
                continue
            while place >= 0 and any(counts[label] <= least for label in labels_of(sample[place])):
                place -= 1
            if place < 0:
                break
            counts.subtract(labels_of(sample[place]))
            sample[place] = example
            taken.add(example)
            counts.update(labels_of(example))
    return tuple(sample)


def sample_in_order(examples: Sequence[Example], count: int | None, seed: int) -> tuple[Example, ...]:
    return tuple(examples[index] for index in sorted(shuffled(len(examples), seed, "test")[:count]))


def split_halves(examples: Sequence[Example]) -> Split:
    """Split into training and test examples. The first half of each group is for training."""
    groups = [example.group for example in examples]
    quotas: Counter[Hashable] = Counter({group: size - size // 2 for group, size in Counter(groups).items()})
    return _split(examples, range(len(examples) - 1, -1, -1), groups, quotas)


def split_stratified(examples: Sequence[Example], test_size: int, seed: int, by_label: bool) -> Split:
    """Split so that each label of each group has its share of the test examples. A label seen once is not tested."""
    strata = [(example.group, example.answers[0] if by_label else "") for example in examples]
    sizes = Counter(strata)
    seen: Counter[tuple[str, str]] = Counter()
    depths = {}  # how far through its stratum each example comes
    for index in shuffled(len(examples), seed, "split"):
        seen[strata[index]] += 1
        depths[index] = seen[strata[index]] / sizes[strata[index]]
    order = sorted(depths, key=depths.__getitem__)
    return _split(examples, order, strata, Counter(strata[index] for index in order[:test_size]))


def _split(
    examples: Sequence[Example], order: Sequence[int], strata: Sequence[Hashable], quotas: Counter[Hashable]
) -> Split:
    """Move texts to the test side in `order` until the strata have their quotas. A text's copies stay together."""
    copies = defaultdict(list)
    for index in order:
        copies[text_key(examples[index])].append(index)
    tested: set[int] = set()
    wanted, training, passed_over = quotas.copy(), Counter(strata), []
    for rows in copies.values():
        needs = Counter(strata[index] for index in rows)
        if all(count <= wanted[stratum] for stratum, count in needs.items()):
            tested.update(rows)
            wanted.subtract(needs)
            training.subtract(needs)
        else:
            passed_over.append((rows, needs))
    # Where copies leave the test side short, a stratum may go past its quota, but keeps a text for training.
    size = quotas.total()
    for rows, needs in passed_over:
        fits = not tested or len(tested) + len(rows) <= size
        if size and fits and all(count < training[stratum] for stratum, count in needs.items()):
            tested.update(rows)
            training.subtract(needs)
    return (
        tuple(example for index, example in enumerate(examples) if index not in tested),
        tuple(example for index, example in enumerate(examples) if index in tested),
    )
