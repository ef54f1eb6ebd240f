"""The prefix tree: each token that prompts share under one mask is one row."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from icl_engine.model.step import LENGTH, ROW_BEGIN, SLOT, Indices, Step, indices, keep_rows, ranges


@dataclass(frozen=True)
class MaskedPrompt:
    """A whole tokenised prompt under one mask."""

    gain_row: int
    tokens: Indices

    def order(self) -> tuple[int, bytes]:
        """Sorting by this puts prompts with a common prefix side by side, a prefix before its extensions."""
        return self.gain_row, self.tokens.tobytes()

    def shared(self, other: "MaskedPrompt | None") -> int:
        # A mask changes keys and values, so nothing is shared across masks.
        if other is None or other.gain_row != self.gain_row:
            return 0
        length = min(len(self.tokens), len(other.tokens))
        differing = np.flatnonzero(self.tokens[:length] != other.tokens[:length])
        return int(differing[0]) if len(differing) else length


def in_groups(
    prompts: Sequence[MaskedPrompt],
    rows: int,
    count: int,
    extra: int = 0,
    is_long: Callable[[int], bool] = lambda _: False,
) -> Iterator[list[int]]:
    """Sorted runs of at most `count` prompts whose tree, with `extra` rows each, fits `rows` (one always does).

    Under LongRoPE a long prompt's keys are not those of a short one, so no run holds both.
    """
    long = [is_long(len(prompt.tokens)) for prompt in prompts]
    group: list[int] = []
    used = 0
    for index in sorted(range(len(prompts)), key=lambda i: (long[i], prompts[i].order())):
        alone = len(prompts[index].tokens) + extra
        added = alone - prompts[index].shared(prompts[group[-1]] if group else None)
        if group and (used + added > rows or len(group) == count or long[index] != long[group[0]]):
            yield group
            group, used, added = [], 0, alone
        group.append(index)
        used += added
    if group:
        yield group


@dataclass(slots=True)
class _Run:
    """Consecutive tokens, and the prompts that read them all."""

    slot: int
    length: int
    position: int
    readers_begin: int
    readers_end: int

    @property
    def span(self) -> list[int]:
        return [self.slot, self.length, self.position, self.readers_begin, self.readers_end]


class PrefixTree:
    """Built from sorted prompts. Rows are in depth-first order, and row i has slot i.

    The readers of any run of keys are therefore consecutive, whether counted in rows or in prompts.
    """

    def __init__(
        self, prompts: Sequence[MaskedPrompt], is_long: Callable[[int], bool] = lambda _: False
    ) -> None:
        shared = indices([prompt.shared(prompts[i - 1] if i else None) for i, prompt in enumerate(prompts)])
        lengths = indices([len(prompt.tokens) for prompt in prompts])
        own = lengths - shared
        starts = indices([0, *np.cumsum(own)])
        self.rows = int(starts[-1])
        self.last_rows = starts[1:] - 1  # a repeated prompt adds no row, and ends where its twin does
        self.lengths = lengths

        runs: list[_Run] = []
        stack: list[_Run] = []  # the runs of the current prompt
        for index, (depth, count, start) in enumerate(
            zip(shared.tolist(), own.tolist(), starts.tolist(), strict=False)
        ):
            while stack and stack[-1].position >= depth:
                stack.pop().readers_end = index
            if stack and stack[-1].position + stack[-1].length > depth:  # this prompt leaves it midway
                run = stack[-1]
                kept = depth - run.position
                runs.append(_Run(run.slot + kept, run.length - kept, depth, run.readers_begin, index))
                run.length = kept
            if count:
                runs.append(_Run(start, count, depth, index, len(prompts)))
                stack.append(runs[-1])
        self.prompt_spans = indices(sorted(run.span for run in runs))  # spans whose "rows" are prompts

        spans = self.prompt_spans.copy()
        spans[:, ROW_BEGIN:] = np.stack([spans[:, SLOT], starts[spans[:, -1]]], 1)
        self.step = Step(
            tokens=np.concatenate(
                [prompt.tokens[depth:] for prompt, depth in zip(prompts, shared, strict=True)]
            ),
            positions=ranges(shared, own),
            slots=indices(np.arange(self.rows)),
            gain_rows=indices(np.repeat([prompt.gain_row for prompt in prompts], own)),
            spans=spans,
            outputs=np.unique(self.last_rows),
            long=is_long(int(lengths[0])),
        )

    def rows_of(self, prompt: int) -> Indices:
        """The row of each token of a prompt."""
        spans = keep_rows(self.prompt_spans, indices([prompt]))
        return ranges(spans[:, SLOT], spans[:, LENGTH])

    def steps(self, most_rows: int) -> Iterator[Step]:
        """The tree in equal parts, each of which needs only those before it."""
        whole = self.step
        for rows in np.array_split(whole.slots, -(-self.rows // most_rows)):
            yield Step(
                whole.tokens[rows],
                whole.positions[rows],
                rows,
                whole.gain_rows[rows],
                keep_rows(whole.spans, rows),
                indices(np.flatnonzero(np.isin(rows, whole.outputs))),
                whole.long,
            )
