"""The connection to a Ray cluster. Ray is imported only once a cluster is used."""

import logging
import socket
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict, dataclass
from urllib.parse import urlsplit

from icl_engine.arguments import check_choice
from icl_engine.errors import ArgumentError, Error, RemoteError
from icl_engine.execution.ray.workers import Workers
from icl_engine.model.backends.backend import check_choices
from icl_engine.model.checkpoint.checkpoint import Checkpoint

CONNECT_SECONDS = 10


@dataclass(frozen=True)
class Cluster:
    """The address of a Ray cluster, and the device, dtype and backend of its workers."""

    address: str
    device: str = "auto"
    dtype: str = "auto"
    backend: str = "auto"

    def __post_init__(self) -> None:
        check_choice("with Ray, which picks the GPUs, device", self.device, ("auto", "cpu", "cuda"))
        on_cpus = self.device == "cpu" or (self.device, self.backend) == ("auto", "cpu-native")
        check_choices("cpu" if on_cpus else "cuda", self.dtype, self.backend)

    @contextmanager
    def connected(self) -> Iterator[None]:
        """Connect to the cluster. A connection that this process already has is used, and left open."""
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
    def workers(self, checkpoint: Checkpoint) -> Iterator[Workers]:
        with self.connected(), closing(Workers(checkpoint, **asdict(self))) as workers:
            yield workers
