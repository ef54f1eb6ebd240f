"""The prefix tree: each token that prompts share under one mask is one row."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from icl_engine.model.step import LENGTH, ROW_BEGIN, SLOT, Indices, Step, indices, keep_rows, ranges


@dataclass(frozen=True)
class Path:
    """A whole tokenised prompt under one mask."""

    gain_row: int
    tokens: Indices

    def order(self) -> tuple[int, bytes]:
        """Sorting by this puts paths with a common prefix side by side, a prefix before its extensions."""
        return self.gain_row, self.tokens.tobytes()

    def shared(self, other: "Path | None") -> int:
        # A mask changes keys and values, so nothing is shared across masks.
        if other is None or other.gain_row != self.gain_row:
            return 0
        length = min(len(self.tokens), len(other.tokens))
        differing = np.flatnonzero(self.tokens[:length] != other.tokens[:length])
        return int(differing[0]) if len(differing) else length


def in_groups(paths: Sequence[Path], rows: int, count: int, extra: int = 0) -> Iterator[list[int]]:
    """Sorted runs of at most `count` paths whose tree, with `extra` rows a path, fits in `rows` (one always does)."""
    group: list[int] = []
    used = 0
    for index in sorted(range(len(paths)), key=lambda i: paths[i].order()):
        alone = len(paths[index].tokens) + extra
        added = alone - paths[index].shared(paths[group[-1]] if group else None)
        if group and (used + added > rows or len(group) == count):
            yield group
            group, used, added = [], 0, alone
        group.append(index)
        used += added
    if group:
        yield group


class PrefixTree:
    """Built from sorted paths. Rows are in depth-first order, and row i has slot i.

    The readers of any run of keys are therefore consecutive, whether counted in rows or in paths.
    """

    def __init__(self, paths: Sequence[Path]) -> None:
        shared = indices([path.shared(paths[i - 1] if i else None) for i, path in enumerate(paths)])
        lengths = indices([len(path.tokens) for path in paths])
        own = lengths - shared
        starts = indices([0, *np.cumsum(own)])
        self.rows = int(starts[-1])
        self.last_rows = starts[1:] - 1  # a repeated prompt adds no row, and ends where its twin does
        self.lengths = lengths

        runs: list[list[int]] = []  # slot, length, position, first path, last path + 1
        stack: list[list[int]] = []  # the runs of the current path
        for index, (depth, count, start) in enumerate(
            zip(shared.tolist(), own.tolist(), starts.tolist(), strict=False)
        ):
            while stack and stack[-1][2] >= depth:
                stack.pop()[4] = index
            if stack and (tail := stack[-1][2] + stack[-1][1] - depth):
                run = stack[-1]
                run[1] -= tail
                runs.append([run[0] + run[1], tail, depth, run[3], index])
            if count:
                runs.append([start, count, depth, index, len(paths)])
                stack.append(runs[-1])
        self.path_spans = indices(sorted(runs))  # spans whose "rows" are paths

        spans = self.path_spans.copy()
        spans[:, ROW_BEGIN:] = np.stack([spans[:, SLOT], starts[spans[:, -1]]], 1)
        self.step = Step(
            tokens=np.concatenate([path.tokens[depth:] for path, depth in zip(paths, shared, strict=True)]),
            positions=ranges(shared, own),
            slots=indices(np.arange(self.rows)),
            gain_rows=indices(np.repeat([path.gain_row for path in paths], own)),
            spans=spans,
            outputs=np.unique(self.last_rows),
        )

    def rows_of(self, path: int) -> Indices:
        """The row of each token of a path."""
        spans = keep_rows(self.path_spans, indices([path]))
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
            )
