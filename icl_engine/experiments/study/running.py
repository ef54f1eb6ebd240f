"""Running a study: one store for all its runs, and one model in memory at a time."""

import gc
import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

import torch

from icl_engine.errors import Notice
from icl_engine.execution.local.session import EngineSession
from icl_engine.execution.opening import open_session
from icl_engine.execution.ray.cluster import Cluster
from icl_engine.execution.remote.model import RemoteModel
from icl_engine.execution.session import Session
from icl_engine.execution.store import Store, hold_folder, open_store
from icl_engine.experiments.amplify.amplification import Amplification, Amplified
from icl_engine.experiments.compare.rewrites import Rewrites
from icl_engine.experiments.results import Results, save_run
from icl_engine.experiments.study.averages import decompose_rows, pooled_rows
from icl_engine.experiments.study.counts import check_plan
from icl_engine.experiments.study.plan import LocalSource, ModelRuns, Planned
from icl_engine.files import PathLike
from icl_engine.model.backends.backend import check_choices, choose_backend, choose_device
from icl_engine.model.checkpoint.checkpoint import Checkpoint
from icl_engine.report.study_page import Study
from icl_engine.results.folder import short_digest
from icl_engine.results.means import means_over_tasks
from icl_engine.results.study import ListedRun, StudyResults, TaskRow


def run_study(
    plan: Planned,
    out: PathLike,
    device: str = "auto",
    dtype: str = "auto",
    ray: Cluster | None = None,
    progress: bool = False,
) -> Results:
    """Run a study into the folder `out`. Work that is already stored there is not repeated."""
    check_choices("cuda" if ray else choose_device(device).type, dtype, "auto")
    for source in plan.sources:  # so that no model is refused after hours of work on another
        if isinstance(source, LocalSource) and not _cluster_for(source, ray):
            choose_backend(choose_device(source.device or device), source.dtype or dtype, source.backend)
    with open_store(out) as store, ray.connected() if ray else nullcontext():
        check_plan(plan)
        return _Running(plan, store, device, dtype, ray, progress).finish()


def _cluster_for(source: LocalSource, ray: Cluster | None) -> Cluster | None:
    return ray and Cluster(
        ray.address, source.device or ray.device, source.dtype or ray.dtype, source.backend
    )


def session_on(
    source: LocalSource | RemoteModel,
    store: Store,
    progress: bool = False,
    ray: Cluster | None = None,
    device: str = "auto",
    dtype: str = "auto",
) -> AbstractContextManager[Session]:
    if isinstance(source, RemoteModel):
        return open_session(source, store, progress)
    gc.collect()  # this frees the weights of the previous model
    torch.cuda.empty_cache()
    engine = source.tokenising_engine() if ray else source.engine(device, dtype)
    return open_session(engine, store, progress, _cluster_for(source, ray))


class _Running:
    """A study in progress, which lists each run as it finishes."""

    def __init__(
        self, plan: Planned, store: Store, device: str, dtype: str, ray: Cluster | None, progress: bool
    ) -> None:
        assert store.folder
        self.plan, self.store, self.folder = plan, store, store.folder
        self.device, self.dtype, self.ray, self.progress = device, dtype, ray, progress
        self.total = sum(len(runs) for planned in plan.models for runs in planned.runs.values())
        self.described = plan.describe()
        self.listed: list[ListedRun] = []
        self.rewrites: Rewrites = {}
        self.revisions: dict[tuple[str, str], str] = {}  # by the model and the fingerprint of its weights

    def finish(self) -> Results:
        if self.plan.rewriter:
            self._rewrite(self.plan.rewriter)
        rows = [row for planned in self.plan.models for row in self._rows(planned)]
        record = StudyResults(
            **dict(self.described),
            runs=self.listed,
            rows=rows,
            summary=means_over_tasks(rows),
            paper=self.plan.paper,
        )
        results = Results(record)
        results.save(self.folder)
        return results

    def _session(self, source: LocalSource | RemoteModel) -> AbstractContextManager[Session]:
        return session_on(source, self.store, self.progress, self.ray, self.device, self.dtype)

    def _rewrite(self, source: LocalSource | RemoteModel) -> None:
        with self._session(source) as session:
            for planned in self.plan.models:
                for runs in planned.runs.values():
                    if runs.decompose:
                        self.rewrites |= runs.decompose.rewritten_by(session)

    def _rows(self, planned: ModelRuns) -> Iterator[TaskRow]:
        if isinstance(planned.source, LocalSource):
            self._warn_of_equal_weights(planned.source.checkpoint)
        with self._session(planned.source) as session:
            for task, runs in planned.runs.items():
                finished = ((run, self._amplify(session, planned, run)) for run in runs.amplify)
                yield from pooled_rows(planned.name, finished)
                if runs.decompose:
                    self._announce(planned.name, task, "decompose")
                    results = runs.decompose.run(session, self.rewrites)
                    self._keep(planned.name, task, "decompose", results)
                    yield from decompose_rows(planned.name, results.run)

    def _warn_of_equal_weights(self, model: Checkpoint) -> None:
        """A branch on the Hub may hold another's file by mistake, as some of Pythia's training steps have."""
        if model.revision:
            first = self.revisions.setdefault((model.name, model.fingerprint), model.revision)
            if first != model.revision:
                said = f"The revisions {first} and {model.revision} of {model.name} have the same weights."
                warnings.warn(said, Notice, stacklevel=1)

    def _amplify(self, session: Session, planned: ModelRuns, run: Amplification) -> Amplified:
        assert isinstance(session, EngineSession)  # the plan gives a remote model no such run
        about = f"{run.method.name} k={run.options.shots} seed {run.options.seed}"
        self._announce(planned.name, run.task.name, about)
        amplified = run.run(session, planned.counterparts(run) if run.method.contrasts_tasks else ())
        self._keep(planned.name, run.task.name, about, amplified.results)
        return amplified

    def _announce(self, model: str, task: str, about: str) -> None:
        if self.progress:
            print(
                f"Run {len(self.listed) + 1} of {self.total}: {model!r}, {task!r}, {about}", file=sys.stderr
            )

    def _keep(self, model: str, task: str, about: str, results: Results) -> None:
        words = (re.sub(r"[\W_]+", "-", part).strip("-")[:40] for part in (Path(model).name, task, about))
        folder = f"runs/{'_'.join(words)}_{short_digest(model, task, about)}"
        with hold_folder(self.folder / folder):
            save_run(results, self.folder / folder, Study(self.described.name, self.folder))
        notes, placement = results.run.notes, results.run.placement
        self.listed.append(
            ListedRun(model=model, task=task, about=about, folder=folder, notes=notes, placement=placement)
        )
