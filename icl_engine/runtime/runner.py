"""Long work as jobs, so that an experiment can store their results or hand them to other machines."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from icl_engine.runtime.engine import Engine
from icl_engine.torch_modes import own_modes

State = dict[str, torch.Tensor]


@dataclass(frozen=True)
class Job:
    """A call `function(engine, *arguments)` that depends on nothing else, and gives JSON or a dict of tensors."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    work: int = 1  # about how many rows it computes

    def __call__(self, engine: Engine) -> Any:
        with own_modes():
            return self.function(engine, *self.arguments)


class StateStore:
    """Stores a fold's running states, so that it can go on after a stop. This base class stores none."""

    def read(self, layer: int) -> State:
        """Return a layer's stored state, which is empty if there is none."""
        return {}

    def offer(self, states: Mapping[int, State]) -> None:
        """Take note of states that are between two steps, and so may be saved now."""

    def advance(self, work: int) -> None:
        """Report that this much more work is done."""


@dataclass(frozen=True)
class Fold:
    """Work with a running state for each layer, which is too large to leave the machine that computes it."""

    # This job gives how many layers' states fit the device now, so its result is never stored.
    plan: Job
    # Each step takes the states by layer before its own arguments, and gives them back. A state starts empty.
    steps: Sequence[Job]
    # This turns a layer's last state into its result, which is small and on the CPU.
    finish: Callable[[State], State]

    @property
    def work(self) -> int:
        """The work of all the steps for one layer."""
        return sum(step.work for step in self.steps)

    def run(self, engine: Engine, layers: Sequence[int], store: StateStore) -> dict[int, State]:
        """Run as many of the first `layers` as fit the device, and return their results."""
        states = {layer: store.read(layer) for layer in layers[: self.plan(engine)]}
        steps_done = {layer: int(state.pop("steps_done", 0)) for layer, state in states.items()}
        for count, step in enumerate(self.steps, 1):
            if behind := {layer: states[layer] for layer in states if steps_done[layer] < count}:
                states |= Job(step.function, (behind, *step.arguments))(engine)
                if count < len(self.steps):
                    store.offer({x: states[x] | {"steps_done": torch.tensor(count)} for x in behind})
            store.advance(step.work * len(states))
        return {layer: self.finish(state) for layer, state in states.items()}


class Runner:
    """Runs jobs here and now. Callers use `engine` to tokenise, and leave computing to the jobs."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.on_gpu = engine.device.type == "cuda"

    @property
    def backend(self) -> str:
        """The name of the backend that runs the jobs."""
        return self.engine.backend

    def stage(self, name: str, work: int) -> None:
        """Announce the jobs to come. A repeated name corrects the estimate of the work that is left."""

    def map(self, jobs: Sequence[Job]) -> Iterator[Any]:
        """Yield the jobs' results, in order."""
        return (job(self.engine) for job in jobs)

    def fold(self, fold: Fold) -> list[State]:
        """Run a fold over all the layers, and return each layer's result."""
        layers, results = range(self.engine.config.layers), list[State]()
        while missing := layers[len(results) :]:
            results += fold.run(self.engine, missing, StateStore()).values()
        return results

    def run(self, job: Job) -> Any:
        (result,) = self.map([job])
        return result

    def ask(self, job: Job) -> Any:
        """Run a job whose result depends on the machine as it is now, and so is never stored."""
        return job(self.engine)
