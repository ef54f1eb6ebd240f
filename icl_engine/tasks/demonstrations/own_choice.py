"""A caller's own function that chooses demonstrations."""

import inspect
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Integral
from typing import Any

from icl_engine.errors import ArgumentError
from icl_engine.tasks.task import Example


@dataclass(frozen=True, eq=False)
class OwnChoice:
    """`function(query, pool, shots)` gives examples of the pool, or their places in it. It may also take a `seed`."""

    name: str
    function: Callable[..., Any]

    def __post_init__(self) -> None:
        try:
            inspect.signature(self.function).bind(None, (), 1, **self._keywords(0))
        except TypeError as error:
            raise ArgumentError(
                f"the function {self} must take (query, pool, shots), and may take seed: {error}"
            ) from error

    def __str__(self) -> str:
        return self.name

    @cached_property
    def is_seeded(self) -> bool:
        return "seed" in inspect.signature(self.function).parameters

    def _keywords(self, seed: int) -> dict[str, int]:
        return {"seed": seed} if self.is_seeded else {}

    def choose(self, query: Example, pool: Sequence[Example], shots: int, seed: int) -> tuple[Any, ...]:
        """Call the function, without telling it the query's answer, and return the examples that it chose."""
        given = self.function(replace(query, answers=(), pairs=()), pool, shots, **self._keywords(seed))
        items = given.tolist() if hasattr(given, "tolist") else given
        if not isinstance(items, Iterable):
            raise ArgumentError(
                f"the function {self} gave {items!r:.60}, where a list of examples is expected"
            )
        chosen = tuple(pool[int(x)] if _is_index(x, len(pool)) else x for x in items)
        if len(chosen) != shots:
            raise ArgumentError(f"the function {self} gave {len(chosen)} demonstrations for {shots} shots")
        return chosen


def _is_index(item: Any, size: int) -> bool:
    return isinstance(item, Integral) and not isinstance(item, bool) and 0 <= int(item) < size
