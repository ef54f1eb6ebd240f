"""For `retrieval-reused`: the training rows after which each demonstration is encoded."""

from collections import Counter
from collections.abc import Sequence

from icl_engine.tasks.demonstrations.plan import Contexts, Shown
from icl_engine.tasks.demonstrations.pools import pools_of
from icl_engine.tasks.demonstrations.retrieval import Retriever
from icl_engine.tasks.task import Example, Task, text_key

CONTEXT_ROWS = 2


def encoding_contexts(task: Task, queries: Sequence[Example], shown: Shown, retriever: Retriever) -> Contexts:
    """Give each demonstration its own nearest rows, the nearest last, but for copies of itself and of the query.

    So a demonstration has one context for all queries, but for those that would be in it.
    """
    vectors, contexts = retriever.embed([x.text for x in task.train]), {}
    for pool in pools_of(task, queries, "", 1):
        places = {example: place for place, example in enumerate(pool.examples)}
        used = list(dict.fromkeys(example for index in pool.queries for example in shown[index]))
        candidates, copies = vectors[pool.rows], Counter(map(text_key, pool.examples))
        count = min(len(pool.rows), CONTEXT_ROWS + pool.spares + max(copies[text_key(x)] for x in used))
        nearest = retriever.nearest(candidates, candidates[[places[x] for x in used]], count).tolist()
        others = {x: pool.without_copies(own, x) for x, own in zip(used, nearest, strict=True)}
        for index, query in pool.queries.items():
            contexts[index] = [
                pool.best_last(pool.without_copies(others[x], query)[:CONTEXT_ROWS]) for x in shown[index]
            ]
    return [contexts[index] for index in range(len(queries))]
