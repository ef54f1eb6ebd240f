"""Naming what differs between a run's recorded inputs and those that its repeat will have."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from icl_engine.credentials import without_credentials
from icl_engine.errors import ModelError
from icl_engine.evaluation.inputs import data_record, encoder_record, inputs_of, mask_digests
from icl_engine.evaluation.same_model import changed_parts
from icl_engine.execution.local.session import EngineSession
from icl_engine.execution.session import Session
from icl_engine.experiments.compare.given_masks import load_masks
from icl_engine.experiments.rerun.data import data_records
from icl_engine.experiments.rerun.models import uses_encoder
from icl_engine.experiments.rerun.original import Original
from icl_engine.experiments.rerun.repeat import Repeat
from icl_engine.model.backends.backend import ROUNDINGS
from icl_engine.results.folder import mask_file
from icl_engine.results.inputs import DataRecord, Inputs
from icl_engine.results.rerun import Difference, Input
from icl_engine.results.run import RUN_LIBRARIES, stamp
from icl_engine.runtime.interventions.mask import Mask
from icl_engine.tasks.demonstrations.retrieval import Retriever
from icl_engine.tasks.sampling import take
from icl_engine.tasks.task import Task

# The input that each key of a model's identity belongs to, and the words for it.
_IDENTITY: dict[str, tuple[Input, str]] = {
    "model": ("model", "name"),
    **{key: ("model", key) for key in ("api", "api_base", "extra_body")},
    "dtype": ("dtype", "dtype"),
    "fallbacks": ("backend", "list of replaced kernels"),
}
_COMPARED_APART = ("digest", "template_options", *(rounding.key for rounding in ROUNDINGS.values()))


def differences_of(repeat: Repeat, session: Session) -> Iterator[Difference]:
    """Compare every input that the original's record has. Nothing is asked of the model."""
    original, record = repeat.original, repeat.original.record
    if then := record.inputs:
        for task in (repeat.task, *repeat.others):
            yield from _of_data(data_records(original)[task.name], data_record(task))
        yield from _of_inputs(repeat, then, inputs_of(session, repeat.task, Retriever(), repeat.test_seed))
    else:
        yield from _of_undigested_data(repeat)
    yield from _of_model(original, session)
    yield from _of_encoder(repeat)
    versions = stamp(RUN_LIBRARIES)["versions"]
    for name, version in record.versions.items():
        yield from _changed("versions", name, version, versions.get(name))
    for name in original.unknown_options:
        yield Difference(input="options", detail=f"This release has no option {name!r}, which the run had.")


def unchecked_in(original: Original) -> Iterator[str]:
    """Name the inputs whose sameness the record cannot show."""
    record = original.record
    if not record.inputs:
        yield (
            f"A record of release {record.versions.get('icl-engine')} has no digest of the training rows, "
            "no commit of the encoder, no device, and only some libraries' versions."
        )
    if "digest" not in original.identity:
        yield f"The weights behind the remote model {record.model} are its server's to choose."
    for name in original.own_functions:
        yield f"The record holds only the name of {name}, which was given in Python."


def _changed(input: Input, subject: str, before: Any, after: Any) -> Iterator[Difference]:
    def shown(value: Any) -> str:
        return "none" if value is None else value if isinstance(value, str) else json.dumps(value)

    if before != after:
        yield Difference(input=input, detail=f"{subject} was {shown(before)}, and is {shown(after)}.")


def _of_data(then: DataRecord, now: DataRecord) -> Iterator[Difference]:
    for part, before, after, is_same in (
        ("training", then.train_rows, now.train_rows, then.digests.train == now.digests.train),
        ("test", then.test_rows, now.test_rows, then.digests.test == now.digests.test),
    ):
        how = (
            f"there were {before:,}, and there are {after:,}"
            if before != after
            else "their content or their order"
        )
        if not is_same:
            where = f" The task was read from {now.source.task}." if now.source and now.source.task else ""
            yield Difference(input="data", detail=f"The {part} rows of {then.name} differ: {how}.{where}")
    if then.digests.description != now.digests.description:
        yield _other_description(then.name)


def _other_description(task: str) -> Difference:
    return Difference(
        input="data", detail=f"The instruction, the labels or another setting of {task} differs."
    )


def _of_undigested_data(repeat: Repeat) -> Iterator[Difference]:
    """Compare a task with what a folder of an earlier release shows of it: its test rows, and some training rows."""
    original, task = repeat.original, repeat.task
    responses, record = original.responses(), original.record
    first = (x for x in responses if (x.condition, x.draw) == (responses[0].condition, responses[0].draw))
    has_own_words = not record.config.get("label_words")  # or else a response's answers are in other words
    tested = [(x.text, has_own_words and tuple(x.answers)) for x in first]
    to_test = take(task.test, repeat.options.test, repeat.test_seed)
    if tested != [(x.text, has_own_words and x.answers) for x in to_test]:
        yield Difference(
            input="data", detail=f"The test rows of {task.name} differ from those that the run answered."
        )
    if lost := _lost_rows(original, task):
        yield Difference(
            input="data", detail=f"The training rows of {task.name} lack {lost:,} that the run used."
        )
    before = record.task
    if (before.kind, before.metric, tuple(before.labels), before.instruction) != (
        task.kind,
        task.metric,
        task.labels,
        task.instruction,
    ):
        yield _other_description(task.name)


def _lost_rows(original: Original, task: Task) -> int:
    used = {row.text for row in original.recipe.rows} if original.recipe else set()
    return len(used - {row.text for row in task.train})


def _of_inputs(repeat: Repeat, then: Inputs, now: Inputs) -> Iterator[Difference]:
    folder = repeat.original.folder
    for name, digest in mask_digests(load_masks({x: folder / mask_file(x) for x in then.masks})).items():
        if digest != then.masks[name]:
            yield Difference(
                input="options", detail=f"The file of the mask {name} has changed since the run."
            )
    if then.earlier and repeat.retraining and then.earlier.digest != repeat.retraining.record.digest:
        yield Difference(input="data", detail="The run that it is trained from has another mask or recipe.")
    if (recipe := repeat.original.recipe) and (
        shown := {(x.style, x.original): x.rewrite for x in recipe.rewrites}
    ):
        given = {(x.style, x.original): x.rewrite for x in repeat.rewrites}
        if count := len(shown.items() - given.items()):
            yield Difference(input="data", detail=f"{count:,} of the {len(shown):,} rewrites differ.")
    yield from _changed("model", "The base model's commit", *(x.base and x.base.commit for x in (then, now)))
    yield from _changed("device", "The device", then.device, now.device)
    if then.processor and now.processor:
        yield from _changed("device", "The processor", then.processor, now.processor)
    yield from _changed("versions", "The digest of icl-engine's source", then.code, now.code)


def _of_model(original: Original, session: Session) -> Iterator[Difference]:
    record = original.record
    if record.commit and session.commit:
        yield from _changed("model", f"The commit of {original.model}", record.commit, session.commit)
    if isinstance(session, EngineSession):
        masks = (Mask.load(original.folder / mask_file(x.category)) for x in record.masks)
        if parts := changed_parts(record, original.recipe, masks, session.engine):
            detail = f"The model {original.model} differs in its {' and its '.join(parts)}."
            advice = " The run recorded no commit: --revision names one." * bool(
                session.commit and not record.commit
            )
            yield Difference(input="model", detail=detail + advice)
        elif original.identity.get("digest") != session.engine.checkpoint.digest:
            detail = f"The files of {original.model} differ, though its weights are the same once rounded to bfloat16."
            yield Difference(input="model", detail=detail)
    then, now = _comparable(original.identity), _comparable(session.identity)
    for key in then | now:
        input, words = _IDENTITY.get(key, ("backend", key))
        yield from _changed(input, f"The {words} of {original.model}", then.get(key), now.get(key))
    for dtype, rounding in ROUNDINGS.items():
        if {x.get(rounding.key) for x in (original.identity, session.identity)} == {True, False}:
            yield Difference(
                input="device", detail=f"This CPU rounds otherwise in {dtype} than the run's did."
            )


def _comparable(identity: Mapping[str, Any]) -> dict[str, Any]:
    """Releases before 0.9 saved `extra_body` whole, and a credential in it must not reach a message or a record."""
    kept = {key: value for key, value in identity.items() if key not in _COMPARED_APART}
    return kept | {"extra_body": without_credentials(kept.get("extra_body"))}


def _of_encoder(repeat: Repeat) -> Iterator[Difference]:
    original, retriever = repeat.original, repeat.retriever
    if not uses_encoder(original):
        return
    then, now = original.record.inputs and original.record.inputs.encoder, encoder_record(retriever)
    if then and then.origin.commit and now.origin.commit:
        before, after = (f"{x.origin.name}@{x.origin.commit}" for x in (then, now))
        yield from _changed("encoder", "The encoder", before, after)
    elif then and then.digest and now.digest:
        if then.digest != now.digest:
            yield Difference(input="encoder", detail=f"The files of the encoder {then.origin.name} differ.")
    elif original.recipe and (signature := original.recipe.encoder):
        try:
            Retriever(
                retriever.encoder, retriever.device, False, signature, retriever.revision
            ).check_signature()
        except ModelError:
            yield Difference(
                input="encoder", detail=f"The encoder {retriever.encoder} gives other embeddings."
            )
