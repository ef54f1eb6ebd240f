"""Computing a repeat in its new folder, by the code that computes any run or study."""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any

from icl_engine.credentials import without_credentials
from icl_engine.execution.local.session import EngineSession
from icl_engine.execution.ray.cluster import Cluster
from icl_engine.execution.remote.model import RemoteModel
from icl_engine.execution.store import open_store
from icl_engine.experiments.amplify.amplification import Amplification
from icl_engine.experiments.compare.comparison import Comparison
from icl_engine.experiments.compare.rewrites import file_content
from icl_engine.experiments.rerun.original import REWRITES
from icl_engine.experiments.rerun.repeat import Repeat
from icl_engine.experiments.results import Results
from icl_engine.experiments.study.plan import LocalSource, ModelRuns, Runs, recorded_keys
from icl_engine.experiments.study.running import session_on
from icl_engine.methods.options import AmplifyOptions, CompareOptions
from icl_engine.outputs import write_outputs
from icl_engine.results.run import RUN_LIBRARIES, stamp
from icl_engine.results.study import OfAStudy, StudyResults
from icl_engine.revisions import model_label


def compute_run(repeat: Repeat, out: Path, ray: Cluster | None, progress: bool) -> Results:
    options, retriever = repeat.options, repeat.retriever
    with open_store(out) as store, session_on(repeat.source, store, progress, ray) as session:
        if isinstance(options, CompareOptions):
            results = _comparison(repeat, options, out / REWRITES).run(session)
        else:
            assert isinstance(session, EngineSession)
            first, amend = (
                repeat.retraining.prepare(session.engine, progress) if repeat.retraining else ([], None)
            )
            others = [Amplification(task, options, repeat.test_seed, retriever) for task in repeat.others]
            experiment = Amplification(repeat.task, options, repeat.test_seed, retriever, first)
            results = experiment.run(session, others).results
            results = amend(results) if amend else results
        results.save(out)
    return results


def _comparison(repeat: Repeat, options: CompareOptions, rewrites_file: Path) -> Comparison:
    """The original's rewrites go to a file of the repeat's own, since a run may add to the file that it is given."""
    if repeat.rewrites:
        if not rewrites_file.exists():  # a stopped repeat has written it
            write_outputs({rewrites_file: [file_content(repeat.rewrites)]})
        options = replace(options, rewrites=rewrites_file)
    comparison, inputs = Comparison(repeat.task, options, repeat.retriever), repeat.original.record.inputs
    comparison.rewriter = inputs.rewriter if inputs else None
    return comparison


@dataclass(frozen=True)
class _RecordedRuns(ModelRuns):
    contrasted: dict[Amplification, list[Amplification]] = field(default_factory=dict)

    def counterparts(self, run: Amplification) -> list[Amplification]:
        return self.contrasted[run]


class RepeatedStudy:
    """The plan of a study that is repeated. It has the runs that the original made, each from its own record."""

    rewriter: LocalSource | RemoteModel | None = None

    def __init__(self, record: StudyResults, repeats: Sequence[Repeat], out: Path) -> None:
        self.record, self.paper, self.out = record, record.paper, out
        self.tasks = {repeat.task.name: repeat.task for repeat in repeats}
        self.encoders = {repeat.original.record.kind: repeat.retriever.encoder for repeat in repeats}
        self._amplification = cache(lambda name, *arguments: Amplification(self.tasks[name], *arguments))
        names = dict.fromkeys(repeat.original.model for repeat in repeats)
        self.models = [self._model_runs([x for x in repeats if x.original.model == name]) for name in names]

    def _model_runs(self, repeats: Sequence[Repeat]) -> ModelRuns:
        planned = _RecordedRuns(repeats[0].original.model, repeats[0].source, {})
        for repeat in repeats:
            name, options = repeat.task.name, repeat.options
            runs = planned.runs.get(name, Runs([], None))
            if isinstance(options, AmplifyOptions):
                arguments = options, repeat.test_seed, repeat.retriever
                run = self._amplification(name, *arguments)
                planned.contrasted[run] = [self._amplification(x.name, *arguments) for x in repeat.others]
                planned.runs[name] = replace(runs, amplify=[*runs.amplify, run])
            else:
                file = self.out / "rewrites" / f"{repeat.original.folder.name}.yaml"
                planned.runs[name] = replace(runs, decompose=_comparison(repeat, options, file))
        return planned

    @property
    def sources(self) -> list[LocalSource | RemoteModel]:
        return [planned.source for planned in self.models]

    def describe(self) -> OfAStudy:
        record = self.record
        return OfAStudy(
            **stamp(RUN_LIBRARIES),
            kind="study",
            name=record.name,
            about=record.about,
            config=self._config(),
            skipped=record.skipped,
            notes=record.as_json()["notes"],
        )

    def _config(self) -> dict[str, Any]:
        """Return the original's settings, with the tasks, the models and the encoder as they were found now."""
        config, sources = deepcopy(self.record.config), {x.name: x.source for x in self.models}
        config["tasks"] = [
            {"task": task.source.task, "name": name} | task.source.options if task.source else {"name": name}
            for name, task in self.tasks.items()
        ]
        rewriter = (config.get("decompose") or {}).get("rewriter")
        for entry in [*config["models"], *filter(None, [rewriter])]:  # releases before 0.9 saved credentials
            entry["extra_body"] = without_credentials(entry.get("extra_body"))
        for entry in config["models"]:
            source = sources.get(entry.get("name") or model_label(entry["model"], entry.get("revision")))
            if isinstance(source, LocalSource):
                entry |= {
                    "model": source.checkpoint.name,
                    "revision": source.checkpoint.revision,
                    "backend": source.backend,
                }
            elif source:
                entry |= {"model": source.name, "api_key_env": source.api_key_env}
            entry |= recorded_keys(source) if source else {}
        for experiment, encoder in self.encoders.items():
            config[experiment]["encoder"] = encoder
        return config
