"""`--ray`, on a real cluster of two workers."""

import json
import socket
from tempfile import TemporaryDirectory

import pytest
import ray_cluster
from processes import FORKS, command, outputs, started, write_table
from speakers import make_speaker

STUDY = """
tasks: {task: reviews.csv, input: text, answer: label}
models: model
amplify: {methods: [final-word, attribution, tuned, function-vector], train: 50, test: 70, shots: 2,
  ps: [0.1, 0.4], alphas: [1.2, 2]}
decompose: {seeds: [0, 1, 2], temperature: 0.7, test: 30}
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ray")
    make_speaker(folder / "model")
    write_table(folder / "reviews.csv", 140)
    (folder / "study.yaml").write_text(STUDY)
    return folder


@pytest.fixture(scope="module")
def ray_folder():
    with TemporaryDirectory() as name:  # pytest's own are too long for a socket's path
        yield name


@pytest.fixture(scope="module")
def on_ray(ray_folder):
    ours, theirs = FORKS.Pipe()
    with started(ray_cluster.serve, ray_folder, theirs) as process:
        theirs.close()
        address = ours.recv()
        assert address.startswith("127.0.0.1:")
        yield lambda arguments, fault: command(
            [*arguments, "--ray", address], ray_cluster.drive, ray_folder, fault
        )
        ours.send("stop")
        process.join(60)


def test_a_lost_workers_share_is_redone_and_the_results_are_one_processs(on_ray, folder):
    arguments = ["run", folder / "study.yaml", "--device", "cpu", "--out"]
    alone = command([*arguments, folder / "alone"])
    spread = on_ray([*arguments, folder / "spread"], ray_cluster.kill_workers_mid_run)
    assert (alone.status, spread.status) == (0, 0), spread.errors
    assert spread.errors.count("was lost, and the others take its share") == 1
    assert alone.jobs and not spread.jobs
    assert outputs(folder / "spread") == outputs(folder / "alone")


def test_nodes_that_round_as_this_cpu_does_reuse_its_bfloat16_results(on_ray, folder, tmp_path):
    arguments = ["decompose", "--model", folder / "model", "--test", 2, "--out", tmp_path]
    arguments += ["--device", "cpu", "--dtype", "bfloat16"]
    assert command(arguments).jobs
    alone = outputs(tmp_path)
    spread = on_ray(arguments, ray_cluster.kill_all)  # any job would fail
    assert spread.status == 0, spread.errors
    assert outputs(tmp_path) == alone


def test_a_run_of_one_process_is_repeated_on_the_cluster(on_ray, folder, tmp_path):
    arguments = ["decompose", "--model", folder / "model", "--test", 2, "--seeds", 0, "--placement", "turns"]
    assert command([*arguments, "--device", "cpu", "--out", tmp_path / "run"]).jobs
    again = on_ray(["rerun", tmp_path / "run", "--out", tmp_path / "again"], None)
    assert (again.status, bool(again.jobs)) == (0, False), again.errors
    assert json.loads((tmp_path / "again/rerun.json").read_text())["differences"] == []


def test_a_run_is_recorded_under_what_the_workers_say_that_they_compute_with(on_ray, folder, tmp_path):
    arguments = [
        "decompose",
        "--model",
        folder / "model",
        "--test",
        2,
        "--out",
        tmp_path,
        "--backend",
        "torch",
    ]
    ended = on_ray(arguments, ray_cluster.know_no_backend)
    assert ended.status == 0, ended.errors
    assert json.loads((tmp_path / "results.json").read_text())["backend"] == "torch"
    assert not command([*arguments, "--device", "cpu"]).jobs


@pytest.mark.parametrize(
    ("arguments", "fault", "cause"),
    [
        (["amplify"], ray_cluster.have_other_weights, "has other weights"),
        (["decompose"], ray_cluster.have_other_code, "this machine has 9.9"),
        (["decompose"], ray_cluster.kill_all, "every Ray worker was lost"),
        (["decompose", "--dtype", "bfloat16"], ray_cluster.have_unlike_cpus, "use --dtype float32"),
        (["decompose"], ray_cluster.expect_another_backend, "another with cuda in bfloat16 without swiglu"),
        (["decompose", "--device", "cuda"], None, "has no GPU"),
    ],
)
def test_a_cluster_that_cannot_serve_is_named(on_ray, folder, tmp_path, arguments, fault, cause):
    ended = on_ray([*arguments, "--model", folder / "model", "--test", 2, "--out", tmp_path], fault)
    assert ended.status == 2 and cause in ended.errors and "Traceback" not in ended.errors
    assert not (tmp_path / "results.json").exists()


@pytest.mark.parametrize(
    ("flags", "fault", "cause"),
    [
        ([], None, "did not answer"),
        ([], ray_cluster.lack_ray, "pip install 'icl-engine[ray]'"),
        (["--ray", "local"], None, "HOST:PORT or auto"),
        (["--device", "cuda:1"], None, "picks the GPUs"),
    ],
)
def test_without_a_cluster(ray_folder, folder, tmp_path, flags, fault, cause):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{deaf.getsockname()[1]}"
        arguments = ["decompose", "--model", folder / "model", "--out", tmp_path, "--ray", address, *flags]
        ended = command(arguments, ray_cluster.drive, ray_folder, fault)
    assert ended.status == 2 and cause in ended.errors and "Traceback" not in ended.errors
