"""Training again from a finished run, on a table in which people have corrected its predictions."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from icl_engine.arguments import suggestion
from icl_engine.errors import ArgumentError, KeywordError
from icl_engine.evaluation import notes
from icl_engine.evaluation.inputs import mask_digests
from icl_engine.execution.opening import Model, with_weights
from icl_engine.execution.ray.cluster import Cluster
from icl_engine.execution.store import key_of
from icl_engine.experiments.amplify.amplification import AmplifyCall, carry_out
from icl_engine.experiments.amplify.corrections import Answered, CorrectedTable
from icl_engine.experiments.results import Results, chosen_of, load_run
from icl_engine.files import PathLike
from icl_engine.methods.catalog import METHOD_OPTIONS, METHODS
from icl_engine.methods.options import AmplifyOptions
from icl_engine.options import AUTO, listed, options_of
from icl_engine.predict.choosing import Chosen
from icl_engine.predict.predictor import Predictor, engine_of
from icl_engine.predict.texts import predictions_of
from icl_engine.report.rescoring import MEAN_SCORE
from icl_engine.results.inputs import EarlierRun
from icl_engine.results.run import RunResults, VersusEarlier
from icl_engine.runtime.engine import Engine
from icl_engine.scoring.draws import Draws
from icl_engine.scoring.scorers.base import Judgement
from icl_engine.scoring.summary import gain_between
from icl_engine.tasks.loading import with_source
from icl_engine.tasks.readers.columns import listing
from icl_engine.tasks.readers.frames import Frame, frame_name, is_frame
from icl_engine.tasks.readers.tables import InMemory, table_file
from icl_engine.tasks.task import Example, Task, text_key, unseen_in_test
from icl_engine.tasks.task_file import Files, checked_delimiter


def amplify_from(
    run: Results | PathLike,
    table: "PathLike | Frame",
    *,
    model: Model | None = None,
    input: str | Sequence[str] | None = None,
    answer: str | None = None,
    instruction: str | None = None,
    encoding: str = "utf-8",
    sheet: str | None = None,
    delimiter: str | None = None,
    out: PathLike | None = None,
    progress: bool = False,
    ray: Cluster | str | None = None,
    **options: Any,
) -> Results:
    """Train again on a table of corrected predictions, as `icl-engine amplify TABLE --from RUN` does.

    The new run has the earlier one's settings and test rows, and its `versus_earlier` compares the two.

    Args:
        run: The results of `amplify`, or their folder.
        table: A table's file, a DataFrame or a `datasets.Dataset`. A row with no answer is left out.
        model: An engine, or the Hub id or folder of a model; by default the run's.
        input: The table's column of inputs, or several; by default the run's.
        answer: Its column of answers; by default the run's, or else `prediction`.
        instruction: The text that opens every prompt, in place of the run's.
        options: Any options of `amplify` but `test`, in place of the run's.

    The other arguments are those of `load_task` and of `amplify`.
    """
    earlier = earlier_run(run)
    settings = _settings(earlier.run, options)
    folder = None if isinstance(run, Results) else Path(run).expanduser().resolve()
    again = Retraining(earlier, folder, table, input, answer, instruction, encoding, sheet, delimiter)
    local = None if model is None else with_weights(model)
    engine = local if isinstance(local, Engine) else engine_of(again.chosen, local)
    call = AmplifyCall(engine, again.task, out=out, progress=progress, ray=ray, **settings)
    return carry_out(call, again.task, *again.prepare(engine, progress))


class Retraining:
    """The task that an earlier run and a table of corrections make. Making it needs no model."""

    def __init__(
        self,
        earlier: Results,
        folder: Path | None,
        table: "PathLike | Frame",
        input: str | Sequence[str] | None = None,
        answer: str | None = None,
        instruction: str | None = None,
        encoding: str = "utf-8",
        sheet: str | None = None,
        delimiter: str | None = None,
    ) -> None:
        """`folder` is that of the `earlier` run. The other arguments are those of `amplify_from`."""
        self.earlier, self.folder, self.chosen = earlier, folder, chosen_of(earlier, None)
        self.table = InMemory(frame_name(table), table) if is_frame(table) else table_file(table)
        files = Files(
            train=self.table.name,
            encoding=encoding,
            sheet=sheet or None,
            delimiter=checked_delimiter(delimiter),
        )
        self.answered = CorrectedTable(self.table, files, listed(input or ()), answer).read(self.chosen)
        given = {"input": input, "answer": answer, "instruction": instruction}
        given |= {"encoding": encoding, "sheet": sheet, "delimiter": delimiter}
        self.task = with_source(_task(earlier, self.chosen, self.answered, instruction), self.table, given)

    @property
    def record(self) -> EarlierRun:
        digest = key_of(self.chosen.recipe.as_json(), mask_digests(self.earlier.masks))
        return EarlierRun(folder=str(self.folder) if self.folder else None, digest=digest)

    def prepare(self, engine: Engine, progress: bool) -> tuple[list[Example], Callable[[Results], Results]]:
        """Return the rows to train on first, and a function that compares the new results with the earlier ones."""
        earlier, task = self.earlier, self.task
        learned = {text_key(row): row.answers for row in chosen_of(earlier, "amplified").condition.fitted}
        of_table = replace(task, train=task.train[: len(self.answered.rows)])
        corrected = _corrected(self.chosen, engine, of_table, learned, progress)

        def compared(results: Results) -> Results:
            run, name = results.run, self.folder.name if self.folder else "the earlier run"
            assert run.inputs
            added = {
                "versus_earlier": _versus(earlier, results, name, len(corrected)),
                "notes": [*run.notes, *_notes(self.table.name, self.answered, corrected, results)],
                "inputs": run.inputs.model_copy(update={"earlier": self.record}),
            }
            return replace(results, record=run.model_copy(update=added))

        return [*corrected, *(x for x in task.train if text_key(x) in learned)], compared


def earlier_run(run: Results | PathLike) -> Results:
    earlier = run if isinstance(run, Results) else load_run(run)
    if not earlier.run.is_amplify or not earlier.recipe:
        raise ArgumentError("only a run of amplify, from release 0.5 or later, can be trained again")
    if len(earlier.recipe.categories) > 1:
        raise ArgumentError(
            "the run has a mask for each group, and a table of predictions does not say which a row is in"
        )
    return earlier


def _settings(earlier: RunResults, given: Mapping[str, Any]) -> dict[str, Any]:
    """Return the earlier run's options, with the `given` ones in their place."""
    declared = options_of(AmplifyOptions)
    if unknown := next((name for name in given if name not in declared), None):
        raise KeywordError(f"amplify_from has no option {unknown!r}; {suggestion(unknown, declared)}")
    if "test" in given:
        raise ArgumentError("the test rows are those of the earlier run, so their number cannot be set")
    if earlier.method not in METHODS and "method" not in given:
        raise ArgumentError("a run does not store your own scores, so give `method` again")
    settings = {name: value for name, value in earlier.config.items() if name in declared}
    if "method" in given and not (isinstance(given["method"], str) and given["method"] == earlier.method):
        settings = {name: value for name, value in settings.items() if name not in METHOD_OPTIONS}
    return settings | {"test": None} | ({"train": AUTO} if earlier.train_is_auto else {}) | dict(given)


def _task(earlier: Results, chosen: Chosen, answered: Answered, instruction: str | None) -> Task:
    """Make the task that trains on the table's rows and then the run's own, and that tests on the run's test rows."""
    task, labels = chosen.task, (*chosen.task.labels, *answered.new_labels)
    if instruction is None:
        was_default = task.instruction == task.scorer.default_instruction(task.labels, task.answer_name)
        instruction = (
            task.scorer.default_instruction(labels, task.answer_name) if was_default else task.instruction
        )
    in_table = set(map(text_key, answered.rows))
    tested = (x for x in earlier.response_records if x.condition == "zero-shot")
    return replace(
        task,
        labels=labels,
        instruction=instruction.strip(),
        train=(*answered.rows, *(row for row in task.train if text_key(row) not in in_table)),
        test=tuple(Example(x.text, tuple(x.answers), x.group) for x in tested),
        max_new_tokens=earlier.run.max_new_tokens or task.max_new_tokens,
    )


def _corrected(
    chosen: Chosen, engine: Engine, table: Task, learned: Mapping[str, tuple[str, ...]], progress: bool
) -> list[Example]:
    """Find the `table`'s training rows whose answer is not the earlier run's: the one that it learned, or predicts.

    `learned` has the answers of that run's training rows, by their `text_key`.
    """
    rows = unseen_in_test(table)
    asked, identity = [x for x in rows if text_key(x) not in learned], chosen.record.config["model_identity"]
    is_same = engine.checkpoint.digest == identity["digest"] and (
        engine.tokenizer.template_options == identity.get("template_options", {})
    )
    predictions = predictions_of(Predictor(chosen, engine if is_same else None), asked, 0.0, False, progress)
    wrong = {
        row
        for row, (label, *_) in zip(asked, predictions, strict=True)
        if not table.scorer.judge(row, label or "", True).score
    }
    return [row for row in rows if row in wrong or learned.get(text_key(row), row.answers) != row.answers]


def _versus(earlier: Results, results: Results, name: str, corrected: int) -> VersusEarlier:
    def draws(run: Results) -> Draws:
        row = run.run.as_predicted(run.run.best_row)
        own = (
            x.read_as(row.reading).score or 0.0 for x in run.response_records if x.condition == row.condition
        )
        return Draws([[Judgement(score, (score,)) for score in own]])

    tested = [
        Example(x.text, tuple(x.answers)) for x in earlier.response_records if x.condition == "zero-shot"
    ]
    best, gain = earlier.run.best_row, gain_between(MEAN_SCORE, tested, draws(results), draws(earlier))
    accuracy = earlier.run.as_predicted(best).accuracy or 0.0
    return VersusEarlier(**dict(gain), run=name, row=best.name, accuracy=accuracy, corrected_rows=corrected)


def _notes(table: str, answered: Answered, corrected: Sequence[Example], results: Results) -> list[str]:
    assert results.recipe
    fitted = [results.recipe.rows[row].text for row in results.recipe.ways["amplified"].fitted]
    taken = len({row.text for row in corrected}.intersection(fitted))
    read = (
        f"Rows of {table} with an answer in {listing(answered.columns)}: {len(answered.rows):,}. "
        f"Corrected: {len(corrected):,}. Left out for having no answer: {answered.unanswered:,}."
    )
    crowded = (
        f"The {len(fitted):,} training rows have room for {taken:,} of the corrected ones. Raise --train."
    )
    return [
        read,
        *notes.warned(
            f"Labels that the earlier run did not have: {listing(answered.new_labels)}."
            if answered.new_labels
            else None,
            crowded if taken < len({row.text for row in corrected}) else None,
        ),
    ]
