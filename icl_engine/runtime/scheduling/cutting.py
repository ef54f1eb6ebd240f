"""Where work is cut: sorted prompts into groups that fit, and rows into steps."""

from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from icl_engine.model.backends.ops import Ops
from icl_engine.model.step import Indices
from icl_engine.runtime import memory
from icl_engine.runtime.scheduling.tree import MaskedPrompt


def how_many_fit(prompts: Iterable[MaskedPrompt], rows: int, count: int, extra: int = 0) -> int:
    """Return how many of the first sorted prompts, up to `count`, fit a tree of `rows` with `extra` rows each."""
    taken, previous = 0, None
    for prompt in prompts:
        rows -= len(prompt.tokens) - prompt.shared(previous) + prompt.branch_rows + extra
        if rows < 0 or taken == count:
            break
        taken, previous = taken + 1, prompt
    return taken


def in_order(prompts: Sequence[MaskedPrompt], is_long: Callable[[int], bool]) -> list[list[int]]:
    """Sort the prompts' indices, with a list for each kind of prompt that cannot be in a wave with another kind.

    Under LongRoPE long and short prompts share no keys. Prompts with reused tokens run in smaller waves.
    """
    kinds: dict[tuple[bool, bool], list[int]] = {}
    for index in sorted(range(len(prompts)), key=lambda index: prompts[index].order()):
        kinds.setdefault((bool(prompts[index].reused), is_long(prompts[index].longest)), []).append(index)
    return [kinds[kind] for kind in sorted(kinds)]


def in_groups(
    prompts: Sequence[MaskedPrompt],
    rows: int,
    count: int,
    extra: int = 0,
    is_long: Callable[[int], bool] = lambda _: False,
) -> Iterator[list[int]]:
    """Yield the sorted prompts' indices, as many at a time as `how_many_fit` allows, and at least one."""
    for members in in_order(prompts, is_long):
        first = 0
        while first < len(members):
            rest = (prompts[members[place]] for place in range(first, len(members)))
            size = max(1, how_many_fit(rest, rows, count, extra))
            yield members[first : first + size]
            first += size


def in_steps(ops: Ops, rows: Indices) -> list[Indices]:
    """Cut rows into steps of equal size. In a tree, each step needs only the steps before it."""
    return np.array_split(rows, -(-len(rows) // memory.step_rows(ops)))
