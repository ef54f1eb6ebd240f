"""The study file format: tasks by models by conditions, and the figures that a paper gives for them."""

from collections.abc import Mapping
from itertools import product
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, FiniteFloat, JsonValue, StrictInt, model_validator

from icl_engine.arguments import check_choice, suggestion
from icl_engine.choices import BACKENDS
from icl_engine.errors import ArgumentError, TaskError
from icl_engine.execution.remote.model import NO_REMOTE_TEMPLATE, RemoteModel
from icl_engine.experiments.compare.own_options import mask_sources, templates_of
from icl_engine.experiments.study.keys import Several, with_keys_of
from icl_engine.methods.catalog import METHOD_OPTIONS, methods_taking
from icl_engine.methods.options import AmplifyOptions, CompareOptions
from icl_engine.options import options_of
from icl_engine.results.study import Measure
from icl_engine.tasks.documents import Section, read_document
from icl_engine.tasks.task_file import Text, Word, Words
from icl_engine.tokenizer.template_options import checked_options

BUILTIN_FOLDER = Path(__file__).with_name("builtin")
_REMOTE_KEYS = set(options_of(RemoteModel))


def _short_for(key: str) -> BeforeValidator:
    return BeforeValidator(lambda value: {key: value} if isinstance(value, str) else value)


class TaskEntry(Section):
    task: Word
    name: Word | None = None
    input: Words = ()
    answer: Word | None = None
    instruction: Text | None = None
    encoding: str = "utf-8"
    sheet: Word | None = None
    test_file: Word | None = None
    test_sheet: Word | None = None
    kind: Word | None = None
    delimiter: str | None = None


@with_keys_of(RemoteModel, optional=_REMOTE_KEYS)
class ModelEntry(Section):
    model: Word
    name: Word | None = None
    placement: Word | None = None
    backend: Word | None = None  # in place of the study's
    template_options: dict[str, JsonValue] | None = None
    without: Words = ()  # tasks
    retired: bool = False  # it runs only where the command line names it

    @property
    def label(self) -> str:
        return self.name or self.model

    def remote(self) -> RemoteModel | None:
        options = {key: value for key, value in self if key in _REMOTE_KEYS and value is not None}
        if options and "api_base" not in options:
            raise ArgumentError(f"{next(iter(options))} needs api_base, the address of the server")
        if options and self.template_options:
            raise ArgumentError(NO_REMOTE_TEMPLATE)
        if options and self.backend:
            raise ArgumentError("a remote model has no backend to choose")
        return RemoteModel(self.model, **options) if options else None

    @model_validator(mode="after")
    def _check(self) -> Self:
        self.remote()
        checked_options(self.template_options)
        check_choice("backend", self.backend or "auto", BACKENDS)
        CompareOptions(placement=self.placement)
        return self


@with_keys_of(AmplifyOptions, optional=("seed", *METHOD_OPTIONS))
class Amplify(Section):
    def options(self, seed: int) -> list[AmplifyOptions]:
        """One for each run. An option that not every method takes goes to those that do."""
        common = dict(self)
        shots, seeds, methods = common.pop("shots"), common.pop("seeds") or [seed], common.pop("methods")
        keys = type(self).model_fields
        given = {key: value for key in METHOD_OPTIONS if (value := common.pop(key)) != keys[key].default}
        runs = [
            AmplifyOptions(
                method=method,
                shots=each_shots,
                seed=each_seed,
                **common,
                **{key: value for key, value in given.items() if method in methods_taking(key)},
            )
            for each_shots, each_seed, method in product(shots, seeds, methods)
        ]
        for key in given:
            if not set(takers := methods_taking(key)) & set(methods):
                raise ArgumentError(f"none of the methods takes {key}; it is for {', '.join(takers)}")
        return runs

    @model_validator(mode="after")
    def _check(self) -> Self:
        self.options(0)
        return self


@with_keys_of(CompareOptions, without=["seed"])
class Decompose(Section):
    rewriter: Annotated[ModelEntry, _short_for("model")] | None = None

    def options(self, seed: int) -> CompareOptions:
        return CompareOptions(**{key: value for key, value in self if key != "rewriter"}, seed=seed)

    @model_validator(mode="after")
    def _check(self) -> Self:
        options = self.options(0)
        templates_of(options.template)
        mask_sources(options.masks)
        return self


class PaperTable(Section):
    source: Word
    measure: Measure
    columns: Words  # tasks, and "mean" or "total" for the figure over them
    percent: dict[Word, dict[Word, Several[FiniteFloat | None]]]  # by model and condition

    @model_validator(mode="after")
    def _check(self) -> Self:
        for model, rows in self.percent.items():
            for condition, values in rows.items():
                if len(values) != len(self.columns):
                    raise ValueError(
                        f"{condition} of {model} has {len(values)} figures for {len(self.columns)} columns"
                    )
        return self


class Paper(Section):
    title: Word
    note: Text = ""
    tables: tuple[PaperTable, ...] = ()


class StudyFile(Section):
    version: int = Field(default=1, ge=1, le=1)
    name: Word | None = None
    about: Text = ""
    seed: StrictInt = Field(default=0, ge=0)
    backend: Word = "auto"
    tasks: Several[Annotated[TaskEntry, _short_for("task")]]
    models: Several[Annotated[ModelEntry, _short_for("model")]]
    amplify: Amplify | None = None
    decompose: Decompose | None = None
    paper: Paper | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not (self.amplify or self.decompose):
            raise ValueError("a study needs `amplify` or `decompose`; `decompose: {}` takes the defaults")
        check_choice("backend", self.backend, BACKENDS)
        return self

    def changed(self, models: list[ModelEntry], seed: int | None, options: Mapping[str, Any]) -> Self:
        """With the command line's choices. A model that the study has keeps what the study says of it."""
        changes: dict[str, Any] = {} if seed is None else {"seed": seed}
        if models:
            own = {name: entry for entry in self.models for name in (entry.model, entry.label)}
            changes["models"] = tuple(
                own.get(entry.model, entry).model_copy(
                    update=entry.model_dump(exclude={"model"}, exclude_unset=True) | {"retired": False}
                )
                for entry in models
            )
        taken: set[str] = set()
        for name in ("amplify", "decompose"):
            if section := getattr(self, name):
                update = {key: value for key, value in options.items() if key in type(section).model_fields}
                taken |= set(update)
                if models and name == "decompose":
                    update["rewriter"] = None
                changes[name] = section.model_copy(update=update)
        for key in options.keys() - taken:
            raise ArgumentError(
                f"--{key.replace('_', '-')} is for an experiment that this study does not have"
            )
        return self.model_copy(update=changes)

    def with_backend(self, backend: str) -> Self:
        """With the command line's backend for every local model, the rewriter included."""
        unset = {"backend": None}
        changes: dict[str, Any] = {
            "backend": backend,
            "models": tuple(entry.model_copy(update=unset) for entry in self.models),
        }
        if (section := self.decompose) and section.rewriter:
            changes["decompose"] = section.model_copy(
                update={"rewriter": section.rewriter.model_copy(update=unset)}
            )
        return self.model_copy(update=changes)

    def with_template_options(self, options: Mapping[str, Any]) -> Self:
        """For each local model, over its own."""
        if all(entry.remote() for entry in self.models):
            raise ArgumentError(NO_REMOTE_TEMPLATE)
        given, models = checked_options(options), []
        for entry in self.models:
            merged = (entry.template_options or {}) | given
            models.append(entry if entry.remote() else entry.model_copy(update={"template_options": merged}))
        return self.model_copy(update={"models": tuple(models)})


def builtin_studies() -> dict[str, Path]:
    return {path.stem: path for path in sorted(BUILTIN_FOLDER.glob("*.yaml"))}


def read_study(name_or_file: str) -> StudyFile:
    """Paths in the result no longer depend on where the file lies."""
    builtin = builtin_studies()
    path = builtin.get(name_or_file) or Path(name_or_file).expanduser()
    if not path.is_file():
        if path.suffix or len(path.parts) > 1:
            raise TaskError(f"there is no file {path}")
        raise TaskError(
            f"{name_or_file!r} is neither a file nor a built-in study; {suggestion(name_or_file, builtin)}"
        )
    study = read_document(path, StudyFile)

    def beside(name: str) -> str:
        return str((path.parent / Path(name).expanduser()).resolve())

    def task(entry: TaskEntry) -> TaskEntry:
        test = {"test_file": beside(entry.test_file)} if entry.test_file else {}
        return (
            entry.model_copy(update={"task": beside(entry.task), **test})
            if Path(entry.task).suffix
            else entry
        )

    def folder(name: str) -> str:
        return beside(name) if name.startswith(".") or Path(beside(name)).is_dir() else name

    def placed(entry: ModelEntry) -> ModelEntry:
        model = entry.model if entry.remote() else folder(entry.model)
        return entry.model_copy(update={"model": model, "name": entry.label})

    changes: dict[str, Any] = {
        "name": study.name or path.stem,
        "models": tuple(map(placed, study.models)),
        "tasks": tuple(  # a built-in task's name has no suffix
            task(entry) for entry in study.tasks
        ),
    }
    if study.amplify:
        encoder = folder(study.amplify.options(study.seed)[0].encoder)
        changes["amplify"] = study.amplify.model_copy(update={"encoder": encoder})
    if section := study.decompose:
        options = section.options(study.seed)
        changes["decompose"] = section.model_copy(
            update={
                "encoder": folder(options.encoder),
                "rewrites": beside(str(options.rewrites)) if options.rewrites else None,
                "masks": {name: beside(str(path)) for name, path in mask_sources(options.masks).items()}
                or None,
                "rewriter": placed(section.rewriter) if section.rewriter else None,
            }
        )
    return study.model_copy(update=changes)
