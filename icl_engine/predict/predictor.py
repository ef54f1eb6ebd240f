"""Answers for new texts, from a finished run."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from icl_engine.digests import code_version
from icl_engine.errors import ArgumentError, ModelError, Notice
from icl_engine.evaluation import notes
from icl_engine.evaluation.condition import Condition
from icl_engine.evaluation.held_out import answering, confidences_of
from icl_engine.evaluation.same_model import check_same_model
from icl_engine.execution.local.session import EngineSession
from icl_engine.execution.opening import Model, open_session, with_weights
from icl_engine.execution.remote.model import RemoteModel
from icl_engine.execution.remote.witnesses import check_same_server
from icl_engine.execution.session import Intervention, Session
from icl_engine.execution.store import Store, key_of
from icl_engine.files import PathLike
from icl_engine.methods.catalog import METHODS
from icl_engine.methods.controls import controls
from icl_engine.methods.finders import found_again
from icl_engine.methods.options import AmplifyOptions
from icl_engine.model.checkpoint.checkpoint import Checkpoint
from icl_engine.predict.choosing import Chosen
from icl_engine.predict.confidence import calibration_of, doubt_about
from icl_engine.predict.labeller import Labeller
from icl_engine.revisions import revision_to_reopen
from icl_engine.runtime.engine import Engine
from icl_engine.runtime.interventions.mask import Mask
from icl_engine.scoring.confidence import Calibration, Lead, with_confidence
from icl_engine.scoring.ranking import probabilities
from icl_engine.tasks.task import Example

CHUNK = 256  # texts at a time


class Prediction(NamedTuple):
    """The answer to one new text.

    `label` is the likeliest label, or the written answer on a task without labels; it is None for an empty text.
    `confidence` is the chance that the label is right, and `runner_up` is the second likeliest label. Both are
    None on a task without labels, and `confidence` is if it was not asked for.
    """

    label: str | None
    confidence: float | None
    runner_up: str | None


NOTHING = Prediction(None, None, None)


def checkpoint_of(chosen: Chosen, source: PathLike | None = None, revision: str | None = None) -> Checkpoint:
    """Open the model at `source`, or by default the run's: where it lay, or else by the name that it was given.

    The run's model on the Hub is opened at the run's commit, unless `revision` names another.
    """
    record, folder = chosen.record, chosen.recipe.model_folder
    if source is not None:
        return Checkpoint(source, revision_to_reopen(source, revision, record))
    if record.backend == RemoteModel.backend:  # no text or key goes to an address that only a file names
        raise ArgumentError(
            f"the run asked the remote model {record.model}: give its server with --api-base, or a RemoteModel as model"
        )
    source = folder if folder and Path(folder).is_dir() else record.model
    try:
        return Checkpoint(source, revision_to_reopen(source, revision, record))
    except ModelError as error:
        flags = "--model or --revision" if record.commit else "--model"
        raise ModelError(
            f"the run's model cannot be opened here; say where it is with {flags} ({error})"
        ) from error


def engine_of(
    chosen: Chosen,
    source: PathLike | None = None,
    device: str = "auto",
    dtype: str = "auto",
    backend: str = "auto",
    revision: str | None = None,
) -> Engine:
    options = chosen.record.config.get("model_identity", {}).get("template_options")
    return Engine(checkpoint_of(chosen, source, revision), device, dtype, backend, options)


def check_min_confidence(chosen: Chosen, least: Any, confidence: bool) -> None:
    if isinstance(least, bool) or not isinstance(least, int | float) or not 0 <= least <= 1:
        raise ArgumentError(f"min_confidence is a number from 0 to 1, not {least!r}")
    if least and not confidence:
        raise ArgumentError("min_confidence needs the confidence, which was turned off")
    if least and not chosen.task.scorer.ranks:
        raise ArgumentError(
            f"only labels have a confidence, and {chosen.task.name} is of kind {chosen.task.kind}"
        )


class Predictor:
    def __init__(self, chosen: Chosen, model: Model | None = None) -> None:
        if isinstance(model, Engine):
            chosen = replace(chosen, encoder_device=str(model.device))
        self.chosen, self._given = chosen, model
        self.calibration: Calibration | None = None
        self.unreadable = 0  # texts that the model could not take
        self._is_checked = False

    @cached_property
    def model(self) -> Engine | RemoteModel:
        given = self._given
        if self.chosen.condition.interventions and given is not None:
            with_weights(given)
        model = given if isinstance(given, Engine | RemoteModel) else engine_of(self.chosen, given)
        if isinstance(model, Engine):
            check_same_model(self.chosen.record, self.chosen.recipe, self.chosen.masks.values(), model)
        return model

    @property
    def loaded_model(self) -> Engine | RemoteModel | None:
        return vars(self).get("model")

    @contextmanager
    def _labeller(self, store: Store, progress: bool) -> Iterator[Labeller]:
        chosen, condition, reading = self.chosen, self.chosen.condition, self.chosen.row.reading
        if not condition.uses_model:
            yield Labeller(condition, None, self._leave_out)
            return
        with open_session(self.model, store, progress) as session:
            # A remote model may be unable to rank labels, so it does only where the run has shown that it can.
            if chosen.task.scorer.ranks and not (session.is_paid and reading == "free"):
                condition = answering(condition, reading)
            if condition.name == "random" and isinstance(session, EngineSession):
                condition = replace(condition, interventions=self._first_controls(session))
            yield Labeller(condition, session, self._leave_out)

    def _leave_out(self, cause: str) -> None:
        self.unreadable += 1
        warnings.warn(f"Left without a prediction: {cause}", Notice, stacklevel=1)

    def _first_controls(self, session: EngineSession) -> Mapping[str, Intervention]:
        config, found = self.chosen.record.config, self.chosen.condition.interventions
        winners = {
            name: None if isinstance(x, Mask) and (x.gains == 1).all() else x for name, x in found.items()
        }
        return {
            name: controls(session, x, config["seed"], config.get("layers"))[0] for name, x in winners.items()
        }

    def check(self) -> None:
        """Check, once, that the model and the encoder can be had, and are those that the run used."""
        if self._is_checked:
            return
        if self.chosen.condition.uses_model and isinstance(self.model, RemoteModel):
            check_same_server(self.model, self.chosen.recipe.witnesses)
        if self.chosen.needs_encoder:
            self.chosen.retriever.check_signature()
        self._is_checked = True

    def calibrate(self, store: Store, progress: bool) -> None:
        if not self.chosen.task.scorer.ranks or self.calibration:
            return
        if not (calibration := self.chosen.stored_calibration):
            with self._labeller(store, progress) as labeller:
                quiet = replace(labeller, left_out=lambda _: None)  # the rows are none of the caller's
                refit = partial(self._refitted, labeller.session)
                calibration = calibration_of(self.chosen, quiet, refit, self._key(labeller))
        if calibration.familiarity_slope:
            self.chosen.retriever.check_signature()
        notes.warned(doubt_about(self.chosen, calibration))
        self.calibration = calibration

    def _key(self, labeller: Labeller) -> str:
        chosen = self.chosen
        own = [labeller.session.identity, labeller.condition.interventions] if labeller.session else []
        encoder = chosen.retriever.digest if chosen.needs_encoder else None
        return key_of(
            code_version(), chosen.recipe.as_json(), chosen.record.config, chosen.row.name, own, encoder
        )

    def _refitted(
        self, session: Session | None, condition: Condition, rows: Sequence[Example]
    ) -> Condition | None:
        """Return the mask's condition as it would be had it learned from these rows alone, or None if it cannot."""
        config = self.chosen.record.config
        if config.get("method") not in METHODS:
            return None
        assert isinstance(session, EngineSession)
        return found_again(session, condition, rows, AmplifyOptions.recorded(config), self.chosen.retriever)

    def predict(
        self, store: Store, queries: Sequence[Example], min_confidence: float = 0.0, confidence: bool = True
    ) -> list[Prediction]:
        """Answer the queries, and keep the model's work in `store`. With `confidence`, `calibrate` must have run."""
        filled = [query for query in queries if query.text]
        with self._labeller(store, progress=False) as labeller:
            if not filled:
                found = []
            elif self.chosen.task.scorer.ranks:
                leads = labeller.leads(filled, "")
                sure = self._confidences(filled, leads, confidence)
                found = [self._read(*each, min_confidence) for each in zip(leads, sure, strict=True)]
            else:
                found = [NOTHING._replace(label=text) for text in labeller.written(filled, "")]
        remaining = iter(found)
        return [next(remaining) if query.text else NOTHING for query in queries]

    def probabilities(self, store: Store, queries: Sequence[Example], confidence: bool) -> np.ndarray:
        """Return each label's probability [queries, labels], or NaN for a query that `predict` leaves empty."""
        filled = {index: query for index, query in enumerate(queries) if query.text}
        found = np.full((len(queries), len(self.chosen.task.labels)), np.nan)
        with self._labeller(store, progress=False) as labeller:
            scores = labeller.scores(list(filled.values()), "") if filled else []
        leads = [None if each is None else Lead.of(each) for each in scores]
        confidences = self._confidences(list(filled.values()), leads, confidence)
        for index, own, sure in zip(filled, scores, confidences, strict=True):
            if own is not None:
                found[index] = probabilities([own])[0] if sure is None else with_confidence(own, sure)
        return found

    def _confidences(
        self, queries: Sequence[Example], leads: Sequence[Lead | None], is_wanted: bool
    ) -> Sequence[float | None]:
        if not is_wanted:
            return [None] * len(queries)
        assert self.calibration
        # The confidence of a text with no label is not read.
        given = [lead or Lead(0, None, 0.0) for lead in leads]
        return confidences_of(self.calibration, queries, given, self.chosen.classifier)

    def _read(self, lead: Lead | None, confidence: float | None, least: float) -> Prediction:
        if lead is None:
            return NOTHING
        labels, is_sure = self.chosen.task.labels, confidence is None or confidence >= least
        runner_up = None if lead.second is None else labels[lead.second]
        return Prediction(labels[lead.best] if is_sure else None, confidence, runner_up)
