"""Loading the tasks of a repeated run, from where the record or the flags say that they are."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from icl_engine.errors import ArgumentError
from icl_engine.experiments.amplify.again import Retraining, earlier_run
from icl_engine.experiments.rerun.call import LackingError, RerunCall, by_name
from icl_engine.experiments.rerun.original import Original
from icl_engine.results.folder import RESULTS
from icl_engine.results.inputs import DataRecord
from icl_engine.tasks.loading import builtin_names, load_task
from icl_engine.tasks.table_task import TableOptions
from icl_engine.tasks.task import MissingDataError, Task

_OF_ONE_TASK = ("instruction", *(name for name in TableOptions._fields if name != "seed"))
_OF_CORRECTIONS = ("input", "answer", "instruction", "encoding", "sheet", "delimiter")


def data_records(original: Original) -> dict[str, DataRecord]:
    inputs = original.record.inputs
    return {each.name: each for each in [inputs.data, *inputs.others]} if inputs else {}


class Tasks:
    """The tasks of a run or a study, by name. Each is loaded once."""

    def __init__(self, originals: Sequence[Original], call: RerunCall) -> None:
        self.call, self._loaded = call, dict[str, Task]()
        self._users = {name: each for each in originals for name in each.others}
        self._users |= {each.record.task.name: each for each in originals}
        self._given = by_name("--task", call.task, self._users, "task")
        self._options = {x: value for x in _OF_ONE_TASK if (value := getattr(call, x)) is not None}
        self.retraining: Retraining | None = None  # of a run of `amplify --from`, once its task is loaded
        if self._options and len(self._users) > 1:
            flag = next(iter(self._options)).replace("_", "-")
            raise ArgumentError(f"--{flag} describes one task, and there are several: put it in a task file")
        if call.earlier and not any(each.record.versus_earlier for each in originals):
            raise ArgumentError("the run was not trained from another, so it takes no --from")

    def named(self, name: str) -> Task:
        if name not in self._loaded:
            self._loaded[name] = replace(self._load(name), name=name)
        return self._loaded[name]

    def _load(self, name: str) -> Task:
        if isinstance(given := self._given.get(name), Task):
            return given
        source, options = self._arguments(name)
        original = self._users[name]
        if original.record.versus_earlier:
            folder, options = (
                self.earlier_folder(original),
                {x: options[x] for x in _OF_CORRECTIONS if x in options},
            )
            self.retraining = Retraining(earlier_run(folder), folder, source, **options)
            return self.retraining.task
        try:
            return load_task(source, **options)
        except MissingDataError as error:
            raise LackingError(f"the files of the task {name!r} need --data-dir ({error})") from error

    def earlier_folder(self, original: Original) -> Path:
        """Return the folder of the run that this one was trained from."""
        inputs = original.record.inputs
        folder = self.call.earlier or (inputs.earlier.folder if inputs and inputs.earlier else None)
        if not folder or not (self.call.earlier or Path(folder, RESULTS).is_file()):
            cause = f"is no longer in {folder}" if folder else "has no recorded folder"
            raise LackingError(f"the run that it was trained from {cause}: give that folder with --from")
        return Path(folder).expanduser().resolve()

    def _arguments(self, name: str) -> tuple[Any, dict[str, Any]]:
        """Return the arguments of `load_task`: the recorded ones, and in their place those that were given."""
        original, call = self._users[name], self.call
        data, flag = data_records(original).get(name), "--task" + f" {name}=FILE" * (len(self._users) > 1)
        known = data.source if data else None
        recorded, options = (known.task, known.options) if known else _guessed(original, name)
        options = {x: value for x, value in options.items() if x in ("data_dir", "seed", *_OF_ONE_TASK)}
        if not Path(options.get("data_dir", ".")).is_dir():  # a built-in task then downloads its files
            del options["data_dir"]
        options |= {x: value for x in ("data_dir", "seed") if (value := getattr(call, x)) is not None}
        source, lacking = self._given.get(name), []
        if source is None and recorded is None:
            lacking.append(_why_unknown(name, data, flag))
        elif source is None and recorded is not None:
            source = recorded if recorded in builtin_names() else self._found(recorded)
            if not source:
                lacking.append(f"the task {name!r} is no longer in {recorded}: give its file with {flag}")
        if call.test_file is None and known and known.has_test_frame:
            lacking.append(
                f"the test rows of {name!r} were a table in memory: give their file with --test-file"
            )
        if call.test_file is None and (test_file := options.get("test_file")):
            beside = Path(source).expanduser().parent if isinstance(source, str | os.PathLike) else None
            options["test_file"] = self._found(test_file, beside)
            if not options["test_file"]:
                lacking.append(
                    f"the test rows are no longer in {test_file}: give their file with --test-file"
                )
        if lacking:
            raise LackingError("\n".join(lacking))
        return source, options | self._options

    def _found(self, recorded: str, beside: Path | None = None) -> Path | None:
        """Find a file: in the given data folder, or else where it was, or else in the folder `beside`."""
        path, given = Path(recorded), self.call.data_dir
        data_dir = Path(given).expanduser() if given else None
        places = (folder / path.name for folder in (data_dir, path.parent, beside) if folder)
        return next(filter(Path.is_file, places), None)


def _guessed(original: Original, name: str) -> tuple[str | None, dict[str, Any]]:
    """Return what a record with no source tells of how a task was loaded. A study's `config` lists its tasks."""
    record, options = original.record, dict[str, Any](seed=original.test_seed)
    if name == record.task.name:
        options["instruction"] = record.task.instruction
    if record.inputs or record.versus_earlier:
        return None, options
    entries = original.study.record.config.get("tasks", []) if original.study else []
    for entry in entries:
        if len(entries) == 1 or name == (entry.get("name") or Path(entry["task"]).stem):
            return entry["task"], options | {x: entry[x] for x in _OF_ONE_TASK if entry.get(x)}
    return name if name in builtin_names() else None, options


def _why_unknown(name: str, data: DataRecord | None, flag: str) -> str:
    if data and data.source:
        return f"the task {name!r} was a table in memory: give a file of it with {flag}"
    cause = (
        "was built or changed in Python"
        if data
        else "has no recorded file, as the run is of an earlier release"
    )
    return (
        f"the task {name!r} {cause}: give its file with {flag}, "
        "and for a table its columns with --input and --answer, and any --test-file"
    )
