"""What an experiment hands its caller."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from icl_engine.errors import ArgumentError
from icl_engine.evaluation.recipes import patches_in
from icl_engine.execution.session import Patching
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
from icl_engine.results.responses import Response
from icl_engine.results.run import RunResults
from icl_engine.results.study import StudyResults
from icl_engine.runtime.interventions.mask import Mask

if TYPE_CHECKING:
    import pandas

    from icl_engine.execution.opening import Model
    from icl_engine.predict.choosing import Chosen
    from icl_engine.predict.predictor import Prediction, Predictor
    from icl_engine.report.study_page import Study
    from icl_engine.tasks.parts import Part
    from icl_engine.tasks.prompts import Messages


@dataclass(frozen=True, repr=False)
class Results:
    """The results of a run or a study, from `amplify`, `compare` or `load_run`.

    `data` is what results.json holds, and its keys are attributes too, as in `results.accuracy`. `masks` holds the
    mask of each category ("" where there are none), or each mask that `compare` was given, by name.
    """

    record: AnyResults
    response_records: Sequence[Response] = ()
    masks: Mapping[str, Mask] = field(default_factory=dict)
    recipe: Recipe | None = None

    @property
    def run(self) -> RunResults:
        """The typed results, which must be those of one run."""
        if isinstance(self.record, StudyResults):
            raise ArgumentError("this is a study: name one of the run folders inside it")
        return self.record

    @cached_property
    def data(self) -> dict[str, Any]:
        """The content of results.json."""
        return self.record.as_json()

    @cached_property
    def responses(self) -> list[dict[str, Any]]:
        """The lines of responses.jsonl."""
        return [response.as_json() for response in self.response_records]

    @property
    def mask(self) -> Mask | None:
        """The mask that `amplify` found, on a task with no categories."""
        return self.masks.get("")

    @cached_property
    def patches(self) -> dict[str, Patching]:
        """The patch that a vector method found, by category. `i2cl` finds a tuple of them, which apply together."""
        return patches_in(self.recipe)

    @property
    def patch(self) -> Patching | None:
        """What `patches` holds, on a task with no categories."""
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
        """The predictors made so far, kept so that a model loads once, however often it is asked."""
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
        confidence: bool = True,
        groups: Iterable[str] | None = None,
        model: "Model | None" = None,
        progress: bool = False,
    ) -> "list[Prediction]":
        """Answer new texts, as `icl-engine predict` does.

        Args:
            texts: The texts. An empty one gets no prediction.
            condition: A row of the run's table; by default the best, after `amplify` on held-out training rows.
            min_confidence: Leave the label out where the confidence is lower than this.
            confidence: False gives no confidence, and so skips any calibration that it would need.
            groups: The group of each text, on a task with groups.
            model: An engine or a `RemoteModel` to use, or the place where the run's model is now.
            progress: Show progress bars.
        """
        from icl_engine.predict.texts import predictions_of, queries_of

        predictor = self._predictor(condition, model)
        return predictions_of(
            predictor, queries_of(predictor.chosen, texts, groups), min_confidence, confidence, progress
        )

    def probabilities(
        self,
        texts: Iterable[str | None],
        condition: str | None = None,
        *,
        confidence: bool = True,
        groups: Iterable[str] | None = None,
        model: "Model | None" = None,
        progress: bool = False,
    ) -> "pandas.DataFrame":
        """Return a table with a row for each text, and each label's probability in a column.

        The highest is that of the label which `predict` gives, and equals its confidence unless that is below
        an even share. With `confidence=False`
        the probabilities are the condition's own, and not calibrated. A text with no prediction has NaN, and a
        pandas Series of texts keeps its index. The other arguments are those of `predict`.
        """
        import pandas

        from icl_engine.predict.texts import probabilities_of, queries_of

        predictor = self._predictor(condition, model)
        table = probabilities_of(predictor, queries_of(predictor.chosen, texts, groups), confidence, progress)
        return table.set_axis(texts.index) if isinstance(texts, pandas.Series) else table

    def prompt(
        self, text: str, condition: str | None = None, *, group: str | None = None
    ) -> "Messages | str":
        """Return exactly what the model is given for `text`: chat messages, or a string under the placement `plain`.

        `condition` and the text's `group` are as in `predict`, but after `amplify` the default is `amplified`.
        """
        chosen = self._predictor(or_the_mask(self, condition), None).chosen
        return chosen.prompt(text, group)

    def positions(
        self, text: str, part: "Part", condition: str | None = None, *, group: str | None = None
    ) -> list[int]:
        """Return where a part of `prompt(text)` lies among its tokens, in ascending order and counted from 0.

        A token belongs to the part if it overlaps the part's text. Field names, separators, the chat template's
        own text and white space around a text belong to no part. The model's weights are not loaded.

        Args:
            text: The new text.
            part: "instruction", the demonstrations' "inputs" or "labels", or "query". One that the prompt lacks
                has no positions.
            condition: A row of the run's table, as in `prompt`.
            group: The text's group, on a task with groups.
        """
        from icl_engine.predict.positions import positions_of

        return positions_of(self._predictor(or_the_mask(self, condition), None), text, part, group)

    def to_pandas(self, each_run: bool = False) -> "pandas.DataFrame":
        """Return a table with a row for each condition, or with `each_run` for each of its seeds and orders."""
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


def or_the_mask(run: Results, condition: str | None) -> str | None:
    """Return the `condition`, or without one the row of the mask that the run found."""
    return "amplified" if condition is None and run.run.is_amplify else condition


def chosen_of(run: Results, condition: str | None) -> "Chosen":
    from icl_engine.predict.choosing import choose

    return choose(run.run, run.recipe, run.response_records, run.masks, condition)


def load_run(folder: PathLike) -> Results:
    """Load the results in `folder`, which `amplify`, `compare` or a study wrote."""
    path = Path(folder).expanduser()
    record = read_results(path)
    if isinstance(record, StudyResults):
        return Results(record)
    masks = {name: Mask.load(path / mask_file(name)) for name in record.mask_names}
    return Results(record, read_responses(path, record), masks, read_recipe(path))
