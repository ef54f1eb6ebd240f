"""Commands in real processes. They fork from one that has imported everything and computed nothing."""

import json
import multiprocessing
import os
import signal
import sys
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from icl_engine.cli.main import main
from icl_engine.execution import partials
from icl_engine.execution.store import key_of
from icl_engine.predict import mask_export as export
from icl_engine.report import page
from icl_engine.runtime.runner import Job

FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(
    [
        *(
            "pytest",
            "icl_engine.experiments.study.running",
            "icl_engine.report.page",
            "icl_engine.model.backends.cpu",
        ),
        *("transformers.models.auto.tokenization_auto", "transformers.models.llama.configuration_llama"),
    ]
)


@dataclass
class Ended:
    status: int
    errors: str
    jobs: list[str]  # those that the process computed itself


def run_command(arguments, records, prepare, given):
    os.dup2(os.open(records / "errors", os.O_WRONLY | os.O_CREAT), 2)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    page.write_report = lambda *_, **__: None  # the slowest part, and tested elsewhere
    partials.SAVE_SECONDS = 0
    compute = Job.__call__

    def recorded(job, engine):
        result = compute(job, engine)
        with (records / "jobs").open("a") as file:
            file.write(f"{job.function.__name__}:{key_of(job.arguments)}\n")
        return result

    Job.__call__ = recorded
    if prepare:
        prepare(*given)
    status = main(arguments)
    assert "--ray" in arguments or "ray" not in sys.modules
    sys.exit(status)


@contextmanager
def started(target, *arguments):
    process = FORKS.Process(target=target, args=arguments)
    process.start()
    try:
        yield process
    finally:
        process.kill()
        process.join()


def command(arguments, prepare=None, *given):
    """`prepare(*given)` runs in the process first."""
    with TemporaryDirectory() as folder:
        records = Path(folder)
        (records / "jobs").touch()
        with started(run_command, list(map(str, arguments)), records, prepare, given) as process:
            process.join(300)
        return Ended(
            process.exitcode, (records / "errors").read_text(), (records / "jobs").read_text().split()
        )


def stop_at(function, count, number):
    """Take the signal when that job is computed and not yet stored. "fsync" is in the writing of a file."""
    calls, compute, fsync = Counter(), Job.__call__, os.fsync

    def passing(name, result):
        calls[name] += 1
        if (name, calls[name]) == (function, count):
            os.kill(os.getpid(), number)
        return result

    Job.__call__ = lambda job, engine: passing(job.function.__name__, compute(job, engine))
    os.fsync = lambda file: passing("fsync", fsync(file))


def kill_export_after(step):
    """`step` is "weights", once the first are written, or "first move", of a file into its folder."""

    def killing(function):
        return lambda *arguments: (function(*arguments), os.kill(os.getpid(), signal.SIGKILL))

    if step == "weights":
        export.save_file = killing(export.save_file)
    else:
        Path.rename = killing(Path.rename)


def pause_in_a_job(connection):
    def pause(job, engine):
        connection.send("computing")
        connection.recv()

    Job.__call__ = pause


def outputs(folder):
    """Every result in a run's or a study's folder, but for what was set aside."""
    import icl_engine as icl

    def content(path):
        if path.suffix == ".safetensors":
            return icl.Mask.load(path).gains.tolist()
        return json.loads(path.read_text()) if path.suffix == ".json" else path.read_text()

    found = (path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
    kept = (
        path for path in found if "earlier" not in path.parts and path.name not in ("store.sqlite", ".lock")
    )
    return {path: content(folder / path) for path in kept}


def write_table(path, count, seed=0):
    """A task that tests/speakers.py's model is sometimes right on."""
    from speakers import sentences

    rows = (f"{text},{('yes', 'NO', 'yes')[i % 3]}\n" for i, text in enumerate(sentences(count, seed)))
    path.write_text("text,label\n" + "".join(rows))
    return path
