"""Choosing each query's demonstrations from a task's training examples."""

import random
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice, zip_longest
from math import factorial

import numpy as np

from icl_engine.choices import DEMOS, GOLD_LABEL_DEMOS
from icl_engine.errors import ArgumentError, TaskError
from icl_engine.tasks.demonstrations.own_choice import OwnChoice
from icl_engine.tasks.demonstrations.retrieval import Retriever
from icl_engine.tasks.demonstrations.similarity import by_bm25, by_marginal_relevance
from icl_engine.tasks.sampling import shuffled
from icl_engine.tasks.task import Example, Task, category_of, require_one_label, text_key

Choice = str | OwnChoice
DIVERSE_CANDIDATES = 10  # `diverse` picks among this many of the nearest rows for each shot
_Chosen = Iterator[tuple[int, tuple[Example, ...]]]  # each query's index, with its demonstrations


def is_seeded(choice: Choice | None) -> bool:
    if isinstance(choice, OwnChoice):
        return choice.is_seeded
    return choice in ("random", "balanced", "homo-random", "hetero-random")


def is_by_similarity(choice: Choice | None) -> bool:
    return isinstance(choice, str) and not is_seeded(choice)


def reads_gold_label(choice: Choice | None) -> bool:
    return choice in GOLD_LABEL_DEMOS


def stand_in(choice: Choice) -> str:
    """Return a choice from the same rows that needs no encoder, index or function, for checks and counts."""
    if isinstance(choice, OwnChoice) or choice in ("bm25", "diverse"):
        return "random"
    return choice.replace("retrieval", "random")


@dataclass(frozen=True)
class _Pool:
    """The training examples that some of the queries take their demonstrations from."""

    name: str
    rows: list[int]  # the examples' indices among all the training examples
    examples: list[Example]
    queries: dict[int, Example]  # by their indices among all the queries
    shots: int
    spares: int  # the most copies of any one query among the examples

    def without_copies(self, positions: Iterable[int], query: Example) -> list[int]:
        key = text_key(query)
        return [position for position in positions if text_key(self.examples[position]) != key]

    def best_last(self, positions: Sequence[int]) -> tuple[Example, ...]:
        return tuple(self.examples[position] for position in reversed(positions))


def choose_demonstrations(
    task: Task,
    queries: Sequence[Example],
    choice: Choice,
    shots: int,
    seed: int,
    retriever: Retriever | None = None,
) -> list[tuple[Example, ...]]:
    """Choose exactly `shots` demonstrations for each query. None is the query or a copy of it."""
    if isinstance(choice, str) and choice not in DEMOS:
        raise ArgumentError(f"demonstrations cannot be chosen by {choice!r}; choose from: {', '.join(DEMOS)}")
    if shots < 0:
        raise ArgumentError(f"the number of shots cannot be negative: {shots}")
    classes, _, method = choice.rpartition("-") if isinstance(choice, str) else ("", "", "")
    if classes or method == "balanced":
        require_one_label(task, f"{choice} demonstrations")
    if not shots or not queries:
        return [() for _ in queries]

    pools = list(_pools(task, queries, classes, shots))  # all are checked before an encoder is loaded
    if isinstance(choice, OwnChoice):
        choose: Callable[[_Pool], _Chosen] = partial(_by_function, seed=seed, choice=choice)
    elif method in ("random", "balanced"):
        choose = partial(_drawn if method == "random" else _balanced, seed=seed)
    elif method == "bm25":
        choose = _by_words
    else:
        retriever = retriever or Retriever()
        vectors = (
            retriever.embed([x.text for x in task.train]),
            retriever.embed_queries([x.text for x in queries]),
        )
        choose = partial(_retrieved, retriever=retriever, vectors=vectors, diverse=method == "diverse")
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


def with_wrong_labels(
    task: Task, demonstrations: Sequence[Sequence[Example]], seed: int
) -> list[tuple[Example, ...]]:
    """Give each demonstration another label at random: the same one wherever it appears."""
    require_one_label(task, "wrong labels")

    def mislabel(example: Example) -> Example:
        others = [label for label in task.labels if label not in example.answers]
        if not others:
            raise TaskError(f"no label is wrong for {example.text[:60]!r}: it accepts them all")
        return replace(example, answers=(random.Random(f"wrong {seed} {example.text}").choice(others),))

    wrong = {example: mislabel(example) for example in {x for shown in demonstrations for x in shown}}
    return [tuple(wrong[example] for example in shown) for shown in demonstrations]


def _pools(task: Task, queries: Sequence[Example], classes: str, shots: int) -> Iterator[_Pool]:
    sharing: dict[tuple[str, tuple[str, ...]], dict[int, Example]] = defaultdict(dict)
    for index, query in enumerate(queries):
        sharing[category_of(task, query), query.answers if classes else ()][index] = query
    for (category, answers), members in sharing.items():
        rows = [
            row
            for row, example in enumerate(task.train)
            if category_of(task, example) == category
            and (not classes or (example.answers[0] in answers) == (classes == "homo"))
        ]
        name = f" {'of' if classes == 'homo' else 'outside'} the class {answers[0]!r}" if classes else ""
        name += f" in {category}" if category else ""
        copies = Counter(text_key(task.train[row]) for row in rows)
        spares = max(copies[text_key(query)] for query in members.values())
        if len(rows) - spares < shots:
            raise TaskError(
                f"{shots} shots need {shots} training examples{name} besides the query, "
                f"and the task {task.name} has {len(rows) - spares}"
            )
        yield _Pool(name, rows, [task.train[row] for row in rows], members, shots, spares)


def _drawn(pool: _Pool, seed: int) -> _Chosen:
    order = shuffled(len(pool.rows), seed, f"demonstrations{pool.name}")[: pool.shots + pool.spares]
    drawn = [pool.examples[position] for position in order]
    for index, query in pool.queries.items():
        # If the query is one of the demonstrations, another takes its very place, so the prefix before it is shared.
        key = text_key(query)
        spares = (example for example in drawn[pool.shots :] if text_key(example) != key)
        yield index, tuple(x if text_key(x) != key else next(spares) for x in drawn[: pool.shots])


def _balanced(pool: _Pool, seed: int) -> _Chosen:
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


def _retrieved(pool: _Pool, retriever: Retriever, vectors: Sequence[np.ndarray], diverse: bool) -> _Chosen:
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


def _by_words(pool: _Pool) -> _Chosen:
    texts, query_texts = [x.text for x in pool.examples], [x.text for x in pool.queries.values()]
    ranked = by_bm25(texts, query_texts, pool.shots + pool.spares)
    for (index, query), positions in zip(pool.queries.items(), ranked, strict=True):
        yield index, pool.best_last(pool.without_copies(positions, query)[: pool.shots])


def _by_function(pool: _Pool, seed: int, choice: OwnChoice) -> _Chosen:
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
