"""Calibrating a condition's confidence, on training rows that it has not learned from."""

from contextlib import suppress
from dataclasses import replace

from pydantic import ValidationError

from icl_engine.errors import StorageError, TaskError
from icl_engine.evaluation.held_out import Refit, fit_calibration, folds_of
from icl_engine.files import cache_file, write_file
from icl_engine.predict.choosing import Chosen
from icl_engine.predict.labeller import Labeller
from icl_engine.scoring.confidence import LEAST_HELD_OUT, Calibration, Lead
from icl_engine.tasks.task import Example, text_key

_STAGE = "Calibrating confidence"


def calibration_of(chosen: Chosen, labeller: Labeller, refit: Refit, key: str) -> Calibration:
    """Calibrate the condition's confidence, or read that from the cache. `key` covers all that decides it."""
    path, calibration = cache_file("confidence", f"{key}.json"), None
    with suppress(OSError, ValidationError):  # absent or damaged
        calibration = Calibration.model_validate_json(path.read_bytes())
    if calibration is None:
        calibration = _calibrated(chosen, labeller, refit)
        with suppress(StorageError):  # a service's home may be read-only
            write_file(path, calibration.model_dump_json())
    return calibration


def doubt_about(chosen: Chosen, calibration: Calibration) -> str | None:
    if chosen.is_recovered:
        return "The run is from before release 0.5 and lacks its training rows, so its test rows calibrate confidence."
    if not calibration.held_out:
        if not chosen.record.is_amplify:
            return (
                "The rows that selected the demonstrations calibrate confidence too, so it may be too high."
            )
        return "No training row could be held out of the mask, so confidence may be too high. Lower --train."
    if calibration.rows < LEAST_HELD_OUT:
        return f"Only {calibration.rows} training rows calibrate confidence, so it is rough."
    return None


def _calibrated(chosen: Chosen, labeller: Labeller, refit: Refit) -> Calibration:
    shown = {text_key(x) for rows in (chosen.condition.selector.fixed or {}).values() for x in rows}
    held_out = [chosen.task.train[row] for row in chosen.recipe.held_out]
    held_out = labeller.fitting([x for x in held_out if text_key(x) not in shown])
    folds, found = list(folds_of(labeller.condition, held_out, refit)), list[tuple[Lead, Example]]()
    for condition, rows, _ in folds:
        leads = replace(labeller, condition=condition).leads(rows, _STAGE)
        found += [(lead, row) for lead, row in zip(leads, rows, strict=True) if lead]
    if not found:
        raise TaskError(
            f"under {chosen.row.name} no held-out training row got a label, so confidence cannot be calibrated: "
            "the task needs training rows besides the demonstrations"
        )
    is_unseen = all(fold.is_unseen for fold in folds)
    return fit_calibration(
        chosen.task, [row for _, row in found], [lead for lead, _ in found], None, is_unseen
    )
