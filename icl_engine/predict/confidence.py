"""Calibrating a condition's confidence, on training rows that it has not learned from."""

from collections.abc import Callable, Sequence
from contextlib import suppress

from pydantic import ValidationError

from icl_engine.errors import StorageError, TaskError
from icl_engine.evaluation import notes
from icl_engine.files import cache_file, write_file
from icl_engine.predict.choosing import Chosen
from icl_engine.predict.labeller import Labeller
from icl_engine.scoring.confidence import LEAST_HELD_OUT, Calibration, Lead
from icl_engine.tasks.task import Example, text_key

FOLDS = 3
_STAGE = "Calibrating confidence"
# Gives the condition as it would be with those training rows alone, or None if it cannot be made again.
Refit = Callable[[Sequence[Example]], Labeller | None]


def calibration_of(chosen: Chosen, labeller: Labeller, refit: Refit, key: str) -> Calibration:
    """Calibrate the condition's confidence, or read that from the cache. `key` covers all that decides it."""
    path, calibration = cache_file("confidence", f"{key}.json"), None
    with suppress(OSError, ValidationError):  # absent or damaged
        calibration = Calibration.model_validate_json(path.read_bytes())
    if calibration is None:
        calibration = _calibrated(chosen, labeller, refit)
        with suppress(StorageError):  # a service's home may be read-only
            write_file(path, calibration.model_dump_json())
    notes.warned(_doubt(chosen, calibration))
    return calibration


def _doubt(chosen: Chosen, calibration: Calibration) -> str | None:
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
    labels, fitted = chosen.task.labels, chosen.condition.fitted
    shown = {text_key(x) for rows in (chosen.condition.selector.fixed or {}).values() for x in rows}
    held_out = [chosen.task.train[row] for row in chosen.recipe.held_out]
    held_out = labeller.fitting([x for x in held_out if text_key(x) not in shown])
    learned = set(map(text_key, fitted))
    seen = sorted((x for x in held_out if text_key(x) in learned), key=lambda x: x.answers)
    parts, is_honest = [(labeller, [x for x in held_out if text_key(x) not in learned])], True
    for fold in filter(None, (seen[start::FOLDS] for start in range(FOLDS))):
        left_out = set(map(text_key, fold))
        without = refit([x for x in fitted if text_key(x) not in left_out])
        parts.append((without or labeller, fold))
        is_honest = is_honest and without is not None
    found: list[tuple[Lead, Example]] = []
    for each, rows in parts:
        leads = each.leads(rows, _STAGE) if rows else []
        found += [(lead, row) for lead, row in zip(leads, rows, strict=True) if lead]
    if not found:
        raise TaskError(
            f"under {chosen.row.name} no held-out training row got a label, so confidence cannot be calibrated: "
            "the task needs training rows besides the demonstrations"
        )
    right = [labels[lead.best] in row.answers for lead, row in found]
    return Calibration.fit([lead.margin for lead, _ in found], right, is_honest)
