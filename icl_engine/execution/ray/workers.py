"""Engines as Ray actors. Ray queues each actor's jobs, restarts one that dies and runs its jobs again.

Ray is imported only where it is used: it is optional, and it reads its settings from the environment on import.
"""

import socket
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch

from icl_engine.digests import code_version
from icl_engine.errors import Error, RemoteError
from icl_engine.model.backends.backend import Backend, Rounding, check_choices, choose_backend
from icl_engine.model.checkpoint.checkpoint import Checkpoint
from icl_engine.revisions import Origin
from icl_engine.runtime.engine import Engine
from icl_engine.runtime.runner import Job

JOBS_A_WORKER = 2  # only so many are sent ahead, which bounds the memory of results that wait their turn
RESTARTS, PATIENCE_SECONDS = 2, 120
# Before a fold divides its layers, it waits this long for each further worker to start.
GATHER_SECONDS = 20


@dataclass(frozen=True)
class _Setup:
    """The model that a worker opens, with the digest and the code version that it must find."""

    source: str
    commit: str | None  # of a model on the Hub, whose branch may have moved, or differ in the worker's cache
    device: str
    dtype: str
    backend: str
    digest: str
    version: str
    base: Origin | None  # of an adapter


class _Worker:
    """The Ray actor. It opens its engine on first use, and so again after a restart."""

    def __init__(self, setup: _Setup, host: str, threads: int) -> None:
        self.setup, self.name = setup, f"the Ray worker on {host}"
        torch.set_num_threads(threads)

    @cached_property
    def engine(self) -> Engine:
        setup = self.setup
        if code_version() != setup.version:
            raise RemoteError(
                f"{self.name} has icl-engine {code_version()}, and this machine has {setup.version}"
            )
        try:
            checkpoint = Checkpoint(setup.source, setup.commit, setup.base)
            engine = Engine(checkpoint, setup.device, setup.dtype, setup.backend)
            digest = engine.checkpoint.digest
        except Error as error:
            raise RemoteError(f"{self.name} cannot open the model: {error}") from error
        if digest != setup.digest:
            raise RemoteError(
                f"{self.name} has other weights, config or tokenizer for {setup.source} than this machine"
            )
        return engine

    def open(self) -> Backend:
        return self.engine.checked_backend()

    def run(self, job: Job, expected: Backend) -> Any:
        """Run a job. Its result is stored as the `expected` backend's, so no other backend may compute it."""
        if (own := self.open()).identity != expected.identity:
            raise RemoteError(
                f"{self.name} computes with {own}, and another with {expected}, so their results would differ: "
                "give them all the same, as with --backend torch --dtype float16"
            )
        result = job(self.engine)
        if isinstance(result, dict):
            return {name: x.cpu() if isinstance(x, torch.Tensor) else x for name, x in result.items()}
        return result


class _PendingJob(NamedTuple):
    job: Job
    worker: Any
    result: Any  # Ray's reference to the job's result


class _LostError(Exception):
    """A worker is gone for good."""


def _pinned_to(node: dict[str, Any]) -> Any:
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    return NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)


class Workers:
    """One actor for each GPU, or without GPUs for each node that has CPUs. The actors start with the first job."""

    def __init__(self, checkpoint: Checkpoint, address: str, device: str, dtype: str, backend: str) -> None:
        import ray

        self.checkpoint = checkpoint
        alive = [node for node in ray.nodes() if node["Alive"]]
        gpus = [node for node in alive for _ in range(int(node["Resources"].get("GPU", 0)))]
        self.device = device if device != "auto" else "cuda" if gpus and backend != "cpu-native" else "cpu"
        self.nodes = (
            gpus if self.device == "cuda" else [n for n in alive if n["Resources"].get("CPU", 0) >= 1]
        )
        if not self.nodes:
            lacking = "GPU" if self.device == "cuda" else "CPU"
            raise RemoteError(f"the Ray cluster at {address} has no {lacking}")
        check_choices(self.device, dtype, backend)
        self.dtype, self.backend = dtype, backend
        # On GPUs only a worker knows the backend, since it depends on the card.
        self._checked = choose_backend(torch.device("cpu"), dtype, backend) if self.device == "cpu" else None
        self.hosts: dict[Any, str] = {}  # the host of each worker that is not lost
        self.opening: dict[Any, Any] = {}  # the workers that are starting, by the reference to their answer
        self.ready = deque[Any]()  # the workers that have started, which take jobs in turn
        self.has_gathered = False

    @property
    def are_on_this_machine(self) -> bool:
        return all(node["NodeManagerHostname"] == socket.gethostname() for node in self.nodes)

    def checked_backend(self) -> Backend:
        """Return the backend of every worker. On GPUs, the first worker to open its engine decides it."""
        if self._checked is None:
            self._wait_for_one()
        assert self._checked
        return self._checked

    def agreed(self, rounding: Rounding) -> bool:
        """Ask the nodes whether a rounding applies. They must agree, or a result would depend on which took the job."""
        answers = self._ask_nodes(rounding.applies)
        if len(set(answers)) > 1:
            one, other = (self.nodes[answers.index(x)]["NodeManagerHostname"] for x in (True, False))
            raise RemoteError(
                f"the Ray node {one} has {rounding.cause.format(other)}, "
                "so their results would differ: use --dtype float32"
            )
        return answers[0]

    def _ask_nodes(self, question: Callable[[], bool]) -> list[bool]:
        import ray

        task = ray.remote(question)
        asked = [
            task.options(num_cpus=0, scheduling_strategy=_pinned_to(node)).remote() for node in self.nodes
        ]
        try:
            return ray.get(asked, timeout=PATIENCE_SECONDS)
        except ray.exceptions.RayError as error:
            raise RemoteError(f"a Ray node did not say what CPU it has: {error}") from error

    def _start(self) -> None:
        import ray

        source, digest, on_gpu = self.checkpoint.location, self.checkpoint.digest, self.device == "cuda"
        commit, base = self.checkpoint.commit, self.checkpoint.base_origin
        setup = _Setup(source, commit, self.device, self.dtype, self.backend, digest, code_version(), base)
        actor: Any = ray.remote(max_restarts=RESTARTS, max_task_retries=RESTARTS)(_Worker)
        for node in self.nodes:
            host, cpus = node["NodeManagerHostname"], 0 if on_gpu else int(node["Resources"]["CPU"])
            placed = actor.options(num_cpus=cpus, num_gpus=int(on_gpu), scheduling_strategy=_pinned_to(node))
            worker = placed.remote(setup, host, max(1, cpus))
            self.hosts[worker], self.opening[worker.open.remote()] = host, worker

    def close(self) -> None:
        import ray

        for worker in self.hosts:
            ray.kill(worker)

    def execute(self, jobs: Iterable[Job]) -> Iterator[Any]:
        """Yield the jobs' results in order, with their tensors on the CPU."""
        sent = deque[_PendingJob]()
        for job in jobs:
            sent.append(self._send(job))
            while sent and len(sent) >= JOBS_A_WORKER * len(self.hosts):
                yield self._result(sent.popleft())
        while sent:
            yield self._result(sent.popleft())

    def count(self) -> int:
        """Count the workers that can take a job. The first call waits a little for those that are still starting."""
        self._wait_for_one()
        while self.opening and not self.has_gathered:
            if not self._admit_started(GATHER_SECONDS):
                break
        self.has_gathered = True
        return len(self.ready)

    def execute_one_each(self, jobs: Sequence[Job]) -> Iterator[Any]:
        """Run `count()` jobs, one on each worker. On the same cluster, a place in the list keeps its host."""
        workers = sorted(self.ready, key=self.hosts.__getitem__)
        sent = [self._send_to(worker, job) for job, worker in zip(jobs, workers, strict=True)]
        return map(self._result, sent)

    def _send(self, job: Job) -> _PendingJob:
        self._wait_for_one()
        self.ready.rotate()
        return self._send_to(self.ready[0], job)

    def _send_to(self, worker: Any, job: Job) -> _PendingJob:
        return _PendingJob(job, worker, worker.run.remote(job, self.checked_backend()))

    def _wait_for_one(self) -> None:
        if not self.hosts:
            self._start()
        self._admit_started(patience=0)
        while not self.ready:
            if not self._admit_started(PATIENCE_SECONDS):
                warnings.warn(
                    "no Ray worker has started yet: the cluster is busy, or is still reading the model",
                    stacklevel=1,
                )

    def _admit_started(self, patience: float) -> bool:
        """Mark workers that have started as ready, and tell whether any answered. A slow one joins in later."""
        import ray

        answers, _ = ray.wait(list(self.opening), timeout=patience) if self.opening else ([], [])
        for answer in answers:
            worker = self.opening.pop(answer)
            with suppress(_LostError):
                backend = self._fetch(answer, worker)
                self.ready.append(worker)
                if self._checked is None:
                    self._checked = backend
                    backend.announce()  # a worker's own warnings do not reach this terminal
        return bool(answers)

    def _result(self, sent: _PendingJob) -> Any:
        while True:
            try:
                return self._fetch(sent.result, sent.worker)
            except _LostError:
                sent = self._send(sent.job)

    def _fetch(self, answer: Any, worker: Any) -> Any:
        import ray

        try:
            return ray.get(answer)
        except ray.exceptions.RayError as error:
            cause = getattr(error, "cause", None)
            if isinstance(cause, Error):
                raise cause from None
            if cause and not isinstance(error, ray.exceptions.RayActorError):
                raise  # a fault in the job, which any other worker would repeat
            self._drop(worker, error)
            raise _LostError from error

    def _drop(self, worker: Any, error: Exception) -> None:
        """Give up a worker that Ray cannot restart, because its node is gone or it keeps dying."""
        import ray

        if (host := self.hosts.pop(worker, None)) is None:
            return
        ray.kill(worker)
        self.ready = deque(each for each in self.ready if each in self.hosts)
        if not self.hosts:
            raise RemoteError(
                f"every Ray worker was lost; the same command goes on from what was stored. The last: {error}"
            ) from error
        warnings.warn(f"the Ray worker on {host} was lost, and the others take its share", stacklevel=1)
