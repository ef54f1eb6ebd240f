"""Ranking training rows for a query by more than the cosine: by shared words, or by relevance and variety."""

from collections.abc import Iterator, Sequence

import numpy as np

RELEVANCE = 0.5  # the weight of a candidate's relevance; the rest is that of its similarity to those chosen


def by_bm25(texts: Sequence[str], queries: Sequence[str], count: int) -> Iterator[np.ndarray]:
    """Yield for each query the indices of `count` texts, the best match first. A tie goes to the earlier text."""
    import bm25s

    def words(sentences: Sequence[str]) -> list[list[str]]:
        return bm25s.tokenize(
            list(sentences), token_pattern=r"\w+", stopwords=None, return_ids=False, show_progress=False
        )

    index, corpus = bm25s.BM25(), words(texts)
    if has_words := any(corpus):
        index.index(corpus, show_progress=False)
    for query in words(queries):
        scores = index.get_scores(query) if query and has_words else np.zeros(len(texts))
        yield np.argsort(-scores, kind="stable")[:count]


def by_marginal_relevance(candidates: np.ndarray, query: np.ndarray, count: int) -> list[int]:
    """Pick `count` of the unit vectors, the nearest first, and return their indices in the order of picking."""
    relevance, similarity = candidates @ query, candidates @ candidates.T
    picked = [int(relevance.argmax())]
    while len(picked) < count:
        margins = RELEVANCE * relevance - (1 - RELEVANCE) * similarity[:, picked].max(axis=1)
        margins[picked] = -np.inf
        picked.append(int(margins.argmax()))
    return picked
