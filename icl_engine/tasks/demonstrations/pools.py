"""The training examples from which queries take their demonstrations."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from icl_engine.errors import TaskError
from icl_engine.tasks.task import Example, Task, category_of, text_key


@dataclass(frozen=True)
class Pool:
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

    def with_copies_replaced(
        self, positions: Iterable[int], spares: Iterable[int], query: Example
    ) -> tuple[Example, ...]:
        """Return those examples. A spare takes the place of a copy of the query, so the prefix before it is shared."""
        key, others = text_key(query), iter(self.without_copies(spares, query))
        return tuple(
            self.examples[x if text_key(self.examples[x]) != key else next(others)] for x in positions
        )

    def best_last(self, positions: Sequence[int]) -> tuple[Example, ...]:
        return tuple(self.examples[position] for position in reversed(positions))


def pools_of(task: Task, queries: Sequence[Example], classes: str, shots: int) -> Iterator[Pool]:
    """Yield a pool for each category, and where `classes` is "homo" or "hetero", for each gold answer in it."""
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
        yield Pool(name, rows, [task.train[row] for row in rows], members, shots, spares)
