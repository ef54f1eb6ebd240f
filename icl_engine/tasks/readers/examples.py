"""Turning the rows of a task's data into its examples."""

from collections.abc import Collection, Iterator, Mapping, Sequence

from icl_engine.errors import TaskError
from icl_engine.tasks.answers import same_number
from icl_engine.tasks.readers.cells import as_named, cell_text
from icl_engine.tasks.readers.label_sets import label_sets
from icl_engine.tasks.task import Example
from icl_engine.tasks.task_file import TaskFile
from icl_engine.tasks.text import ErrorCell, Row


def make_examples(rows: Sequence[Row], spec: TaskFile, blank_inputs: bool) -> Iterator[Example]:
    words = {word: word for word in spec.labels}
    words |= {value: word for word, label in spec.labels.items() for value in label.values}
    groups = {group for members in spec.categories.values() for group in members}
    named = {*words, *spec.skip}
    (answer_columns,) = spec.answer.values()
    sets = label_sets(rows, answer_columns, list(spec.labels), named) if spec.kind == "multi-label" else None
    for row in rows:
        group = _joined(row, [spec.group]) if spec.group else ""
        if groups and group not in groups:
            raise TaskError(f"{row.place}: the group {group!r} is in none of the task's categories")
        pairs: tuple[tuple[str, str], ...] = ()
        if spec.kind == "spans":
            pairs = _pairs(row, answer_columns[0], words, spec.skip)
            answers = [_show_pairs(pairs, spec)]
        else:
            given = next(sets) if sets else _answers(row, answer_columns, named)
            answers = [
                x
                for x in given
                if x not in spec.skip and (x in words or same_number(x, named) not in spec.skip)
            ]
            if not answers and (given or not sets):
                continue
            if not all(answers):
                raise TaskError(f"{row.place}: the answer in {answer_columns[0]!r} is empty{_error_in(row)}")
            answers = [_label(row, answer, words) for answer in answers] if words else answers
        if not blank_inputs and not has_input(row, spec.input):
            raise TaskError(f"{row.place}: the row has an answer, but its input is empty{_error_in(row)}")
        text = input_text(row, spec.input)
        yield Example(text, tuple(dict.fromkeys(answers)), group, pairs, row.place)


def _joined(row: Row, columns: Sequence[str]) -> str:
    return " ".join(filter(None, (cell_text(row.place, column, row.cells[column]) for column in columns)))


def has_input(row: Row, fields: Mapping[str, Sequence[str]]) -> bool:
    return any(_joined(row, columns) for columns in fields.values())


def input_text(row: Row, fields: Mapping[str, Sequence[str]]) -> str:
    texts = {name: _joined(row, columns) for name, columns in fields.items()}
    if len(texts) == 1:
        return next(iter(texts.values()))
    return "\n".join(f"{name}: {text}".rstrip() for name, text in texts.items())


def _error_in(row: Row) -> str:
    error = next((cell for cell in row.cells.values() if isinstance(cell, ErrorCell)), None)
    return f" (the row holds the spreadsheet error {error})" if error else ""


def _answers(row: Row, columns: Sequence[str], named: Collection[str]) -> list[str]:
    """A cell that holds a list gives several accepted answers. `named` are the values that the task file names."""
    if len(columns) > 1:
        return [_joined(row, columns)]
    cell = as_named(row.cells[columns[0]], named)
    if isinstance(cell, list):
        return list(filter(None, (cell_text(row.place, columns[0], each) for each in cell))) or [""]
    if isinstance(cell, ErrorCell) and cell in named:
        return [str(cell)]
    return [cell_text(row.place, columns[0], cell)]


def _label(row: Row, value: str, words: Mapping[str, str]) -> str:
    if (known := value if value in words else same_number(value, words)) is None:
        raise TaskError(f"{row.place}: {value!r} is none of the task's labels: {', '.join(map(repr, words))}")
    return words[known]


def _pairs(
    row: Row, column: str, words: Mapping[str, str], skip: Sequence[str]
) -> tuple[tuple[str, str], ...]:
    cell = row.cells[column]
    if not isinstance(cell, list) or not all(isinstance(x, list | tuple) and len(x) == 2 for x in cell):
        raise TaskError(f"{row.place}: {column!r} must hold a list of [span, label] pairs")
    pairs = [
        (cell_text(row.place, column, span), cell_text(row.place, column, value)) for span, value in cell
    ]
    return tuple(
        dict.fromkeys((span, _label(row, value, words)) for span, value in pairs if value not in skip)
    )


def _show_pairs(pairs: Sequence[tuple[str, str]], spec: TaskFile) -> str:
    """Write the gold pairs as a demonstration shows them."""
    if spec.layout == "by-span":
        return "\n".join(f"Aspect Term: {span}, Sentiment: {label}" for span, label in pairs) or "None"
    spans = {word: ", ".join(span for span, label in pairs if label == word) for word in spec.labels}
    return "\n".join(f"{word[:1].upper()}{word[1:]}: {listed or 'None'}" for word, listed in spans.items())
