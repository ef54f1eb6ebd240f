"""Choosing each query's demonstrations from a task's training examples."""

import random
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice, zip_longest
from math import factorial

from icl_engine.choices import DEMOS, GOLD_LABEL_DEMOS
from icl_engine.errors import ArgumentError, TaskError
from icl_engine.tasks.demonstrations.own_choice import OwnChoice
from icl_engine.tasks.demonstrations.retrieval import Retriever
from icl_engine.tasks.demonstrations.similarity import by_bm25, by_marginal_relevance
from icl_engine.tasks.sampling import shuffled
from icl_engine.tasks.task import Example, Task, category_of, require_one_label, text_key

Choice = str | OwnChoice
DIVERSE_CANDIDATES = 10  # for each shot: the nearest rows, among which `diverse` picks
_Chosen = Iterator[tuple[int, tuple[Example, ...]]]  # by the query's index


def is_seeded(choice: Choice | None) -> bool:
    if isinstance(choice, OwnChoice):
        return choice.is_seeded
    return choice in ("random", "balanced", "homo-random", "hetero-random")


def is_by_similarity(choice: Choice | None) -> bool:
    return isinstance(choice, str) and not is_seeded(choice)


def reads_gold_label(choice: Choice | None) -> bool:
    return choice in GOLD_LABEL_DEMOS


def stand_in(choice: Choice) -> str:
    """One that draws on the same rows with no encoder, index or function, for checks and counts."""
    if isinstance(choice, OwnChoice) or choice in ("bm25", "diverse"):
        return "random"
    return choice.replace("retrieval", "random")


@dataclass(frozen=True)
class _Pool:
    """The training rows that some of the queries draw on."""

    name: str
    rows: list[int]
    queries: list[int]
    depth: int  # the shots, and enough spares for any query's duplicates


def choose_demonstrations(
    task: Task,
    queries: Sequence[Example],
    choice: Choice,
    shots: int,
    seed: int,
    retriever: Retriever | None = None,
) -> list[tuple[Example, ...]]:
    """Exactly `shots` for each query, and never the query or a duplicate of it."""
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
        chosen = dict(_by_function(task, queries, pools, shots, seed, choice))
    elif method == "random":
        chosen = dict(_drawn(task, queries, pools, shots, seed))
    elif method == "balanced":
        chosen = dict(_balanced(task, queries, pools, shots, seed))
    elif method == "bm25":
        chosen = dict(_by_words(task, queries, pools, shots))
    else:
        chosen = dict(_retrieved(task, queries, pools, shots, retriever or Retriever(), method == "diverse"))
    return [chosen[index] for index in range(len(queries))]


def redrawn(
    queries: Sequence[Example], demonstrations: Sequence[Sequence[Example]], seed: int
) -> list[tuple[Example, ...]]:
    """As many for each query, drawn for it alone from all these queries and demonstrations."""
    pool = list(dict.fromkeys(chain(queries, *demonstrations)))
    generator, chosen = random.Random(f"redrawn {seed}"), []
    for query, shown in zip(queries, demonstrations, strict=True):
        drawn = dict.fromkeys([*generator.sample(pool, min(len(pool), len(shown) + 1)), *shown])
        others = (example for example in drawn if text_key(example) != text_key(query))
        chosen.append(tuple(islice(chain(others, shown), len(shown))))
    return chosen


def nth_order(shots: int, seed: int, number: int) -> tuple[int, ...]:
    """Order 0 leaves the demonstrations as they were chosen. The others are drawn, and all differ."""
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
    sharing = defaultdict(list)
    for index, query in enumerate(queries):
        sharing[category_of(task, query), query.answers if classes else ()].append(index)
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
        spares = max(copies[text_key(queries[index])] for index in members)
        if len(rows) - spares < shots:
            raise TaskError(
                f"{shots} shots need {shots} training examples{name} besides the query, "
                f"and the task {task.name} has {len(rows) - spares}"
            )
        yield _Pool(name, rows, members, shots + spares)


def _drawn(task: Task, queries: Sequence[Example], pools: list[_Pool], shots: int, seed: int) -> _Chosen:
    for pool in pools:
        order = shuffled(len(pool.rows), seed, f"demonstrations{pool.name}")[: pool.depth]
        drawn = [task.train[pool.rows[position]] for position in order]
        for index in pool.queries:
            # A spare takes the very place of the query, so the prefix before it stays shared.
            key = text_key(queries[index])
            spares = (example for example in drawn[shots:] if text_key(example) != key)
            yield index, tuple(x if text_key(x) != key else next(spares) for x in drawn[:shots])


def _balanced(task: Task, queries: Sequence[Example], pools: list[_Pool], shots: int, seed: int) -> _Chosen:
    """The labels take turns, in a drawn order, and the set is then shuffled."""
    places = shuffled(shots, seed, "balanced places")
    for pool in pools:
        by_label = defaultdict(list)
        for position in shuffled(len(pool.rows), seed, f"balanced{pool.name}"):
            example = task.train[pool.rows[position]]
            by_label[example.answers[0]].append(example)
        labels = sorted(by_label)
        turns = [by_label[labels[at]][: pool.depth] for at in shuffled(len(labels), seed, "balanced labels")]
        for index in pool.queries:
            key = text_key(queries[index])
            others = ([x for x in own if text_key(x) != key] for own in turns)
            drawn = list(islice(filter(None, chain(*zip_longest(*others))), shots))
            yield index, tuple(drawn[place] for place in places)


def _others(task: Task, pool: _Pool, positions: Iterable[int], query: Example) -> list[int]:
    """The training rows at those positions of the pool, but for copies of the query."""
    key, rows = text_key(query), (pool.rows[position] for position in positions)
    return [row for row in rows if text_key(task.train[row]) != key]


def _best_last(task: Task, rows: Sequence[int]) -> tuple[Example, ...]:
    return tuple(task.train[row] for row in reversed(rows))


def _retrieved(
    task: Task,
    queries: Sequence[Example],
    pools: list[_Pool],
    shots: int,
    retriever: Retriever,
    diverse: bool,
) -> _Chosen:
    train_vectors = retriever.embed([example.text for example in task.train])
    query_vectors = retriever.embed_queries([query.text for query in queries])
    wanted = DIVERSE_CANDIDATES * shots if diverse else shots
    for pool in pools:
        count = min(len(pool.rows), pool.depth - shots + wanted)
        nearest = retriever.nearest(train_vectors[pool.rows], query_vectors[pool.queries], count)
        for index, positions in zip(pool.queries, nearest, strict=True):
            rows = _others(task, pool, positions, queries[index])[:wanted]
            if diverse:
                rows = [
                    rows[at] for at in by_marginal_relevance(train_vectors[rows], query_vectors[index], shots)
                ]
            yield index, _best_last(task, rows)


def _by_words(task: Task, queries: Sequence[Example], pools: list[_Pool], shots: int) -> _Chosen:
    for pool in pools:
        texts, asked = [task.train[row].text for row in pool.rows], [queries[i].text for i in pool.queries]
        for index, positions in zip(pool.queries, by_bm25(texts, asked, pool.depth), strict=True):
            yield index, _best_last(task, _others(task, pool, positions, queries[index])[:shots])


def _by_function(
    task: Task, queries: Sequence[Example], pools: list[_Pool], shots: int, seed: int, choice: OwnChoice
) -> _Chosen:
    for pool in pools:
        rows = tuple(task.train[row] for row in pool.rows)
        keys = {example: text_key(example) for example in rows}
        texts = set(keys.values())
        for index in pool.queries:
            key = text_key(queries[index])
            others = tuple(x for x in rows if keys[x] != key) if key in texts else rows
            chosen = choice.choose(queries[index], others, shots, seed)
            for each in chosen:
                if not isinstance(each, Example) or keys.get(each, key) == key:
                    raise ArgumentError(
                        f"the function {choice} gave {each!r:.80}, which is not in the pool that it was given"
                    )
            yield index, chosen
