"""The run that is to be repeated, and its options. Its folder is only ever read."""

from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from icl_engine.choices import DEMOS, ORIGINAL
from icl_engine.errors import StorageError
from icl_engine.experiments.compare.own_options import FLIPPED
from icl_engine.experiments.compare.rewrites import Entry, read_rewrites
from icl_engine.experiments.rerun.call import LackingError, RerunCall
from icl_engine.methods.catalog import METHODS
from icl_engine.methods.options import AmplifyOptions, CompareOptions
from icl_engine.options import AUTO, listed, options_of
from icl_engine.results.folder import mask_file, read_recipe, read_responses, read_results
from icl_engine.results.recipe import Recipe
from icl_engine.results.responses import Response
from icl_engine.results.run import RunResults
from icl_engine.results.study import ListedRun, StudyResults

REWRITES = "rewrites.yaml"
_NO_OPTIONS = ("model", "task", "model_identity", "others")  # among the keys of a run's config


@dataclass(frozen=True)
class Study:
    folder: Path
    record: StudyResults


@dataclass(frozen=True, eq=False)
class Original:
    folder: Path
    record: RunResults
    study: Study | None = None  # whose folder holds this one
    entry: ListedRun | None = None  # the run's line in that study, if the whole study is repeated

    @cached_property
    def recipe(self) -> Recipe | None:
        return read_recipe(self.folder)

    def responses(self) -> list[Response]:
        return read_responses(self.folder, self.record)

    @property
    def model(self) -> str:
        """The name by which a flag refers to the run's model."""
        return self.entry.model if self.entry else self.record.model

    @property
    def identity(self) -> dict[str, Any]:
        return self.record.config.get("model_identity", {})

    @property
    def others(self) -> list[str]:
        """The tasks that the run's method contrasted its own with."""
        return self.record.config.get("others", [])

    @property
    def test_seed(self) -> int:
        if self.record.inputs:
            return self.record.inputs.test_seed
        return (self.study.record if self.study else self.record).config.get("seed", 0)

    @property
    def declared(self) -> list[str]:
        """The options that this release has for the run's experiment."""
        return list(options_of(AmplifyOptions if self.record.is_amplify else CompareOptions))

    @property
    def unknown_options(self) -> list[str]:
        return [name for name in self.record.config if name not in (*self.declared, *_NO_OPTIONS)]

    @property
    def own_functions(self) -> list[str]:
        """The names of the caller's own method or choices of demonstrations, which no record can hold."""
        if self.record.is_amplify:
            return [name for name in [self.record.config.get("method", "")] if name not in METHODS]
        return [name for name in self.record.config.get("demos", ()) if name not in DEMOS]

    def options(self, call: RerunCall) -> dict[str, Any]:
        """Return every declared option that `config` has. Those that it holds in another form are turned back."""
        record, own = self.record, self.own_functions
        values = {name: record.config[name] for name in self.declared if name in record.config}
        keyword = "method" if record.is_amplify else "demos"
        given = getattr(call, keyword)
        functions = [] if given is None else given if isinstance(given, list) else [given]
        if len(functions) < len(own):
            raise LackingError(
                f"{', '.join(map(repr, own))} was given in Python, and no record or flag can hold it: "
                f"call icl_engine.rerun(RUN, DIR, {keyword}=...) with it"
            )
        supplied = dict(zip(own, functions, strict=False))
        if record.is_amplify:
            values |= {"method": functions[0]} if supplied else {}
            return values | ({"train": AUTO} if record.train_is_auto else {})
        if templates := values.get("template"):
            values["template"] = {name: text or ORIGINAL for name, text in templates.items()}
        if words := values.get("label_words"):
            values["label_words"] = [name if name in (ORIGINAL, FLIPPED) else x for name, x in words.items()]
        if masks := values.get("masks"):
            values["masks"] = {name: self.folder / mask_file(name) for name in masks}
        if record.placement_trial:  # the trial chose the recorded placement, and is run again
            values["placement"] = None
        if supplied:
            values["demos"] = [supplied.get(name, name) for name in values["demos"]]
        return values | {"rewrites": None}

    def rewrites(self, call: RerunCall) -> list[Entry]:
        """Return the restyled answers that the run showed. They are an input, since a user may edit them."""
        if listed(self.record.config.get("styles", ORIGINAL)) == (ORIGINAL,):
            return []
        if self.record.inputs and self.recipe and not call.rewrites:
            return [
                Entry(style=x.style, original=x.original, rewrite=x.rewrite) for x in self.recipe.rewrites
            ]
        usual = (self.study.folder if self.study else self.folder) / REWRITES
        path = Path(call.rewrites or self.record.config.get("rewrites") or usual).expanduser()
        if not path.is_file():
            raise LackingError(f"the run's rewrites are not in {path}: give their file with --rewrites")
        # Of several entries for one answer the last counts, which is to be that of the run's own model.
        return sorted(read_rewrites(path), key=lambda entry: entry.model == self.record.model_label)


def originals_in(folder: Path) -> tuple[list[Original], Study | None]:
    """Read a run, or all the runs of a study. The study is returned too if `folder` is its own."""
    record = read_results(folder)
    if isinstance(record, RunResults):
        return [Original(folder, record, _study_around(folder))], None
    if not record.runs:
        raise StorageError(f"the study in {folder} has no runs to repeat")
    study, originals = Study(folder, record), []
    for entry in record.runs:
        if not isinstance(run := read_results(folder / entry.folder), RunResults):
            raise StorageError(f"{folder / entry.folder} is listed as a run of the study, and holds none")
        originals.append(Original(folder / entry.folder, run, study, entry))
    return originals, study


def _study_around(folder: Path) -> Study | None:
    around = folder.parent.parent
    with suppress(StorageError):
        record = read_results(around)
        if isinstance(record, StudyResults) and any(around / x.folder == folder for x in record.runs):
            return Study(around, record)
    return None
