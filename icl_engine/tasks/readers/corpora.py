"""Rows of the publishers' files that are more than a table: one reader for each format."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from icl_engine.errors import TaskError
from icl_engine.tasks.readers.tables import filled_lines, read_table
from icl_engine.tasks.task import MissingDataError
from icl_engine.tasks.task_file import Files
from icl_engine.tasks.text import Row, parse_json, read_bytes, read_text

_MMLU_COLUMNS = ("question", "A", "B", "C", "D", "answer")


def require(path: Path) -> Path:
    if not path.exists():
        raise MissingDataError(f"the task's data is missing: there is no {path}")
    return path


def tagged_cells(tokens: Sequence[str], tags: Sequence[str]) -> dict[str, Any]:
    """Return the cells of a sentence and its entities, given IOB1 or IOB2 tags."""
    entities: list[tuple[list[str], str]] = []
    previous = ""
    for token, tag in zip(tokens, tags, strict=True):
        prefix, _, kind = tag.partition("-")
        if kind and (prefix == "B" or kind != previous):
            entities.append(([token], kind))
        elif kind:
            words, _ = entities[-1]
            words.append(token)
        previous = kind
    return {"text": " ".join(tokens), "pairs": [(" ".join(words), kind) for words, kind in entities]}


def opinion_cells(text: str, opinions: Iterable[Mapping[str, str]]) -> dict[str, Any]:
    """Return the cells of a sentence and its aspect terms. An implicit target has no span, and is left out."""
    pairs = [(each.get("term") or each.get("target"), each.get("polarity")) for each in opinions]
    return {"text": text, "pairs": [pair for pair in pairs if pair[0] not in (None, "", "NULL")]}


def story_cells(sentences: Sequence[str]) -> dict[str, Any]:
    return {f"sentence{number}": sentence for number, sentence in enumerate(sentences, 1)}


def post_cells(cells: dict[str, Any]) -> dict[str, Any]:
    """Super-NaturalInstructions puts a field name before each post, and the prompt adds its own."""
    return {**cells, "input": str(cells.get("input", "")).removeprefix("Text:")}


def _lines(path: Path, files: Files) -> list[tuple[str, str]]:
    lines = read_text(path, files.encoding).removesuffix("\n").split("\n")
    return [(f"{path}, line {number}", line) for number, line in enumerate(lines, 1)]


def _superni(path: Path, files: Files) -> Iterator[Row]:
    content = parse_json(read_text(path, files.encoding), path)
    if not isinstance(content, dict) or not isinstance(content.get("Instances"), list):
        raise TaskError(
            f"{path} has no list of `Instances`, so it is no Super-NaturalInstructions task; "
            "a table in JSON is an array of objects, or JSON Lines with the suffix .jsonl"
        )
    for number, instance in enumerate(content["Instances"], 1):
        if not isinstance(instance, dict):
            raise TaskError(f"{path}, instance {number}: expected an object with `input` and `output`")
        yield Row(f"{path}, instance {number}", {**instance, "definition": content.get("Definition")})


def _reddit(path: Path, files: Files) -> Iterator[Row]:
    return (Row(place, post_cells(cells)) for place, cells in _superni(path, files))


def _conll(path: Path, files: Files) -> Iterator[Row]:
    for filled, block in groupby(_lines(path, files), key=lambda line: bool(line[1].strip())):
        lines = [(place, line.split()) for place, line in block if not line.startswith("-DOCSTART-")]
        if filled and lines:
            for place, parts in lines:
                if len(parts) < 2 or (parts[-1] != "O" and parts[-1][:2] not in ("B-", "I-")):
                    raise TaskError(f"{place}: expected a token first, and last a tag: O, B-TYPE or I-TYPE")
            tokens, tags = zip(*((parts[0], parts[-1]) for _, parts in lines), strict=True)
            yield Row(lines[0][0], tagged_cells(tokens, tags))


def _semeval(path: Path, files: Files) -> Iterator[Row]:
    try:
        root = ElementTree.fromstring(read_bytes(path))
    except ElementTree.ParseError as error:
        raise TaskError(f"{path} is not XML: {error}") from error
    for sentence in root.iter("sentence"):
        opinions = [each.attrib for each in sentence.iter() if each.tag in ("aspectTerm", "Opinion")]
        yield Row(
            f"{path}, sentence {sentence.get('id')}", opinion_cells(sentence.findtext("text", ""), opinions)
        )


def _mmlu(folder: Path, files: Files) -> Iterator[Row]:
    table = files.model_copy(update={"columns": _MMLU_COLUMNS, "delimiter": ","})
    for path in sorted(folder.glob("*.csv")):
        for place, names, cells in filled_lines(path, table, ()):
            # Some of the published choices are #NAME?, which is text here and no spreadsheet error.
            typed = dict(zip(names, map(str, cells), strict=True))
            yield Row(place, {**typed, "subject": path.stem.rpartition("_")[0]})


def _trec(path: Path, files: Files) -> Iterator[Row]:
    for place, line in _lines(path, files):
        if line.strip():
            label, _, question = line.partition(" ")
            yield Row(place, {"text": question, "coarse_label": label.partition(":")[0]})


def _tweet_eval(path: Path, files: Files) -> Iterator[Row]:
    labels_path = require(path.with_name(path.name.replace("text", "labels")))
    texts, labels = _lines(path, files), _lines(labels_path, files)
    if len(texts) != len(labels):
        raise TaskError(f"{path} has {len(texts)} lines, but {labels_path} has {len(labels)}")
    for (_, text), (place, label) in zip(texts, labels, strict=True):
        yield Row(place, {"text": text, "label": label})


def _hate_speech18(path: Path, files: Files) -> Iterator[Row]:
    texts_path = require(path.with_name("all_files.tsv"))
    unquoted = files.model_copy(update={"delimiter": "\t", "quoting": False})
    texts = {
        row.cells["file_id"]: row.cells["text"]
        for row in read_table(texts_path, unquoted, ["file_id", "text"])
    }
    for place, cells in read_table(path, files, ["file_id", "label"]):
        if cells["file_id"] not in texts:
            raise TaskError(f"{place}: {texts_path} has no text for {cells['file_id']}")
        yield Row(place, {"text": texts[cells["file_id"]], "label": cells["label"]})


def _story_cloze(path: Path, files: Files) -> Iterator[Row]:
    opening = [f"InputSentence{number}" for number in range(1, 5)]
    endings = {number: f"RandomFifthSentenceQuiz{number}" for number in "12"}
    for place, cells in read_table(path, files, [*opening, *endings.values(), "AnswerRightEnding"]):
        if (right := cells["AnswerRightEnding"]) not in endings:
            raise TaskError(f"{place}: the right ending must be 1 or 2, not {right!r}")
        yield Row(place, story_cells([cells[column] for column in (*opening, endings[right])]))


READERS: dict[str, Callable[[Path, Files], Iterator[Row]]] = {
    "superni": _superni,
    "reddit": _reddit,
    "conll": _conll,
    "semeval": _semeval,
    "mmlu": _mmlu,
    "trec": _trec,
    "tweet-eval": _tweet_eval,
    "hate-speech18": _hate_speech18,
    "stories": _story_cloze,
}
