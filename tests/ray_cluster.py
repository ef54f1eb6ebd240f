"""A Ray cluster of two nodes on 127.0.0.1 that contacts nothing else, and faults to bring about in it."""

import os
import pickle
import signal
import sys

import icl_engine
from icl_engine.execution.ray import workers as workers_module
from icl_engine.execution.ray.workers import Workers
from icl_engine.model.backends.backend import Backend
from icl_engine.model.checkpoint.checkpoint import Checkpoint
from icl_engine.model.transformer import Transformer


def keep_local(folder):
    """Before Ray is imported. Without the first setting it finds its own address by way of 8.8.8.8."""
    assert "ray" not in sys.modules
    os.environ.update(
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
        RAY_USAGE_STATS_ENABLED="0",
        RAY_AUTH_MODE="disabled",
        RAY_TMPDIR=folder,
        RAY_enable_metrics_collection="0",
        RAY_enable_worker_prestart="0",
        HF_HUB_OFFLINE="1",
    )


def serve(folder, connection):
    keep_local(folder)
    from ray._private.node import Node
    from ray.cluster_utils import Cluster

    # With the dashboard and usage stats off, this server still asks the clouds' metadata addresses
    # where it runs, and reports that usage stats are off.
    Node.start_api_server = lambda *_, **__: None
    cluster = Cluster(enable_token_auth=False)
    try:
        node = {"node_ip_address": "127.0.0.1", "include_dashboard": False, "include_log_monitor": False}
        cluster.add_node(no_monitor=True, **node)
        cluster.add_node(**node)
        connection.send(cluster.address)
        connection.recv()
    finally:
        cluster.shutdown()


def drive(folder, fault=None):
    """Prepare a command's process, which must never load weights."""
    keep_local(folder)
    Transformer.__init__ = None
    refuse_large_results()
    if fault:
        fault()


def refuse_large_results():
    """None may be as large as one layer's mean gradient."""
    result_of = Workers._result

    def checked(workers, sent):
        result, config = result_of(workers, sent), workers.checkpoint.config
        assert len(pickle.dumps(result)) < 4 * config.neurons * config.hidden, sent.job.function
        return result

    Workers._result = checked


def kill_workers_mid_run():
    """One's process is killed, and Ray restarts it. Later the other is gone for good."""
    import ray

    send, sent = Workers._send, []

    def send_and_kill(workers, job):
        sent.append(share := send(workers, job))
        while workers.opening:
            workers._admit_started(60)
        if len(sent) == 4:
            process = ray.get(share.worker.__ray_call__.remote(lambda _: os.getpid()))
            os.kill(process, signal.SIGKILL)
        if len(sent) == 9:
            assert len({each.worker for each in sent[4:]}) == len(workers.hosts) == 2
            ray.kill(next(worker for worker in workers.hosts if worker != sent[3].worker))
        return share

    Workers._send = send_and_kill


def kill_all():
    import ray

    start = Workers._start

    def start_and_kill(workers):
        start(workers)
        for worker in workers.hosts:
            ray.kill(worker)

    Workers._start = start_and_kill


def have_other_weights():
    Checkpoint.digest = "0" * 64


def have_other_code():
    icl_engine.__version__ = "9.9"


def have_unlike_cpus():
    Workers._ask_nodes = lambda *_: [True, False]


def lack_ray():
    sys.modules["ray"] = None


def know_no_backend():
    """As with GPUs, where only a worker can tell."""
    workers_module.choose_backend = lambda *_: None


def expect_another_backend():
    workers_module.choose_backend = lambda *_: Backend("cuda", "bfloat16", fallbacks={"swiglu": "it differs"})
