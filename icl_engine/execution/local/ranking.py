"""Ranking many labels without scoring the unlikely ones to their ends.

The labels' responses form a tree of tokens. A response is no likelier than its prefix, so an open node, whose children
are not scored yet, bounds all the responses below it. Each round computes one row for each node that still matters,
after the prompt and the node's parents, which the engine has kept.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

import numpy as np

from icl_engine.execution.labels import LabelTokens, Tokens
from icl_engine.execution.session import Offsets
from icl_engine.model.step import indices
from icl_engine.runtime.decoder import Decoder
from icl_engine.runtime.interventions.gains import CallGains
from icl_engine.runtime.logprobs import TokenScores
from icl_engine.runtime.scheduling.tree import Branches, MaskedPrompt

# The open nodes hold at most this much, as a share of the responses that are scored whole.
PROBABILITY_ERROR = 0.01
# So much of an open node's probability is counted, since most of it goes to texts that are no label.
_OPEN_SHARE = 0.01
_FLOAT_ERROR = 1e-7  # a share of a label's probability that float32 would not show
_CONTENDING = 3.0  # labels this far below the second, in log-probability, are scored in the same round as it


class LabelTree:
    """The prefixes of all the labels' responses. Node 0 is the empty prefix.

    A label has a *term* for each of its responses, and one for each node on the way to them.
    """

    def __init__(self, labels: LabelTokens) -> None:
        nodes: dict[Tokens, int] = {}
        terms = [
            (label, nodes.setdefault(tokens[:end], len(nodes)), end == len(tokens))
            for label, own in enumerate(labels.by_label)
            for tokens in own
            for end in range(len(tokens) + 1)
        ]
        self.label, self.node, is_whole = np.array(list(dict.fromkeys(terms))).T  # of each term
        self.is_whole = is_whole.astype(bool)
        self.first_terms = np.searchsorted(self.label, np.arange(len(labels.by_label)))
        self.prefixes = [indices(tokens) for tokens in nodes]
        self.children: dict[int, list[int]] = {}
        for tokens, node in list(nodes.items())[1:]:
            self.children.setdefault(nodes[tokens[:-1]], []).append(node)
        self.next_tokens = {
            node: Branches.of([self.prefixes[child][-1:] for child in children])
            for node, children in self.children.items()
        }

    def by_label(self, terms: np.ndarray) -> np.ndarray:
        """Sum the log-probabilities [prompts, terms] of each label's terms."""
        return np.logaddexp.reduceat(terms, self.first_terms, axis=1)

    def by_node(self, terms: np.ndarray) -> np.ndarray:
        """Sum the values [prompts, terms] of each node's terms."""
        return np.stack([np.bincount(self.node, row, len(self.prefixes)) for row in terms])


label_tree = lru_cache(maxsize=4)(LabelTree)


def bounded_logprobs(
    decoder: Decoder,
    prompts: Sequence[MaskedPrompt],
    gains: CallGains,
    tree: LabelTree,
    readings: Sequence[Offsets],
) -> list[list[float]]:
    """Return each label's log-probability after each prompt, or for an unlikely label an estimate of it.

    With any reading's offsets taken off, the two likeliest labels are exact, and every label's share of the total is
    within PROBABILITY_ERROR of the truth.
    """
    logprobs = np.full((len(prompts), len(tree.prefixes)), -np.inf)  # of each node, once it is scored
    logprobs[:, 0] = 0
    is_closed = np.zeros(logprobs.shape, bool)
    while True:
        terms = np.where(tree.is_whole | ~is_closed[:, tree.node], logprobs[:, tree.node], -np.inf)
        matters = np.any([_mattering(tree, terms - np.array(x)[tree.label]) for x in readings], axis=0)
        if not matters.any():
            return tree.by_label(np.where(tree.is_whole, terms, terms + np.log(_OPEN_SHARE))).tolist()
        _score_children(decoder, prompts, gains, tree, np.argwhere(matters).tolist(), logprobs)
        is_closed |= matters


def _score_children(
    decoder: Decoder,
    prompts: Sequence[MaskedPrompt],
    gains: CallGains,
    tree: LabelTree,
    parents: Sequence[Sequence[int]],
    logprobs: np.ndarray,
) -> None:
    """Write the children's `logprobs` for each of the `parents`, which is a prompt's index and a node."""

    def extended(prompt: MaskedPrompt, node: int) -> MaskedPrompt:
        tokens = np.concatenate([prompt.tokens, tree.prefixes[node]])
        return replace(prompt, tokens=tokens, branches=tree.next_tokens[node])

    def record(place: int, scores: TokenScores) -> None:
        index, node = parents[place]
        logprobs[index, tree.children[node]] = logprobs[index, node] + scores.logprobs.astype(float)

    decoder.score([extended(prompts[index], node) for index, node in parents], gains, record)


def _mattering(tree: LabelTree, terms: np.ndarray) -> np.ndarray:
    """Return the open nodes [prompts, nodes] to score next: first the heavy ones, and then those of leading labels."""
    bounds, open_terms = tree.by_label(terms), np.where(tree.is_whole, -np.inf, terms)
    shares = tree.by_node(np.exp(open_terms - np.logaddexp.reduce(bounds, axis=1, keepdims=True)))
    order, is_heavy = shares.argsort(axis=1), np.zeros(shares.shape, bool)
    most = PROBABILITY_ERROR / (1 + PROBABILITY_ERROR)
    np.put_along_axis(is_heavy, order, np.take_along_axis(shares, order, 1).cumsum(1) > most, 1)

    certain = tree.by_label(np.where(tree.is_whole, terms, -np.inf))
    least = np.maximum(np.sort(certain)[:, -2], np.sort(bounds)[:, -2] - _CONTENDING)
    own = bounds[:, tree.label]
    may_lead = tree.by_node((own >= least[:, None]) & (open_terms > own + np.log(_FLOAT_ERROR))) > 0
    return np.where(is_heavy.any(axis=1, keepdims=True), is_heavy, may_lead)
