"""`rerun`: find a run's inputs, name those that differ, compute it again, and compare the results."""

import json
import warnings
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from itertools import groupby
from pathlib import Path

from icl_engine.errors import ArgumentError, Notice
from icl_engine.execution.ray.cluster import Cluster
from icl_engine.execution.store import open_store
from icl_engine.experiments.rerun.agreement import agreement_of
from icl_engine.experiments.rerun.call import RerunCall
from icl_engine.experiments.rerun.computing import RepeatedStudy, compute_run
from icl_engine.experiments.rerun.differences import differences_of, unchecked_in
from icl_engine.experiments.rerun.original import Original, Study, originals_in
from icl_engine.experiments.rerun.repeat import Repeat, repeats_of
from icl_engine.experiments.results import load_run
from icl_engine.experiments.study.running import run_study, session_on
from icl_engine.files import write_file
from icl_engine.options import called_with
from icl_engine.report.figures import printable
from icl_engine.results.rerun import RERUN, Agreement, Difference, Rerun
from icl_engine.results.run import RUN_LIBRARIES, stamp
from icl_engine.results.study import StudyResults


@called_with(RerunCall)
def rerun(call: RerunCall) -> Rerun:
    """Compute a run or a study again from its record, and compare the results, as `icl-engine rerun` does.

    Each input that differs from the recorded one is named in a warning, before anything is computed.

    Args:
        run: The folder that `amplify`, `compare` or a study wrote. It is only read.
        out: A new folder for the repeat.
        dry_run: Only compare the inputs.
        progress: Show progress bars.
        ray: The address of a Ray cluster to compute on.
        task: The task, or whatever `load_task` takes, if it has moved or was given in memory.
        earlier: The folder of the run that `amplify_from` trained again, if it has moved.
        model: The Hub id or the folder of the model, if it has moved.
        api_base: The server of a remote model. It is never taken from the record.
        rewrites: The file of restyled answers, for a run of an earlier release.
        method: The scores or the function that `amplify` was given.
        demos: The function that `compare` was given, or a list of them in their order.

    The other arguments replace the recorded ones of `load_task`, `Engine.load` and `RemoteModel`. In a study, a value
    for one task or model is written "NAME=VALUE", and several make a list.
    """
    if call.out is None and not call.dry_run:
        raise ArgumentError("give a new folder for the repeat with --out")
    folder = Path(call.run).expanduser().resolve()
    out = None if call.out is None else Path(call.out).expanduser().resolve()
    originals, study = originals_in(folder)
    if out:
        _check_apart(out, [folder, *(x.study.folder for x in originals if x.study)])
    for original in originals:
        original.responses()  # so that a damaged file is refused before any work
    repeats, ray = repeats_of(originals, call), Cluster(call.ray) if call.ray else None
    if out and repeats[0].retraining and (earlier := repeats[0].retraining.folder):
        _check_apart(out, [earlier])
    with ray.connected() if ray else nullcontext():
        found = Rerun(
            **stamp(RUN_LIBRARIES),
            kind="rerun",
            run=str(folder),
            out=str(out) if out else None,
            differences=list(dict.fromkeys(_differences(repeats, ray))),
            unchecked=list(dict.fromkeys(text for each in originals for text in unchecked_in(each))),
            agreement=None,
        )
        if call.dry_run or not out:
            return found
        _check_what_is_sent(call, found.differences)
        _claim(out, found)
        for difference in found.differences:
            warnings.warn(printable(difference.detail), Notice, stacklevel=1)
        found = found.model_copy(update={"agreement": _computed(repeats, study, out, ray, call.progress)})
    write_file(out / RERUN, _file_content(found))
    return found


def _check_apart(out: Path, folders: Sequence[Path]) -> None:
    for folder in folders:
        if out.is_relative_to(folder) or folder.is_relative_to(out):
            raise ArgumentError(
                f"a repeat never changes {folder}, so --out cannot be that folder, in it or around it"
            )


def _check_what_is_sent(call: RerunCall, differences: Sequence[Difference]) -> None:
    """A record may name any local file, so rows that differ go to a server only if the user names their file."""
    details = [printable(each.detail) for each in differences if each.input == "data"]
    if call.api_base and details and call.task is None:
        raise ArgumentError(
            f"{' '.join(details)} To send these rows to the server, name their file with --task"
        )


def _differences(repeats: Sequence[Repeat], ray: Cluster | None) -> Iterator[Difference]:
    for _, of_one_model in groupby(repeats, lambda repeat: repeat.original.model):
        own = list(of_one_model)
        with open_store(None) as store, session_on(own[0].source, store, ray=ray) as session:
            for repeat in own:
                yield from differences_of(repeat, session)


def _file_content(found: Rerun) -> bytes:
    return json.dumps(found.as_json(), indent=1).encode() + b"\n"


def _claim(out: Path, found: Rerun) -> None:
    """Mark `out` as this repeat's. Any other work that is stored there would be taken in place of computing."""
    path, content = out / RERUN, _file_content(found)
    is_stopped = path.is_file() and path.read_bytes() == content
    if out.exists() and any(out.iterdir()) and not is_stopped:
        raise ArgumentError(
            f"{out} is not empty, and a repeat computes everything again: give --out a new folder. "
            "Only a repeat that was stopped goes on in its own, and only with the same inputs"
        )
    write_file(path, content)


def _computed(
    repeats: Sequence[Repeat], study: Study | None, out: Path, ray: Cluster | None, progress: bool
) -> Agreement:
    originals: list[Original] = [repeat.original for repeat in repeats]
    if study:
        record = run_study(RepeatedStudy(study.record, repeats, out), out, ray=ray, progress=progress).record
        assert isinstance(record, StudyResults)
        runs = (load_run(out / entry.folder) for entry in record.runs)  # in the order of the original's
    else:
        runs = (compute_run(repeat, out, ray, progress) for repeat in repeats)
    return agreement_of((x, run.run, run.response_records) for x, run in zip(originals, runs, strict=True))
