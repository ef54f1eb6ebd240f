"""Finding similar training rows by more than the cosine: by shared words, by relevance and variety, or in blocks."""

from collections.abc import Iterator, Sequence

import numpy as np

RELEVANCE = 0.5  # the weight of a candidate's relevance; the rest is that of its similarity to those chosen
_SPLIT_STEPS = 8  # of k-means with two centres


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


def in_blocks(vectors: np.ndarray, size: int) -> list[tuple[int, ...]]:
    """Cut unit vectors into blocks of `size` similar ones, by halving. A block lists its most central vector last.

    Each vector is in one block, but that the last block is filled up with the others that are nearest to it.
    """
    blocks, groups = [], [np.arange(len(vectors))]
    while groups:
        if len(rows := groups.pop()) > size:
            groups += reversed(_halves(rows, vectors[rows], size))
            continue
        centre = vectors[rows].mean(0)
        if len(rows) < size:
            nearest = np.argsort(-vectors @ centre, kind="stable")
            rows = np.concatenate([rows, nearest[~np.isin(nearest, rows)]])[:size]
        blocks.append(tuple(rows[np.argsort(vectors[rows] @ centre, kind="stable")].tolist()))
    return blocks


def _halves(rows: np.ndarray, vectors: np.ndarray, size: int) -> list[np.ndarray]:
    """Split the rows by k-means with two centres, where the first part must fill whole blocks."""
    centred = vectors - vectors.mean(0)
    direction = centred[np.square(centred).sum(1).argmax()]
    order, cut = np.arange(len(rows)), size
    cuts = np.arange(size, len(rows), size)
    for _ in range(_SPLIT_STEPS):
        order = np.argsort(-(along := centred @ direction), kind="stable")
        # The best cut puts the two parts' means furthest apart, weighted by their sizes.
        cut = cuts[np.argmax(np.cumsum(along[order])[cuts - 1] ** 2 / (cuts * (len(rows) - cuts)))]
        direction = centred[order[:cut]].mean(0)
    return [rows[order[:cut]], rows[order[cut:]]]
