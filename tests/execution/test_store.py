"""What a run folder keeps, when it is damaged, when the code changes, and when saving fails."""

import ast
import errno
import inspect
import os
import re
import shutil
import sqlite3
from contextlib import closing
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import grimp
import pytest
from scripted import Scripted, numbered_task
from speakers import make_speaker, skip_charts

import icl_engine as icl
from icl_engine import digests
from icl_engine.errors import StorageError
from icl_engine.execution.remote.model import WITNESSES
from icl_engine.methods import tuning
from icl_engine.runtime.runner import Job

TASK = numbered_task(["yes", "no"], 8, 4)


@pytest.fixture(autouse=True)
def no_charts(monkeypatch):
    skip_charts(monkeypatch)


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    return icl.Engine.load(make_speaker(tmp_path_factory.mktemp("speaker")), "cpu")


@pytest.fixture
def jobs(monkeypatch):
    computed, compute = [], Job.__call__
    monkeypatch.setattr(Job, "__call__", lambda job, engine: computed.append(job) or compute(job, engine))
    return computed


def set_values(folder, value):
    with closing(sqlite3.connect(folder / "store.sqlite")) as database, database:
        database.execute(f"UPDATE results SET value = {value}")


DAMAGE = ["substr(value, 1, length(value) / 2)", "'[]'", "'null'", "7", "x''", "CAST(x'ff' AS TEXT)"]


@pytest.mark.parametrize("damage", [*DAMAGE, "replace(value, 'yes', 'no')"])
@pytest.mark.parametrize("options", [{}, {"method": "final-word", "ps": 0.1, "alphas": 1.2}])
def test_damaged_work_is_done_again(engine, tmp_path, damage, options):
    whole = icl.amplify(engine, TASK, shots=1, out=tmp_path, **options)
    set_values(tmp_path, damage)
    with pytest.warns(UserWarning, match="damaged"):
        assert icl.amplify(engine, TASK, shots=1, out=tmp_path, **options).data == whole.data


@pytest.mark.filterwarnings("ignore:some stored work")
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_remote_response_is_asked_for_again(tmp_path, damage):
    whole = icl.compare(model := Scripted(), TASK, settings="zero-shot", out=tmp_path)
    set_values(tmp_path, damage)
    assert icl.compare(model, TASK, settings="zero-shot", out=tmp_path).data == whole.data
    assert len(model.prompts) == 2 * 4


def test_a_count_that_was_stored_as_a_string_costs_no_request(tmp_path):
    icl.compare(model := Scripted(), TASK, settings="zero-shot", out=tmp_path)
    set_values(tmp_path, """'["yes", "stop", "10", null]'""")
    usage = icl.compare(model, TASK, settings="zero-shot", out=tmp_path).usage
    assert usage == {"prompt_tokens": 40, "completion_tokens": 0} and len(model.prompts) == 4


def test_another_release_computes_again_and_pays_for_nothing(engine, tmp_path, monkeypatch, jobs):
    model, counts = Scripted(), []
    for version in ("1.0", "1.0", "1.1"):
        monkeypatch.setattr(icl, "__version__", version)
        icl.amplify(engine, TASK, shots=1, out=tmp_path)
        icl.compare(model, TASK, settings="zero-shot", out=tmp_path)
        counts.append(len(jobs))
    assert counts == [counts[0], counts[0], 2 * counts[0]] and len(model.prompts) == 4 + 2 * WITNESSES


@pytest.mark.parametrize(
    "name", ["methods/scores.py", "runtime/checks/cases.py", "kernels/spans.py", "torch_modes.py"]
)
def test_edited_source_is_another_version(tmp_path, monkeypatch, name):
    copy = shutil.copytree(digests.PACKAGE, tmp_path / "copy", ignore=shutil.ignore_patterns("*.so", "*.pyc"))
    released = digests.code_version()
    monkeypatch.setattr(digests, "PACKAGE", copy)
    monkeypatch.setattr(digests, "_source_digest", digests._source_digest.__wrapped__)
    assert digests.code_version() == released
    with (copy / name).open("a") as file:
        file.write("SHARD_PROMPTS = 2")
    assert digests.code_version() != released


def modules_of_job_functions(graph):
    """The module of each function that the source hands to a `Job`, or to a `Fold` to finish it."""
    for name in graph.modules:
        if not re.search(r"\b(Job|Fold)\(", source := Path(find_spec(name).origin).read_text()):
            continue
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Call) and getattr(node.func, "id", None) in ("Job", "Fold"):
                named = (each.id for each in ast.walk(node) if isinstance(each, ast.Name))
                found = (getattr(import_module(name), each, None) for each in named)
                yield from (each.__module__ for each in found if inspect.isfunction(each))


def test_the_version_covers_all_that_a_job_imports():
    graph = grimp.build_graph("icl_engine", cache_dir=None, exclude_type_checking_imports=True)
    jobs = set(modules_of_job_functions(graph))
    assert {"icl_engine.execution.local.answering", "icl_engine.methods.variance"} <= jobs
    needed = {
        Path(find_spec(name).origin) for job in jobs for name in (job, *graph.find_upstream_modules(job))
    }
    assert needed - {path for glob in digests.JOB_SOURCE for path in digests.PACKAGE.glob(glob)} == set()


def test_a_changed_constant_gives_its_own_mask(engine, tmp_path, monkeypatch):
    before = icl.amplify(engine, TASK, shots=1, out=tmp_path).mask.gains
    monkeypatch.setattr(tuning, "RATE", 0.05)
    after = icl.amplify(engine, TASK, shots=1, out=tmp_path).mask.gains
    assert after.equal(icl.amplify(engine, TASK, shots=1).mask.gains) and not after.equal(before)


@pytest.mark.parametrize("failing", [1, 2, 3])
def test_a_failed_save_leaves_the_run_that_was_there(engine, tmp_path, monkeypatch, failing):
    old, new = (icl.amplify(engine, TASK, method="random-fixed", shots=1, seed=seed) for seed in (0, 1))
    old.save(str(tmp_path))
    files, synced = {path: path.read_bytes() for path in tmp_path.iterdir()}, []

    def fill_the_disk(file):
        synced.append(file)
        if len(synced) == failing:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", fill_the_disk)
    with pytest.raises(StorageError, match="No space left"):
        new.save(tmp_path)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == files
    new.save(tmp_path)
    for folder, saved in ((tmp_path, new), (tmp_path / "earlier/1", old)):
        loaded = icl.load_run(folder)
        assert (loaded.data, loaded.responses) == (saved.data, saved.responses)
        assert loaded.mask.to_bytes() == saved.mask.to_bytes()
