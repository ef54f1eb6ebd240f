"""Choosing each query's demonstrations from a task's training examples."""

import random
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice

from icl_engine.choices import DEMOS as CHOICES
from icl_engine.errors import ArgumentError, TaskError
from icl_engine.tasks.retrieval import Retriever
from icl_engine.tasks.sampling import shuffled
from icl_engine.tasks.task import Example, Task, category_of, text_key

_Chosen = Iterator[tuple[int, tuple[Example, ...]]]  # by the query's index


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
    choice: str,
    shots: int,
    seed: int,
    retriever: Retriever | None = None,
) -> list[tuple[Example, ...]]:
    """Exactly `shots` for each query, and never the query or a duplicate of it."""
    if choice not in CHOICES:
        raise ArgumentError(
            f"demonstrations cannot be chosen by {choice!r}; choose from: {', '.join(CHOICES)}"
        )
    if shots < 0:
        raise ArgumentError(f"the number of shots cannot be negative: {shots}")
    classes, _, method = choice.rpartition("-")
    if classes:
        _require_labels(task, f"{choice} demonstrations")
    if not shots or not queries:
        return [() for _ in queries]

    pools = list(_pools(task, queries, classes, shots))  # all are checked before an encoder is loaded
    if method == "random":
        chosen = dict(_drawn(task, queries, pools, shots, seed))
    else:
        chosen = dict(_retrieved(task, queries, pools, shots, retriever or Retriever()))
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


def with_wrong_labels(
    task: Task, demonstrations: Sequence[Sequence[Example]], seed: int
) -> list[tuple[Example, ...]]:
    """Give each demonstration another label at random: the same one wherever it appears."""
    _require_labels(task, "wrong labels")

    def mislabel(example: Example) -> Example:
        others = [label for label in task.labels if label not in example.answers]
        if not others:
            raise TaskError(f"no label is wrong for {example.text[:60]!r}: it accepts them all")
        return replace(example, answers=(random.Random(f"wrong {seed} {example.text}").choice(others),))

    wrong = {example: mislabel(example) for example in {x for shown in demonstrations for x in shown}}
    return [tuple(wrong[example] for example in shown) for shown in demonstrations]


def _require_labels(task: Task, purpose: str) -> None:
    if task.kind != "labels":
        raise ArgumentError(f"{purpose} need a task with labels, and {task.name} is of kind {task.kind}")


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


def _retrieved(
    task: Task, queries: Sequence[Example], pools: list[_Pool], shots: int, retriever: Retriever
) -> _Chosen:
    train_vectors = retriever.embed([example.text for example in task.train])
    query_vectors = retriever.embed_queries([query.text for query in queries])
    for pool in pools:
        nearest = retriever.nearest(train_vectors[pool.rows], query_vectors[pool.queries], pool.depth)
        for index, positions in zip(pool.queries, nearest, strict=True):
            key = text_key(queries[index])
            found = (task.train[pool.rows[position]] for position in positions)
            others = (example for example in found if text_key(example) != key)
            yield index, tuple(islice(others, shots))[::-1]  # the most similar comes last
