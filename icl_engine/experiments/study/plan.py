"""A study's runs, checked before any model loads."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any, Protocol

from icl_engine.arguments import suggestion
from icl_engine.errors import TaskError
from icl_engine.execution.opening import with_weights
from icl_engine.execution.remote.model import RemoteModel
from icl_engine.experiments.amplify.amplification import Amplification
from icl_engine.experiments.compare.comparison import Comparison
from icl_engine.experiments.study.averages import paper_record
from icl_engine.experiments.study.file import ModelEntry, StudyFile
from icl_engine.files import PathLike
from icl_engine.model.checkpoint.checkpoint import Checkpoint
from icl_engine.results.run import RUN_LIBRARIES, stamp
from icl_engine.results.study import OfAStudy, PaperRecord, Skipped
from icl_engine.runtime.engine import Engine
from icl_engine.tasks.demonstrations.retrieval import Retriever
from icl_engine.tasks.loading import builtin_names, load_task
from icl_engine.tasks.task import MissingDataError, Task
from icl_engine.tokenizer.template_options import TemplateOptions


@dataclass(frozen=True)
class LocalSource:
    checkpoint: Checkpoint
    template_options: TemplateOptions | None
    backend: str
    device: str | None = None  # this replaces the study's, as the next does
    dtype: str | None = None

    def engine(self, device: str, dtype: str) -> Engine:
        return Engine(
            self.checkpoint, self.device or device, self.dtype or dtype, self.backend, self.template_options
        )

    def tokenising_engine(self) -> Engine:
        """Return an engine for a process that computes nothing, as in a dry run or when Ray's workers compute."""
        return Engine(self.checkpoint, "cpu", template_options=self.template_options)


@dataclass(frozen=True)
class Runs:
    """The runs of one model on one task."""

    amplify: Sequence[Amplification]
    decompose: Comparison | None

    def __len__(self) -> int:
        return len(self.amplify) + (1 if self.decompose else 0)


@dataclass(frozen=True)
class ModelRuns:
    """One model, and the runs that it makes of each task."""

    name: str
    source: LocalSource | RemoteModel
    runs: dict[str, Runs]

    def counterparts(self, run: Amplification) -> list[Amplification]:
        """Return the runs with the same options on the other tasks."""
        every = (other for runs in self.runs.values() for other in runs.amplify)
        return [other for other in every if other.options == run.options and other is not run]


class Planned(Protocol):
    """What it takes to run a study. Its runs come from a study file, or from the records of an earlier study."""

    models: list[ModelRuns]
    rewriter: LocalSource | RemoteModel | None
    paper: PaperRecord | None

    @property
    def sources(self) -> list[LocalSource | RemoteModel]: ...

    def describe(self) -> OfAStudy: ...


class Plan:
    """A study's runs. Making a plan reads the tasks and the models' configs, and checks the options against them."""

    def __init__(
        self,
        study: StudyFile,
        data_dir: PathLike | None = None,
        only: Sequence[str] = (),
        device: str = "auto",
    ) -> None:
        """`only` names the tasks to keep, by default all. The encoder for retrieval computes on `device`."""
        self.notes = [
            f"{entry.label} is retired, and was left out. Name it with --model to run it."
            for entry in study.models
            if entry.retired
        ]
        models = (each for entry in study.models if not entry.retired for each in entry.each_revision())
        study = study.replaced(models=tuple(models))
        if not study.models:
            raise TaskError("every model of the study is retired: name one with --model")
        self.study, self.paper = study, paper_record(study.paper) if study.paper else None
        self.skipped: list[Skipped] = []
        _refuse_repeated_names("models", [entry.label for entry in study.models])
        self.tasks = self._load_tasks(data_dir, only)
        self._retriever = cache(lambda encoder: Retriever(encoder, device))
        self.amplifications = {name: self._amplifications(task) for name, task in self.tasks.items()}
        self.models = [self._model_runs(entry) for entry in study.models]
        rewriter = study.decompose.rewriter if study.decompose else None
        self.rewriter = _source(rewriter, study.backend) if rewriter else None

    def _load_tasks(self, data_dir: PathLike | None, only: Sequence[str]) -> dict[str, Task]:
        tasks, names = {}, []
        for entry in self.study.tasks:
            name = entry.name or (entry.task if entry.task in builtin_names() else None)
            if not (name and only and name not in only):  # a file's task has no name until it is read
                try:
                    keywords = entry.model_dump(exclude={"task", "name"})
                    task = load_task(entry.task, data_dir, seed=self.study.seed, **keywords)
                    name = name or task.name
                    if not only or name in only:
                        tasks[name] = replace(task, name=name)
                except MissingDataError as error:
                    name = name or Path(entry.task).stem
                    self.skipped.append(Skipped(task=name, reason=str(error)))
            names.append(str(name))
        _refuse_repeated_names("tasks", names)
        for name in (*only, *(name for entry in self.study.models for name in entry.without)):
            if name not in names:
                raise TaskError(f"the study has no task {name!r}; {suggestion(name, names)}")
        if not tasks:
            raise TaskError(f"no task of the study has its data: {self.skipped[0].reason}")
        return tasks

    def _amplifications(self, task: Task) -> list[Amplification]:
        if not (section := self.study.amplify):
            return []
        runs = section.options(self.study.seed)
        if len(counts := {each.training_rows(len(task.labels)) for each in runs}) > 1:
            # The methods' defaults differ, but they share their baselines and must have the same labels.
            runs = [replace(each, train=min(filter(None, counts))) for each in runs]
        # Every seed gets the same test rows, so that seeds can be averaged within each example.
        return [Amplification(task, each, self.study.seed, self._retriever(each.encoder)) for each in runs]

    def _model_runs(self, entry: ModelEntry) -> ModelRuns:
        source = _source(entry, self.study.backend)
        remote = source if isinstance(source, RemoteModel) else None
        if remote and not self.study.decompose:
            with_weights(remote)
        if remote and self.study.amplify:
            self.notes.append(f"{entry.label} is remote, and a mask needs weights: it has no amplify runs.")
        if left_out := [name for name in self.tasks if name in entry.without]:
            self.notes.append(f"The study leaves out {', '.join(left_out)} for {entry.label}.")
        runs = {
            name: Runs([] if remote else self.amplifications[name], self._comparison(task, entry, remote))
            for name, task in self.tasks.items()
            if name not in left_out
        }
        return ModelRuns(entry.label, source, runs)

    def _comparison(self, task: Task, entry: ModelEntry, remote: RemoteModel | None) -> Comparison | None:
        if not self.study.decompose:
            return None
        options = self.study.decompose.options(self.study.seed)
        options = replace(options, placement=entry.placement or options.placement)
        if remote and remote.is_openai:  # OpenAI's API has no top-k
            options = replace(options, top_k=0)
        return Comparison(task, options, self._retriever(options.encoder))

    @property
    def sources(self) -> list[LocalSource | RemoteModel]:
        """The source of each model, followed by that of the rewriter if there is one."""
        return [planned.source for planned in self.models] + ([self.rewriter] if self.rewriter else [])

    def describe(self) -> OfAStudy:
        study = self.study
        config = study.model_dump(mode="json", exclude={"name", "about", "paper"})
        rewriter = [config["decompose"]["rewriter"]] if self.rewriter else []
        for entry, source in zip(config["models"] + rewriter, self.sources, strict=True):
            entry |= recorded_keys(source)
        return OfAStudy(
            **stamp(RUN_LIBRARIES),
            kind="study",
            name=study.name,
            about=study.about,
            config=config,
            skipped=self.skipped,
            notes=self.notes,
        )


def recorded_keys(source: LocalSource | RemoteModel) -> dict[str, Any]:
    """Return the keys of a model's entry in a study's `config` that come from the model, and hold no credential."""
    if isinstance(source, LocalSource):
        return {"api_base": None, "commit": source.checkpoint.commit, "extra_body": None}
    return {"api_base": source.api_base, "commit": None, "extra_body": source.identity.get("extra_body")}


def _source(entry: ModelEntry, backend: str) -> LocalSource | RemoteModel:
    return entry.remote() or LocalSource(
        Checkpoint(entry.model, entry.revision), entry.template_options, entry.backend or backend
    )


def _refuse_repeated_names(what: str, names: Iterable[str]) -> None:
    for name, times in Counter(names).items():
        if times > 1:
            raise TaskError(f"the study has {times} {what} called {name!r}: give each a `name` of its own")
