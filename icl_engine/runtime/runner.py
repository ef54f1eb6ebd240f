"""Long work as jobs, so that an experiment can store their results or hand them to other machines."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from icl_engine.runtime.engine import Engine


@dataclass(frozen=True)
class Job:
    """`function(engine, *arguments)`, which depends on nothing else, and gives JSON data or a dict of tensors."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    work: int = 1  # about how many rows it computes

    def __call__(self, engine: Engine) -> Any:
        return self.function(engine, *self.arguments)


class Runner:
    """Runs jobs here and now. Callers use `engine` to tokenise, and leave computing to the jobs."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.on_gpu = engine.device.type == "cuda"

    def stage(self, name: str, work: int) -> None:
        """Announce the jobs to come. A repeated name corrects the estimate of the work that is left."""

    def map(self, jobs: Sequence[Job]) -> Iterator[Any]:
        """The jobs' results, in order."""
        return (job(self.engine) for job in jobs)

    def fold(
        self, jobs: Sequence[Job], merge: Callable[[Any, Any], Any], finish: Callable[[Any], Any]
    ) -> Any:
        """For results too large to keep: merge them in order, and give what `finish` makes of the whole."""
        results = self.map(jobs)
        state = next(results)
        for _ in jobs[1:]:  # not `reduce`, which holds the last result while the next is made
            state = merge(state, next(results))
        return finish(state)

    def run(self, job: Job) -> Any:
        (result,) = self.map([job])
        return result
