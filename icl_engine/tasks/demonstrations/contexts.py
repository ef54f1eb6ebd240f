"""For `retrieval-reused`: the training rows after which each demonstration is encoded."""

from collections.abc import Sequence

from icl_engine.tasks.demonstrations.plan import Contexts, Shown
from icl_engine.tasks.demonstrations.pools import pools_of
from icl_engine.tasks.demonstrations.retrieval import Retriever
from icl_engine.tasks.sampling import shuffled
from icl_engine.tasks.task import Example, Task, text_key

FIXED_ROWS, NEAREST_ROWS = 2, 3


def encoding_contexts(task: Task, queries: Sequence[Example], shown: Shown, retriever: Retriever) -> Contexts:
    """Give each demonstration a few rows that all have, and then its own nearest. No row is a copy of the query.

    So a demonstration has one context for all queries, but for those that would be in it.
    """
    vectors, contexts = retriever.embed([x.text for x in task.train]), {}
    for pool in pools_of(task, queries, "", 1):
        places = {example: place for place, example in enumerate(pool.examples)}
        used = sorted({places[example] for index in pool.queries for example in shown[index]})
        count = min(len(pool.rows), 2 * (FIXED_ROWS + NEAREST_ROWS + 1) + pool.spares)
        candidates, keys = vectors[pool.rows], list(map(text_key, pool.examples))
        nearest = dict(
            zip(used, retriever.nearest(candidates, candidates[used], count).tolist(), strict=True)
        )
        drawn = shuffled(len(pool.rows), 0, "context of encodings")[:count]
        for index, query in pool.queries.items():
            own = []
            for example in shown[index]:
                left_out = {text_key(query), text_key(example)}
                fixed = [place for place in drawn if keys[place] not in left_out][:FIXED_ROWS]
                near = [x for x in nearest[places[example]] if keys[x] not in left_out and x not in fixed]
                own.append((*(pool.examples[place] for place in fixed), *pool.best_last(near[:NEAREST_ROWS])))
            contexts[index] = own
    return [contexts[index] for index in range(len(queries))]
