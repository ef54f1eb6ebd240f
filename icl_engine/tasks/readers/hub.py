"""Rows of a data set on the Hugging Face Hub, with the columns that its publisher's files give."""

import re
from collections.abc import Callable, Iterator
from typing import Any

from icl_engine.errors import TaskError
from icl_engine.tasks.readers.corpora import opinion_cells, post_cells, story_cells, tagged_cells
from icl_engine.tasks.readers.frames import dataset_records
from icl_engine.tasks.task import MissingDataError
from icl_engine.tasks.task_file import Hub
from icl_engine.tasks.text import Row

Cells = dict[str, Any]
_SENTENCE_END = re.compile(r"(?<!\bMr\.)(?<!\bMs\.)(?<!\bDr\.)(?<!\bMrs\.)(?:(?<=[.!?])|(?<=[.!?]\"))\s+")


def read_hub(hub: Hub, split: str, format: str) -> Iterator[Row]:
    import datasets

    try:
        data = datasets.load_dataset(
            hub.path,
            hub.name,
            split=split,
            revision=hub.revision,
            data_files=hub.data_files,
            verification_mode="no_checks" if hub.data_files else None,  # recorded sizes are of all files
        )
    except Exception as error:  # the Hub client, HTTP and Arrow share no narrower base
        raise MissingDataError(
            f"cannot download {hub.path} ({error}); give the folder of the publisher's files with --data-dir"
        ) from error
    records = dataset_records(data)
    records = _merge_instances(records) if format in ("superni", "reddit") else records
    for number, cells in enumerate(records, 1):
        place = f"{hub.path}, {split} row {number}"
        try:
            adapted = _ADAPTERS[format](cells) if format in _ADAPTERS else cells
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise TaskError(f"{place}: not in the {format} format; the columns are {list(cells)}") from error
        if adapted is not None:
            yield Row(place, adapted)


def _merge_instances(records: list[Cells]) -> list[Cells]:
    """The Hub has one row for each accepted answer of a Super-NaturalInstructions instance."""
    merged: dict[Any, Cells] = {}
    for index, cells in enumerate(records):
        instance = merged.setdefault(cells.get("id", index), {**cells, "targets": []})
        instance["targets"].append(cells.get("targets"))
    return list(merged.values())


def _superni(cells: Cells) -> Cells:
    return {"input": cells["inputs"], "output": cells["targets"], "definition": cells["definition"]}


def _mmlu(cells: Cells) -> Cells:
    return {**cells, **dict(zip("ABCD", cells["choices"], strict=True))}


def _conll(cells: Cells) -> Cells | None:
    return tagged_cells(cells["tokens"], cells["ner_tags"]) if cells["tokens"] else None


def _semeval(cells: Cells) -> Cells:
    return opinion_cells(cells["text"], cells["aspectTerms" if "aspectTerms" in cells else "opinions"])


def _story(cells: Cells) -> Cells | None:
    """The Hub has each story as one text. One that does not fall into five sentences is left out."""
    sentences = _SENTENCE_END.split(cells["text"].strip())
    return story_cells(sentences) if len(sentences) == 5 else None


_ADAPTERS: dict[str, Callable[[Cells], Cells | None]] = {
    "superni": _superni,
    "reddit": lambda cells: post_cells(_superni(cells)),
    "mmlu": _mmlu,
    "conll": _conll,
    "semeval": _semeval,
    "stories": _story,
}
