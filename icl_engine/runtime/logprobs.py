"""From hidden states to the log-probabilities of given tokens, with only a few rows' logits at a time."""

from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from icl_engine.model.step import Indices, indices
from icl_engine.model.transformer import Transformer
from icl_engine.runtime import memory


class TokenScores(NamedTuple):
    logprobs: npt.NDArray[np.float32]
    greedy: npt.NDArray[np.bool_]  # whether greedy decoding chooses the token

    def part(self, start: int, end: int) -> "TokenScores":
        return TokenScores(self.logprobs[start:end], self.greedy[start:end])


def score_tokens(model: Transformer, hidden: Tensor, rows: Indices, tokens: Indices) -> TokenScores:
    """Score each token after its row of `hidden`. A row's logits are made once, however many tokens it predicts."""
    ops, size, order = model.ops, memory.logit_rows(model.ops), np.argsort(rows, kind="stable")
    distinct, places = np.unique(rows[order], return_inverse=True)
    read, at, wanted = (ops.upload(indices(each)) for each in (distinct, places % size, tokens[order]))
    logprobs, greedy = [], []
    for first in range(0, len(distinct), size):
        some = slice(*np.searchsorted(places, [first, first + size]))
        logits = model.logits(hidden[read[first : first + size]])
        likeliest = ops.argmax(logits)
        picked = logits.sub_(logits.gather(1, likeliest[:, None]))[at[some], wanted[some]]
        logprobs.append(picked - logits.exp_().sum(1).log()[at[some]])
        greedy.append(likeliest[at[some]] == wanted[some])
        del logits  # so that they are freed before the next are made
    back = np.argsort(order)
    return TokenScores(torch.cat(logprobs).cpu().numpy()[back], torch.cat(greedy).cpu().numpy()[back])
