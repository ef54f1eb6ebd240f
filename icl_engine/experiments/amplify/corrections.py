"""Reading a table in which people have corrected a run's predictions, as rows of that run's task."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from icl_engine.errors import TaskError
from icl_engine.evaluation import notes
from icl_engine.predict.choosing import Chosen
from icl_engine.predict.tables import PREDICTION, input_fields
from icl_engine.scoring.parsing.matching import normalise
from icl_engine.tasks.answers import labels_in, same_number
from icl_engine.tasks.readers.columns import is_blank, listing, select_columns, spelling
from icl_engine.tasks.readers.examples import make_examples
from icl_engine.tasks.readers.tables import Table, filled_lines, read_table
from icl_engine.tasks.table_writing import as_before_writing
from icl_engine.tasks.task import Example, Task
from icl_engine.tasks.task_file import Files, TaskFile


class Answered(NamedTuple):
    """The rows of a table that have an answer."""

    rows: list[Example]
    new_labels: tuple[str, ...]
    columns: Sequence[str]  # that held the answers
    unanswered: int  # the rows that were left out


@dataclass(frozen=True)
class CorrectedTable:
    table: Table
    files: Files
    inputs: Sequence[str] = ()  # by default the run's columns
    answer: str | None = None  # by default the run's column, or else that of the predictions

    def read(self, chosen: Chosen) -> Answered:
        task, fields = chosen.task, input_fields(chosen, self.inputs)
        inputs = [column for columns in fields.values() for column in columns]
        filled_columns = self._filled_columns(inputs)
        answers = self._answer_columns(task, filled_columns)
        wanted = [*inputs, *answers]
        rows = [select_columns(*row, wanted) for row in read_table(self.table, self.files, wanted)]
        rows = [
            row._replace(cells={name: as_before_writing(x) for name, x in row.cells.items()}) for row in rows
        ]
        # In a table of a user's own sets, an empty cell is the empty set. Beside predictions, it is a row not checked.
        takes_blanks = task.scorer.answers_are_sets and (PREDICTION not in filled_columns or len(answers) > 1)
        filled = [row for row in rows if takes_blanks or not is_blank(row.cells[answers[0]])]
        if not filled:
            raise TaskError(f"no row of {self.table} has an answer in {listing(answers)}")
        spec = {
            "files": self.files,
            "kind": task.kind,
            "input": fields,
            "answer": {task.answer_name: answers},
        }
        examples = list(make_examples(filled, TaskFile.model_validate(spec), blank_inputs=False))
        examples = [replace(chosen.query(x.text, None, x.place), answers=x.answers) for x in examples]
        if not task.scorer.classifies:
            return Answered(examples, (), answers, len(rows) - len(filled))
        known = _known_labels(task, {answer for each in examples for answer in each.answers})
        new = labels_in([replace(x, answers=tuple(y for y in x.answers if y not in known)) for x in examples])
        if len(new) > 1 and not known:
            raise TaskError(
                f"{self.table} has none of the run's labels in {listing(answers)}: they are {listing(task.labels)}"
            )
        examples = [replace(x, answers=tuple(known.get(y, y) for y in x.answers)) for x in examples]
        return Answered(examples, new, answers, len(rows) - len(filled))

    def _filled_columns(self, inputs: Sequence[str]) -> set[str]:
        """Return the `spelling` of each column that is not wholly blank."""
        lines = filled_lines(self.table, self.files, inputs)
        return {
            spelling(name)
            for x in lines
            for name, cell in zip(x.names, x.cells, strict=True)
            if not is_blank(cell)
        }

    def _answer_columns(self, task: Task, filled: Collection[str]) -> Sequence[str]:
        if self.answer:
            return (
                [x.strip() for x in self.answer.split(",")] if task.scorer.answers_are_sets else [self.answer]
            )
        own = task.answer_columns or [task.answer_name]
        if not any(spelling(name) in filled for name in own):
            if PREDICTION in filled:
                return [PREDICTION]
            raise TaskError(
                f"{self.table} has no answers in a column {listing(own)} or {PREDICTION!r}: "
                "name the one that has them with --answer"
            )
        if PREDICTION in filled and PREDICTION not in own:
            advice = f"If you corrected the predictions themselves, give --answer {PREDICTION}."
            notes.warned(f"The answers are read from {listing(own)}. {advice}")
        return own


def _known_labels(task: Task, answers: Iterable[str]) -> Mapping[str, str]:
    """Map each answer that means one of the task's labels to that label, however it was typed."""
    meant = {
        normalise(word): label
        for label in task.labels
        for word in (label, *task.formats.get(label, ()), *task.synonyms.get(label, ()))
    }
    found = {x: meant.get(normalise(x)) or same_number(x, task.labels) for x in answers}
    return {answer: label for answer, label in found.items() if label}
