"""Engines on a Ray cluster. Ray is imported only once a cluster is used."""

import logging
import socket
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import torch

from icl_engine import __version__
from icl_engine.arguments import check_choice
from icl_engine.errors import ArgumentError, Error, RemoteError
from icl_engine.model.backends import choose_dtype, rounds_inputs
from icl_engine.model.checkpoint import Checkpoint
from icl_engine.runtime.engine import Engine
from icl_engine.runtime.runner import Job

JOBS_A_WORKER = 2  # at most: running, or done and waiting for an earlier one
CONNECT_SECONDS, PATIENCE_SECONDS = 10, 120


@dataclass(frozen=True)
class Cluster:
    """`device`, `dtype` and `backend` are the workers'."""

    address: str
    device: str = "auto"
    dtype: str = "auto"
    backend: str = "auto"

    def __post_init__(self) -> None:
        check_choice("with Ray, which picks the GPUs, device", self.device, ("auto", "cpu", "cuda"))
        choose_dtype(self.dtype, torch.device("cpu" if self.device == "cpu" else "cuda"))

    @contextmanager
    def connected(self) -> Iterator[None]:
        """A connection that this process already has is used, and left open."""
        try:
            import ray
        except ImportError as error:
            raise ArgumentError("--ray needs Ray: pip install 'icl-engine[ray]'") from error
        if ray.is_initialized():
            yield
            return
        try:
            if self.address != "auto":  # Ray itself retries a dead address for minutes
                socket.create_connection(self._host_and_port(), CONNECT_SECONDS).close()
            ray.init(self.address, log_to_driver=False, logging_level=logging.ERROR)
        except Error:
            raise
        except Exception as error:  # Ray raises many types
            raise RemoteError(f"the Ray cluster at {self.address} did not answer: {error}") from error
        try:
            yield
        finally:
            ray.shutdown()

    def _host_and_port(self) -> tuple[str, int]:
        try:
            url = urlsplit(self.address if "://" in self.address else f"//{self.address}")
            if url.hostname and url.port:
                return url.hostname, url.port
        except ValueError:
            pass
        raise ArgumentError(f"a Ray address is HOST:PORT or auto, not {self.address!r}")

    @contextmanager
    def workers(self, checkpoint: Checkpoint) -> Iterator["Workers"]:
        with self.connected(), closing(Workers(self, checkpoint)) as workers:
            yield workers


class _Worker:
    """The actor."""

    def open(self, source: str, device: str, dtype: str, backend: str, threads: int) -> tuple[str, str]:
        torch.set_num_threads(threads)
        self.engine = Engine(Checkpoint(source), device, dtype, backend)
        return self.engine.checkpoint.digest, __version__

    def run(self, job: Job) -> Any:
        result = job(self.engine)
        if isinstance(result, dict):
            return {name: x.cpu() if isinstance(x, torch.Tensor) else x for name, x in result.items()}
        return result


@dataclass
class _Share:
    job: Job
    worker: Any = None
    result: Any = None  # Ray's reference to it; None until the job is sent


def _on(node: dict[str, Any]) -> Any:
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    return NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)


class Workers:
    """One actor for each GPU, or with none for each node that has CPUs. They start with the first job."""

    def __init__(self, cluster: Cluster, checkpoint: Checkpoint) -> None:
        import ray

        self.cluster, self.checkpoint = cluster, checkpoint
        nodes = [node for node in ray.nodes() if node["Alive"]]
        gpus = [node for node in nodes for _ in range(int(node["Resources"].get("GPU", 0)))]
        self.device = cluster.device if cluster.device != "auto" else "cuda" if gpus else "cpu"
        self.places = (
            gpus if self.device == "cuda" else [n for n in nodes if n["Resources"].get("CPU", 0) >= 1]
        )
        if not self.places:
            lacking = "GPU" if self.device == "cuda" else "CPU"
            raise RemoteError(f"the Ray cluster at {cluster.address} has no {lacking}")
        self.dtype = choose_dtype(cluster.dtype, torch.device(self.device))
        compiled = "cuda" if self.device == "cuda" else "cpu-native"
        self.backend = compiled if cluster.backend == "auto" else cluster.backend
        self.hosts: dict[Any, str] = {}  # by worker, of those that are not lost
        self.opening: dict[Any, Any] = {}  # workers, by the reference to their answer
        self.busy: dict[Any, Any] = {}  # the same
        self.idle: list[Any] = []

    def round_inputs(self) -> bool:
        """As `rounds_inputs`. The nodes must agree, or a result would depend on which of them took the job."""
        rounding = self._ask_nodes(rounds_inputs)
        if len(set(rounding)) > 1:
            having, lacking = (self.places[rounding.index(x)]["NodeManagerHostname"] for x in (True, False))
            raise RemoteError(
                f"the Ray node {having} has bfloat16 instructions and {lacking} has none, "
                "so their results would differ: use --dtype float32"
            )
        return rounding[0]

    def _ask_nodes(self, question: Callable[[], bool]) -> list[bool]:
        import ray

        task = ray.remote(question)
        asked = [task.options(num_cpus=0, scheduling_strategy=_on(node)).remote() for node in self.places]
        try:
            return ray.get(asked, timeout=PATIENCE_SECONDS)
        except ray.exceptions.RayError as error:
            raise RemoteError(f"a Ray node did not say what CPU it has: {error}") from error

    def _start(self) -> None:
        import ray

        checkpoint, on_gpu = self.checkpoint, self.device == "cuda"
        source = str(checkpoint.folder) if Path(checkpoint.name).expanduser().is_dir() else checkpoint.name
        actor: Any = ray.remote(_Worker)
        for node in self.places:
            cpus = 0 if on_gpu else int(node["Resources"]["CPU"])
            worker = actor.options(
                num_cpus=cpus, num_gpus=int(on_gpu), scheduling_strategy=_on(node)
            ).remote()
            self.hosts[worker] = node["NodeManagerHostname"]
            opened = worker.open.remote(source, self.device, self.dtype, self.backend, max(1, cpus))
            self.opening[opened] = worker

    def close(self) -> None:
        import ray

        for worker in self.hosts:
            ray.kill(worker)

    def execute(self, jobs: Iterable[Job]) -> Iterator[Any]:
        """The jobs' results, in order, with tensors on the CPU."""
        waiting, shares = iter(jobs), deque[_Share]()
        while True:
            while len(shares) < JOBS_A_WORKER * len(self.places) and (job := next(waiting, None)):
                shares.append(_Share(job))
            if not shares:
                return
            if not self.hosts:
                self._start()
            for share in shares:
                if share.result is None and self.idle:
                    share.worker = self.idle.pop(0)
                    share.result = share.worker.run.remote(share.job)
                    self.busy[share.result] = share.worker
            first = shares[0]
            if first.result is None or first.result in self.busy:
                self._wait()
            elif fetched := self._fetch(first.result, first.worker):
                shares.popleft()
                yield fetched.pop()
            else:
                first.result = None

    def _wait(self) -> None:
        """Until some worker answers. One that is slow to start joins in when it can."""
        import ray

        ready, _ = ray.wait([*self.opening, *self.busy], timeout=PATIENCE_SECONDS, fetch_local=False)
        if not ready and not self.busy:
            warnings.warn(
                "no Ray worker has started yet: the cluster is busy, or is still reading the model",
                stacklevel=1,
            )
        for answer in ready:
            worker = self.busy.pop(answer) if answer in self.busy else self._admit(answer)
            if worker in self.hosts:
                self.idle.append(worker)

    def _admit(self, answer: Any) -> Any:
        worker = self.opening.pop(answer)
        named = f"the Ray worker on {self.hosts[worker]}"
        try:
            fetched = self._fetch(answer, worker)
        except RemoteError:
            raise
        except Error as error:
            raise RemoteError(f"{named} cannot open the model: {error}") from error
        for digest, version in fetched:
            if version != __version__:
                raise RemoteError(f"{named} has icl-engine {version}, and this machine has {__version__}")
            if digest != self.checkpoint.digest:
                raise RemoteError(
                    f"{named} has other weights, config or tokenizer for {self.checkpoint.name} than this machine"
                )
        return worker

    def _fetch(self, answer: Any, worker: Any) -> list[Any]:
        """The one value, or none if it was lost with its worker."""
        import ray

        try:
            return [ray.get(answer)]
        except ray.exceptions.RayError as error:
            cause = getattr(error, "cause", None)
            if isinstance(cause, Error):
                raise cause from None
            if cause and not isinstance(error, ray.exceptions.RayActorError):
                raise  # a fault in the job, which any other worker would repeat
            self._drop(worker, error)
            return []

    def _drop(self, worker: Any, error: Exception) -> None:
        import ray

        if (host := self.hosts.pop(worker, None)) is None:
            return
        ray.kill(worker)
        self.idle = [each for each in self.idle if each in self.hosts]
        if not self.hosts:
            raise RemoteError(
                f"every Ray worker was lost; the same command goes on from what was stored. The last: {error}"
            ) from error
        warnings.warn(f"the Ray worker on {host} was lost, and the others take its share", stacklevel=1)
