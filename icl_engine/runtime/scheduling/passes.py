"""Which rows of a prefill go through the model together, and through which copy of the model."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from icl_engine.model.step import Indices, Step
from icl_engine.model.transformer import Transformer
from icl_engine.runtime.scheduling.cutting import in_steps
from icl_engine.runtime.scheduling.tree import MaskedPrompt

Pass = tuple[Transformer, Indices]


@dataclass(frozen=True)
class Draft:
    """A cheaper copy of the model, for the middle of each prompt. Both copies write one cache.

    Rounding does the most harm at a prompt's last token, and at its first ones, which every later token attends to.
    """

    model: Transformer
    first_position: int  # the rows before it are left to the model itself

    def suits(self, prompts: Sequence[MaskedPrompt]) -> bool:
        """Whether the last rows can be computed last. They cannot if one prompt begins another."""
        return not beginnings([prompt.tokens for prompt in prompts])


def beginnings(prompts: Sequence[Indices]) -> list[int]:
    """Return the indices of the prompts with which a longer one begins."""
    texts = [tokens.tobytes() for tokens in prompts]
    begun = {first for first, second in pairwise(sorted(set(texts))) if second.startswith(first)}
    return [index for index, text in enumerate(texts) if text in begun]


def passes(model: Transformer, draft: Draft | None, step: Step, rows: Indices) -> list[Pass]:
    """Cut a tree's `rows` into passes, each of which needs only those before it. Outputs stay in their order."""
    parts = [(model, rows)]
    if draft:
        is_last = np.isin(rows, step.outputs)
        is_first = ~is_last & (step.positions[rows] < draft.first_position)
        parts = [(model, rows[is_first]), (draft.model, rows[~is_first & ~is_last]), (model, rows[is_last])]
    return [(copy, some) for copy, part in parts if len(part) for some in in_steps(model.ops, part)]
