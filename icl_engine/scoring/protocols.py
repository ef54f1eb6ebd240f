"""What the measures need to know of a task and of an example."""

from typing import Protocol

from icl_engine.scoring.parsing.labels import Reading


class TaskLike(Protocol):
    @property
    def kind(self) -> str: ...

    @property
    def metric(self) -> str: ...

    @property
    def labels(self) -> tuple[str, ...]: ...

    def read(self, response: str, strict: bool = False) -> Reading: ...

    def label_named(self, name: str) -> str | None: ...


class ExampleLike(Protocol):
    @property
    def text(self) -> str: ...

    @property
    def answers(self) -> tuple[str, ...]: ...

    @property
    def group(self) -> str: ...

    @property
    def pairs(self) -> tuple[tuple[str, str], ...]: ...
