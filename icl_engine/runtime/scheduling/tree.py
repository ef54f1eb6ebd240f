"""The prefix tree: each token that prompts share under one mask, and the same edits up to it, is one row."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from icl_engine.model.step import (
    LENGTH,
    POSITION,
    ROW_BEGIN,
    SLOT,
    Indices,
    Step,
    common_length,
    indices,
    keep_rows,
    ranges,
)
from icl_engine.runtime.interventions.patches import EVERYWHERE, Edit

Order = tuple[int, tuple[Edit, ...], bytes, tuple[Edit, ...], bytes]
_NO_TOKEN = b"\xff" * 4


@dataclass(frozen=True)
class Branches:
    """Continuations of a prompt, as a tree whose root, row 0, stands for the prompt's last token."""

    step: Step
    predicted: Indices  # the continuations' tokens, end to end
    sources: Indices  # the row that predicts each

    @staticmethod
    def fed(continuation: Indices) -> "MaskedPrompt":
        """Return the tokens that are fed for a continuation: the root, and all but the last, which predicts nothing."""
        return MaskedPrompt(0, indices(np.concatenate([[0], continuation[:-1]])))

    @classmethod
    def of(cls, continuations: Sequence[Indices]) -> "Branches":
        """Build the tree of continuations that are sorted by what is `fed` of them."""
        tree = PrefixTree([cls.fed(each) for each in continuations])
        sources = [tree.rows_of(index) for index in range(len(continuations))]
        return cls(tree.step, np.concatenate(continuations), np.concatenate(sources))

    def spans_after(self, root_row: int, root_position: int) -> Indices:
        """Return the spans of the branches without their root, where they follow that row of a larger tree."""
        spans = self.step.spans.copy()
        spans[0, [SLOT, POSITION, ROW_BEGIN]] += 1
        spans[0, LENGTH] -= 1
        return indices(spans[spans[:, LENGTH] > 0] + [root_row, 0, root_position, root_row, root_row])


@dataclass(frozen=True)
class MaskedPrompt:
    """A whole tokenised prompt, with its mask, its patches and any continuations to score."""

    gain_row: int
    tokens: Indices
    branches: Branches | None = None
    edits: tuple[Edit, ...] = ()  # in the order in which they apply; at most one token has edits of its own

    @property
    def all_token_edits(self) -> tuple[Edit, ...]:
        return tuple(edit for edit in self.edits if edit.position == EVERYWHERE) if self.edits else ()

    @property
    def patched_at(self) -> int:
        """The position of the token that has edits of its own, or EVERYWHERE if none has."""
        return max(edit.position for edit in self.edits) if self.edits else EVERYWHERE

    @property
    def branch_rows(self) -> int:
        return len(self.branches.step.tokens) - 1 if self.branches else 0

    @property
    def longest(self) -> int:
        """The number of tokens that are fed along the prompt and its longest branch."""
        return len(self.tokens) + (int(self.branches.step.positions.max()) if self.branches else 0)

    def order(self) -> Order:
        """Return a sort key that puts prompts with a common prefix side by side, a prefix before its extensions."""
        if (at := self.patched_at) == EVERYWHERE:
            return self.gain_row, self.edits, self.tokens.tobytes(), (), b""
        before, rest = self.tokens[:at].tobytes(), self.tokens[at:].tobytes()
        return self.gain_row, self.all_token_edits, before + _NO_TOKEN, self.edits, rest

    def shared(self, other: "MaskedPrompt | None") -> int:
        """Return how many of its first tokens have the same keys and values as `other`'s."""
        # A mask changes keys and values, so no row is shared across masks. Its lower layers may be: see depths.py.
        if other is None or other.gain_row != self.gain_row:
            return 0
        if self.edits == other.edits:
            return common_length(self.tokens, other.tokens)
        if self.all_token_edits != other.all_token_edits:
            return 0
        patched = min(at for at in (self.patched_at, other.patched_at) if at != EVERYWHERE)
        return common_length(self.tokens[:patched], other.tokens)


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
    """A tree of sorted prompts. Rows are in depth-first order, and row i has slot i.

    The readers of any run of keys are therefore consecutive, whether counted in rows or in prompts.
    A prompt's branches follow its own rows.
    """

    def __init__(
        self, prompts: Sequence[MaskedPrompt], is_long: Callable[[int], bool] = lambda _: False
    ) -> None:
        shared = indices([prompt.shared(prompts[i - 1] if i else None) for i, prompt in enumerate(prompts)])
        lengths = indices([len(prompt.tokens) for prompt in prompts])
        own = lengths - shared
        sizes = own + indices([prompt.branch_rows for prompt in prompts])
        starts = indices([0, *np.cumsum(sizes)])
        self.rows = int(starts[-1])
        # A repeated prompt adds no row, and ends where its twin does.
        self.last_rows = np.maximum.accumulate(np.where(own, starts[:-1] + own - 1, 0))
        self.lengths = lengths
        self.owners = indices(np.repeat(np.arange(len(prompts)), sizes))  # the prompt that adds each row

        runs: list[_Run] = []
        stack: list[_Run] = []  # the runs of the current prompt
        by_prompt = zip(shared.tolist(), own.tolist(), starts.tolist(), strict=False)
        for index, (depth, count, start) in enumerate(by_prompt):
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
            tokens=indices(np.zeros(self.rows)),
            positions=ranges(shared, sizes),
            slots=indices(np.arange(self.rows)),
            gain_rows=indices([prompt.gain_row for prompt in prompts])[self.owners],
            spans=spans,
            outputs=np.unique(self.last_rows),
            long=is_long(prompts[0].longest),
        )
        self.step.tokens[ranges(starts[:-1], own)] = np.concatenate(
            [prompt.tokens[depth:] for prompt, depth in zip(prompts, shared, strict=True)]
        )
        self.sources: dict[int, Indices] = {}  # by prompt: the row that predicts each token of its branches
        self._graft(prompts, starts[:-1] + own)

    def _graft(self, prompts: Sequence[MaskedPrompt], first_rows: Indices) -> None:
        """Fill in the branches' rows. They already read their prompt's spans."""
        step, spans = self.step, [self.step.spans]
        for index, (prompt, first) in enumerate(zip(prompts, first_rows.tolist(), strict=True)):
            if not (branches := prompt.branches):
                continue
            rows, root_position = slice(first, first + prompt.branch_rows), len(prompt.tokens) - 1
            step.tokens[rows] = branches.step.tokens[1:]
            step.positions[rows] = branches.step.positions[1:] + root_position
            spans.append(branches.spans_after(first - 1, root_position))
            self.sources[index] = np.where(
                branches.sources, branches.sources + first - 1, self.last_rows[index]
            )
        outputs = np.unique(np.concatenate([step.outputs, *self.sources.values()]))
        self.step = replace(step, spans=np.concatenate(spans), outputs=outputs)

    @property
    def last_outputs(self) -> Indices:
        """The place of each prompt's last row among the step's outputs."""
        return indices(np.searchsorted(self.step.outputs, self.last_rows))

    def rows_of(self, prompt: int) -> Indices:
        """Return the row of each token of a prompt."""
        spans = keep_rows(self.prompt_spans, indices([prompt]))
        return ranges(spans[:, SLOT], spans[:, LENGTH])
