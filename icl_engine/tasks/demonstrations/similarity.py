"""Ranking training rows for a query by more than the cosine: by shared words, or by relevance and variety."""

from collections.abc import Iterator, Sequence

import numpy as np

RELEVANCE = 0.5  # its weight, against that of a candidate's likeness to those already chosen


def by_bm25(texts: Sequence[str], queries: Sequence[str], count: int) -> Iterator[np.ndarray]:
    """For each query, the places of `count` texts, the best match first. A tie goes to the earlier."""
    import bm25s

    def words(some: Sequence[str]) -> list[list[str]]:
        return bm25s.tokenize(
            list(some), token_pattern=r"\w+", stopwords=None, return_ids=False, show_progress=False
        )

    index, corpus = bm25s.BM25(), words(texts)
    if has_words := any(corpus):
        index.index(corpus, show_progress=False)
    for query in words(queries):
        scores = index.get_scores(query) if query and has_words else np.zeros(len(texts))
        yield np.argsort(-scores, kind="stable")[:count]


def by_marginal_relevance(candidates: np.ndarray, query: np.ndarray, count: int) -> list[int]:
    """The places of `count` unit vectors, in the order in which they are picked. The nearest comes first."""
    relevance, likeness = candidates @ query, candidates @ candidates.T
    picked = [int(relevance.argmax())]
    while len(picked) < count:
        margins = RELEVANCE * relevance - (1 - RELEVANCE) * likeness[:, picked].max(axis=1)
        margins[picked] = -np.inf
        picked.append(int(margins.argmax()))
    return picked
