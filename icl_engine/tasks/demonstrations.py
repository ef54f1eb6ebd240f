"""Choosing each query's demonstrations from a task's training examples."""

import random
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import islice

from icl_engine.errors import ArgumentError, TaskError
from icl_engine.tasks.retrieval import Retriever
from icl_engine.tasks.sampling import shuffled
from icl_engine.tasks.task import Example, Task

CHOICES = ("random", "retrieval", "homo-random", "homo-retrieval", "hetero-random", "hetero-retrieval")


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

    train_keys = [_duplicate_key(example) for example in task.train]
    query_keys = [_duplicate_key(query) for query in queries]
    sharing = defaultdict(list)  # the queries that draw on the same examples
    for index, query in enumerate(queries):
        sharing[task.categories.get(query.group, query.group), query.answers if classes else ()].append(index)

    pools = []  # all are checked before an encoder is loaded
    for (category, answers), members in sharing.items():
        pool = _pool(task, category, classes, answers)
        copies = Counter(train_keys[row] for row in pool)
        spares = max(copies[query_keys[index]] for index in members)
        if len(pool) - spares < shots:
            raise TaskError(
                f"{shots} shots need {shots} training examples{_describe(category, classes, answers)} "
                f"besides the query, and the task {task.name} has {len(pool) - spares}"
            )
        pools.append((f"demonstrations {category} {classes} {answers}", pool, members, shots + spares))

    chosen: dict[int, Iterable[int]] = {}
    if method == "random":
        for purpose, pool, members, depth in pools:
            drawn = [pool[position] for position in shuffled(len(pool), seed, purpose)[:depth]]
            for index in members:
                # A spare takes the very place of the query, so the prefix before it stays shared.
                others = (row for row in drawn[shots:] if train_keys[row] != query_keys[index])
                chosen[index] = [
                    r if train_keys[r] != query_keys[index] else next(others) for r in drawn[:shots]
                ]
    else:
        retriever = retriever or Retriever()
        train_vectors = retriever.embed([example.text for example in task.train])
        query_vectors = retriever.embed([query.text for query in queries])
        for _, pool, members, depth in pools:
            nearest = retriever.nearest(train_vectors[pool], query_vectors[members], depth)
            for index, positions in zip(members, nearest, strict=True):
                others = (pool[p] for p in positions if train_keys[pool[p]] != query_keys[index])
                chosen[index] = list(islice(others, shots))[::-1]  # the most similar comes last
    return [tuple(task.train[row] for row in chosen[index]) for index in range(len(queries))]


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


def _duplicate_key(example: Example) -> str:
    return " ".join(example.text.casefold().split())


def _pool(task: Task, category: str, classes: str, answers: tuple[str, ...]) -> list[int]:
    """The rows of the training examples that a query of this category and class may be shown."""
    return [
        row
        for row, example in enumerate(task.train)
        if task.categories.get(example.group, example.group) == category
        and (not classes or (example.answers[0] in answers) == (classes == "homo"))
    ]


def _describe(category: str, classes: str, answers: tuple[str, ...]) -> str:
    of_class = f" {'of' if classes == 'homo' else 'outside'} the class {answers[0]!r}" if classes else ""
    return of_class + (f" in {category}" if category else "")
