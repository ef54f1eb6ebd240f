"""Predictions and probabilities for a list of texts, as Python callers give them."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from icl_engine.errors import ArgumentError
from icl_engine.execution.progress import bars
from icl_engine.execution.remote.model import RemoteModel
from icl_engine.execution.store import Store, open_store
from icl_engine.predict.choosing import Chosen
from icl_engine.predict.predictor import CHUNK, NOTHING, Prediction, Predictor, check_min_confidence
from icl_engine.tasks.readers.cells import cell_text
from icl_engine.tasks.readers.frames import is_frame, is_missing
from icl_engine.tasks.task import Example, require_one_label
from icl_engine.tokenizer.prompt_tokens import as_list

if TYPE_CHECKING:
    import pandas

Found = TypeVar("Found")


def queries_of(chosen: Chosen, texts: Iterable[Any], groups: Iterable[str] | None) -> list[Example]:
    if is_frame(texts):  # it would give its columns' names, or its rows
        raise ArgumentError("predict takes a list of texts, such as one column of a table, and not the table")
    texts = as_list(texts, "text")
    each_group = [None] * len(texts) if groups is None else as_list(groups, "group")
    if len(each_group) != len(texts):
        raise ArgumentError(f"there are {len(each_group)} groups for {len(texts)} texts")
    return [
        chosen.query(
            cell_text(f"text {index}", "it", None if is_missing(text) else text), group, f"text {index}"
        )
        for index, (text, group) in enumerate(zip(texts, each_group, strict=True))
    ]


def predictions_of(
    predictor: Predictor, queries: Sequence[Example], min_confidence: float, confidence: bool, progress: bool
) -> list[Prediction]:
    check_min_confidence(predictor.chosen, min_confidence, confidence)
    answer = partial(predictor.predict, min_confidence=min_confidence, confidence=confidence)
    return _in_chunks(predictor, queries, answer, NOTHING, confidence, progress)


def probabilities_of(
    predictor: Predictor, queries: Sequence[Example], confidence: bool, progress: bool
) -> "pandas.DataFrame":
    import pandas

    chosen, labels = predictor.chosen, list(predictor.chosen.task.labels)
    require_one_label(chosen.task, "probabilities")
    if (
        chosen.condition.uses_model
        and chosen.row.reading == "free"
        and isinstance(predictor.model, RemoteModel)
    ):
        raise ArgumentError(
            f"under {chosen.row.name} a remote model writes its answer, which has no probabilities: "
            "name a condition in a reading by likelihood, such as ranked"
        )
    answer = partial(predictor.probabilities, confidence=confidence)
    rows = _in_chunks(predictor, queries, answer, np.full(len(labels), np.nan), confidence, progress)
    return pandas.DataFrame(rows, columns=labels, dtype=float)


def _in_chunks(
    predictor: Predictor,
    queries: Sequence[Example],
    answer: Callable[[Store, Sequence[Example]], Iterable[Found]],
    empty: Found,
    confidence: bool,
    progress: bool,
) -> list[Found]:
    if not any(query.text for query in queries):  # no model need load
        return [empty] * len(queries)
    predictor.check()
    if confidence:
        with open_store(None) as store:
            predictor.calibrate(store, progress)
    found: list[Found] = []
    with bars(progress) as bar:
        bar.stage("Predicting", len(queries))
        for start in range(0, len(queries), CHUNK):
            with open_store(None) as store:
                found += list(answer(store, queries[start : start + CHUNK]))
            bar.advance(len(found) - start)
    return found
