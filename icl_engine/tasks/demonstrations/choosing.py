"""Choosing each query's demonstrations from a task's training examples."""

import random
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, islice, zip_longest
from math import factorial

import numpy as np

from icl_engine.choices import CLUSTERED, DEMOS, GOLD_LABEL_DEMOS, REUSED, SELECTED
from icl_engine.errors import ArgumentError, TaskError
from icl_engine.tasks.demonstrations.own_choice import OwnChoice
from icl_engine.tasks.demonstrations.pools import Pool, pools_of
from icl_engine.tasks.demonstrations.retrieval import Retriever
from icl_engine.tasks.demonstrations.similarity import by_bm25, by_marginal_relevance
from icl_engine.tasks.sampling import shuffled
from icl_engine.tasks.task import Example, Task, require_one_label, text_key

Choice = str | OwnChoice
DIVERSE_CANDIDATES = 10  # `diverse` picks among this many of the nearest rows for each shot
_Chosen = Iterator[tuple[int, tuple[Example, ...]]]  # each query's index, with its demonstrations


def is_seeded(choice: Choice | None) -> bool:
    if isinstance(choice, OwnChoice):
        return choice.is_seeded
    return choice in ("random", "balanced", SELECTED, "homo-random", "hetero-random")


def is_by_similarity(choice: Choice | None) -> bool:
    return isinstance(choice, str) and not is_seeded(choice)


def reads_gold_label(choice: Choice | None) -> bool:
    return choice in GOLD_LABEL_DEMOS


def stand_in(choice: Choice) -> str:
    """Return a choice from the same rows that needs no encoder, index or function, for checks and counts."""
    if isinstance(choice, OwnChoice) or choice in ("bm25", "diverse", REUSED, CLUSTERED, SELECTED):
        return "random"
    return choice.replace("retrieval", "random")


def choose_demonstrations(
    task: Task,
    queries: Sequence[Example],
    choice: Choice,
    shots: int,
    seed: int,
    retriever: Retriever | None = None,
    candidate: int = 0,
) -> list[tuple[Example, ...]]:
    """Choose exactly `shots` demonstrations for each query. None is the query or a copy of it.

    `selected` gives the seed's `candidate`. Candidate 0 is the set that `random` gives.
    """
    if isinstance(choice, str) and choice not in DEMOS:
        raise ArgumentError(f"demonstrations cannot be chosen by {choice!r}; choose from: {', '.join(DEMOS)}")
    if shots < 0:
        raise ArgumentError(f"the number of shots cannot be negative: {shots}")
    classes, _, method = str(choice).partition("-") if reads_gold_label(choice) else ("", "", choice)
    if classes or method == "balanced":
        require_one_label(task, f"{choice} demonstrations")
    if not shots or not queries:
        return [() for _ in queries]

    pools = list(pools_of(task, queries, classes, shots))  # all are checked before an encoder is loaded
    if isinstance(choice, OwnChoice):
        choose: Callable[[Pool], _Chosen] = partial(_by_function, seed=seed, choice=choice)
    elif method in ("random", SELECTED):
        choose = partial(_drawn, seed=seed, candidate=candidate)
    elif method == "balanced":
        choose = partial(_balanced, seed=seed)
    elif method == "bm25":
        choose = _by_words
    else:
        retriever = retriever or Retriever()
        vectors = (
            retriever.embed([x.text for x in task.train]),
            retriever.embed_queries([x.text for x in queries]),
        )
        by_vectors = _clustered if method == CLUSTERED else partial(_retrieved, diverse=method == "diverse")
        choose = partial(by_vectors, retriever=retriever, vectors=vectors)
    chosen = dict(pair for pool in pools for pair in choose(pool))
    return [chosen[index] for index in range(len(queries))]


def redrawn(
    queries: Sequence[Example], demonstrations: Sequence[Sequence[Example]], seed: int
) -> list[tuple[Example, ...]]:
    """Give each query as many demonstrations as it has, drawn for it alone from all these examples."""
    pool = list(dict.fromkeys(chain(queries, *demonstrations)))
    generator, chosen = random.Random(f"redrawn {seed}"), []
    for query, shown in zip(queries, demonstrations, strict=True):
        drawn = dict.fromkeys([*generator.sample(pool, min(len(pool), len(shown) + 1)), *shown])
        others = (example for example in drawn if text_key(example) != text_key(query))
        chosen.append(tuple(islice(chain(others, shown), len(shown))))
    return chosen


def nth_order(shots: int, seed: int, number: int) -> tuple[int, ...]:
    """Return an order of the demonstrations. Order 0 leaves them as chosen; the others are random, and all differ."""
    if number >= factorial(shots):
        raise ArgumentError(f"{shots} demonstrations have no {number + 1} different orders")
    generator, orders = random.Random(f"orders {seed}"), {tuple(range(shots)): None}
    while len(orders) <= number:
        orders[tuple(generator.sample(range(shots), shots))] = None
    return next(reversed(orders))


def relabelled(
    task: Task, demonstrations: Sequence[Sequence[Example]], setting: str, seed: int
) -> list[tuple[Example, ...]]:
    """Give each demonstration a label at random: the same one wherever it appears.

    Under `wrong-labels` that is never the demonstration's own label. Under `random-labels` it may be.
    """
    which = setting.removesuffix("-labels")
    require_one_label(task, f"{which} labels")

    def relabel(example: Example) -> Example:
        labels = [label for label in task.labels if which == "random" or label not in example.answers]
        if not labels:
            raise TaskError(f"no label is wrong for {example.text[:60]!r}: it accepts them all")
        return replace(example, answers=(random.Random(f"{which} {seed} {example.text}").choice(labels),))

    changed = {example: relabel(example) for example in {x for shown in demonstrations for x in shown}}
    return [tuple(changed[example] for example in shown) for shown in demonstrations]


def _drawn(pool: Pool, seed: int, candidate: int) -> _Chosen:
    purpose = f"demonstrations{pool.name}" + (f" of candidate {candidate}" if candidate else "")
    order = shuffled(len(pool.rows), seed, purpose)[: pool.shots + pool.spares]
    for index, query in pool.queries.items():
        yield index, pool.with_copies_replaced(order[: pool.shots], order[pool.shots :], query)


def _balanced(pool: Pool, seed: int) -> _Chosen:
    """Take an example of each label in turn, with the labels in a random order, and then shuffle the set."""
    places, by_label = shuffled(pool.shots, seed, "balanced places"), defaultdict(list)
    for position in shuffled(len(pool.rows), seed, f"balanced{pool.name}"):
        by_label[pool.examples[position].answers[0]].append(pool.examples[position])
    labels, depth = sorted(by_label), pool.shots + pool.spares
    turns = [by_label[labels[at]][:depth] for at in shuffled(len(labels), seed, "balanced labels")]
    for index, query in pool.queries.items():
        key = text_key(query)
        others = ([x for x in of_label if text_key(x) != key] for of_label in turns)
        drawn = list(islice(filter(None, chain(*zip_longest(*others))), pool.shots))
        yield index, tuple(drawn[place] for place in places)


def _retrieved(pool: Pool, retriever: Retriever, vectors: Sequence[np.ndarray], diverse: bool) -> _Chosen:
    """Choose by embeddings. `vectors` are those of all the training examples, and those of all the queries."""
    candidates, query_vectors = vectors[0][pool.rows], vectors[1]
    wanted = DIVERSE_CANDIDATES * pool.shots if diverse else pool.shots
    count = min(len(pool.rows), pool.spares + wanted)
    nearest = retriever.nearest(candidates, query_vectors[list(pool.queries)], count)
    for (index, query), positions in zip(pool.queries.items(), nearest, strict=True):
        best = pool.without_copies(positions, query)[:wanted]
        if diverse:
            best = [
                best[at] for at in by_marginal_relevance(candidates[best], query_vectors[index], pool.shots)
            ]
        yield index, pool.best_last(best)


def _clustered(pool: Pool, retriever: Retriever, vectors: Sequence[np.ndarray]) -> _Chosen:
    """Give each query the block that holds most of its `shots` nearest. The block of the nearest wins a tie."""
    candidates = vectors[0][pool.rows]
    blocks = retriever.blocks(candidates, pool.shots)
    block_of = {position: block for block in reversed(blocks) for position in block}
    nearest = retriever.nearest(candidates, vectors[1][list(pool.queries)], pool.shots + pool.spares)
    for (index, query), positions in zip(pool.queries.items(), nearest.tolist(), strict=True):
        votes = Counter(
            block_of[position] for position in pool.without_copies(positions, query)[: pool.shots]
        )
        block = votes.most_common(1)[0][0]
        yield index, pool.with_copies_replaced(block, (x for x in positions if x not in block), query)


def _by_words(pool: Pool) -> _Chosen:
    texts, query_texts = [x.text for x in pool.examples], [x.text for x in pool.queries.values()]
    ranked = by_bm25(texts, query_texts, pool.shots + pool.spares)
    for (index, query), positions in zip(pool.queries.items(), ranked, strict=True):
        yield index, pool.best_last(pool.without_copies(positions, query)[: pool.shots])


def _by_function(pool: Pool, seed: int, choice: OwnChoice) -> _Chosen:
    examples, keys = tuple(pool.examples), {example: text_key(example) for example in pool.examples}
    texts = set(keys.values())
    for index, query in pool.queries.items():
        key = text_key(query)
        others = tuple(x for x in examples if keys[x] != key) if key in texts else examples
        chosen = choice.choose(query, others, pool.shots, seed)
        for each in chosen:
            if not isinstance(each, Example) or keys.get(each, key) == key:
                raise ArgumentError(
                    f"the function {choice} gave {each!r:.80}, which is not in the pool that it was given"
                )
        yield index, chosen
