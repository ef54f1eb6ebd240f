"""What an experiment hands its caller."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from icl_engine.evaluation.recipes import patches_in
from icl_engine.files import PathLike
from icl_engine.results.folder import (
    PAGE,
    AnyResults,
    mask_file,
    read_recipe,
    read_responses,
    read_results,
    write_run,
)
from icl_engine.results.recipe import Recipe
from icl_engine.results.run import Response
from icl_engine.results.study import StudyResults
from icl_engine.runtime.interventions.mask import Mask
from icl_engine.runtime.interventions.patches import Patch

if TYPE_CHECKING:
    import pandas

    from icl_engine.execution.opening import Model
    from icl_engine.predict.choosing import Chosen
    from icl_engine.predict.predictor import Prediction, Predictor
    from icl_engine.report.study_page import Study
    from icl_engine.tasks.prompts import Messages


@dataclass(frozen=True, repr=False)
class Results:
    """`data` is what results.json holds. Its keys are attributes too, as in `results.accuracy`."""

    record: AnyResults
    response_records: Sequence[Response] = ()
    masks: Mapping[str, Mask] = field(default_factory=dict)  # by category ("" for none), or by the name given
    recipe: Recipe | None = None

    @cached_property
    def data(self) -> dict[str, Any]:
        return self.record.as_json()

    @cached_property
    def responses(self) -> list[dict[str, Any]]:
        """What responses.jsonl holds."""
        return [response.as_json() for response in self.response_records]

    @property
    def mask(self) -> Mask | None:
        return self.masks.get("")

    @cached_property
    def patches(self) -> dict[str, Patch]:
        """What `task-vector` or `function-vector` found, by category."""
        return patches_in(self.recipe)

    @property
    def patch(self) -> Patch | None:
        return self.patches.get("")

    def __getitem__(self, key: str) -> Any:
        return self.data[key]

    def __getattr__(self, key: str) -> Any:
        if "record" not in vars(self) or key not in self.data:  # it has no record while it is unpickled
            raise AttributeError(key)
        return self.data[key]

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_predictors"}

    @cached_property
    def _predictors(self) -> "dict[tuple[str | None, Model | None], Predictor]":
        """So that a model loads once, however often it is asked."""
        return {}

    def _predictor(self, condition: str | None, model: "Model | None") -> "Predictor":
        from icl_engine.predict.predictor import Predictor

        if (condition, model) not in self._predictors:
            loaded = (x.loaded_model for (_, given), x in self._predictors.items() if given == model)
            self._predictors[condition, model] = Predictor(
                chosen_of(self, condition), next(filter(None, loaded), model)
            )
        return self._predictors[condition, model]

    def predict(
        self,
        texts: Iterable[str | None],
        condition: str | None = None,
        *,
        min_confidence: float = 0.0,
        groups: Iterable[str] | None = None,
        model: "Model | None" = None,
        progress: bool = False,
    ) -> "list[Prediction]":
        """What `icl-engine predict` gives each text. By default the condition is the mask, or the highest-scoring.

        `model` is an engine to use, or where the run's model is now. A task with groups needs each text's.
        """
        from icl_engine.predict.predictor import predict_texts

        return predict_texts(self._predictor(condition, model), texts, groups, min_confidence, progress)

    def prompt(
        self, text: str, condition: str | None = None, *, group: str | None = None
    ) -> "Messages | str":
        """Exactly what the model is given for a text: chat messages, or a string under the placement `plain`."""
        chosen = self._predictor(condition, None).chosen
        return chosen.prompts([chosen.query(text, group)])[0]

    def to_pandas(self, each_run: bool = False) -> "pandas.DataFrame":
        """One row for each condition. With `each_run`, one for each of its seeds and orders, with that run's score."""
        from icl_engine.report.frames import results_frame, runs_frame

        return runs_frame(self.record) if each_run else results_frame(self.record)

    def __repr__(self) -> str:
        from icl_engine.report.terminal import results_text

        return results_text(self.record)

    def _repr_html_(self) -> str:
        from icl_engine.report.frames import notebook_html

        return notebook_html(self.record)

    def save(self, folder: PathLike) -> None:
        """Write a run folder. The files of another run that is there move to `earlier/`."""
        save_run(self, Path(folder).expanduser())


def save_run(run: Results, folder: Path, study: "Study | None" = None) -> None:
    from icl_engine.report.page import write_report

    masks = {category: mask.to_bytes() for category, mask in run.masks.items()}
    write_run(folder, run.data, run.response_records, masks, run.recipe)
    write_report([folder], folder / PAGE, study=study)


def chosen_of(run: Results, condition: str | None) -> "Chosen":
    from icl_engine.predict.choosing import choose

    return choose(run.record, run.recipe, run.response_records, run.masks, condition)


def load_run(folder: PathLike) -> Results:
    """What `amplify` or `compare` returned, from the folder that it wrote. A study's folder opens too."""
    path = Path(folder).expanduser()
    record = read_results(path)
    if isinstance(record, StudyResults):
        return Results(record)
    masks = {name: Mask.load(path / mask_file(name)) for name in record.mask_names}
    return Results(record, read_responses(path, record), masks, read_recipe(path))
