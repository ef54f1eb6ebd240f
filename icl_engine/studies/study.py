"""Running a study: one store for all its runs, and one model in memory at a time."""

import gc
import re
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import torch

from icl_engine.files import PathLike
from icl_engine.model.backends import choose_device, choose_dtype
from icl_engine.model.checkpoint import Checkpoint
from icl_engine.runtime.engine import Engine
from icl_engine.studies.amplification import Amplification
from icl_engine.studies.averages import amplify_rows, decompose_rows, paper_figures, summary_rows
from icl_engine.studies.cluster import Cluster
from icl_engine.studies.comparison import Comparison
from icl_engine.studies.plan import Experiment, Lineup, Plan
from icl_engine.studies.remote import RemoteModel
from icl_engine.studies.results import Results
from icl_engine.studies.rewrites import Rewrites
from icl_engine.studies.sessions import Session, open_session
from icl_engine.studies.store import Store, hold_folder, key_of, open_store


def run_study(
    plan: Plan,
    out: PathLike,
    device: str = "auto",
    dtype: str = "auto",
    ray: Cluster | None = None,
    progress: bool = False,
) -> Results:
    """Write the study's folder, or go on with the study in it."""
    placed = ("cpu", "auto") if ray else (device, dtype)  # under Ray, this process only tokenises
    choose_dtype(placed[1], choose_device(placed[0]))
    with open_store(out) as store, ray.connected() if ray else nullcontext():
        plan.check()
        return _Running(plan, store, placed, ray, progress).finish()


class _Running:
    def __init__(
        self, plan: Plan, store: Store, placed: tuple[str, str], ray: Cluster | None, progress: bool
    ) -> None:
        assert store.folder
        self.plan, self.store, self.folder = plan, store, store.folder
        self.placed, self.ray, self.progress = placed, ray, progress
        self.total = sum(len(runs) for lineup in plan.lineups for runs in lineup.runs.values())
        self.runs: list[dict[str, Any]] = []

    def finish(self) -> Results:
        rewrites = self._rewrites(self.plan.rewriter) if self.plan.rewriter else {}
        rows = [row for lineup in self.plan.lineups for row in self._rows(lineup, rewrites)]
        results = Results(
            self.plan.describe()
            | {
                "runs": self.runs,
                "results": rows,
                "summary": summary_rows(rows),
                "paper": paper_figures(self.plan.study.paper),
            }
        )
        results.save(self.folder)
        return results

    def _session(self, source: Checkpoint | RemoteModel) -> AbstractContextManager[Session]:
        gc.collect()  # the model before this one
        torch.cuda.empty_cache()
        model = source if isinstance(source, RemoteModel) else Engine(source, *self.placed)
        return open_session(model, self.store, self.progress, self.ray)

    def _rewrites(self, rewriter: Checkpoint | RemoteModel) -> Rewrites:
        rewrites: Rewrites = {}
        with self._session(rewriter) as session:
            for runs in (runs for lineup in self.plan.lineups for runs in lineup.runs.values()):
                rewrites |= runs[-1].rewrites(session) if isinstance(runs[-1], Comparison) else {}
        return rewrites

    def _rows(self, lineup: Lineup, rewrites: Rewrites) -> Iterator[dict[str, Any]]:
        with self._session(lineup.source) as session:
            for task, runs in lineup.runs.items():
                where = {"model": lineup.name, "task": task}
                masked = (run for run in runs if isinstance(run, Amplification))
                rows = amplify_rows((run, self._run(session, lineup, run, rewrites)) for run in masked)
                if isinstance(runs[-1], Comparison):
                    rows += decompose_rows(self._run(session, lineup, runs[-1], rewrites))
                yield from (where | row for row in rows)

    def _run(self, session: Session, lineup: Lineup, run: Experiment, rewrites: Rewrites) -> Results:
        task, about = run.task.name, "decompose"
        if isinstance(run, Amplification):
            about = f"{run.options.method} k={run.options.shots} seed {run.options.seed}"
        if self.progress:
            print(
                f"Run {len(self.runs) + 1} of {self.total}: {lineup.name!r}, {task!r}, {about}",
                file=sys.stderr,
            )
        if isinstance(run, Comparison):
            results = run.run(session, rewrites)
        else:
            others = [
                other
                for runs in lineup.runs.values()
                for other in runs
                if run.options.method == "lape" and other.options == run.options and other is not run
                if isinstance(other, Amplification)
            ]
            results = run.run(session, [other.training_chats() for other in others] or None)
            if others:
                results.data["config"]["others"] = [other.task.name for other in others]
        # The digest keeps apart names that differ only in what a folder's name cannot hold.
        words = (
            re.sub(r"[\W_]+", "-", part).strip("-")[:40] for part in (Path(lineup.name).name, task, about)
        )
        folder = f"runs/{'_'.join(words)}_{key_of(lineup.name, task, about)[:6]}"
        with hold_folder(self.folder / folder):
            results.save(self.folder / folder)
        listed = {"model": lineup.name, "task": task, "about": about, "folder": folder}
        self.runs.append(listed | {"notes": results["notes"]})
        return results
