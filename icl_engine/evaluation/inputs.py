"""Recording what a run was computed from."""

from collections.abc import Mapping
from typing import Any

from icl_engine.digests import run_source_digest
from icl_engine.execution.local.session import EngineSession
from icl_engine.execution.session import Session
from icl_engine.execution.store import key_of
from icl_engine.model.checkpoint.checkpoint import Checkpoint
from icl_engine.results.inputs import DataRecord, EncoderRecord, Inputs
from icl_engine.runtime.interventions.mask import Mask
from icl_engine.tasks.demonstrations.retrieval import Retriever
from icl_engine.tasks.task import Task


def data_record(task: Task) -> DataRecord:
    return DataRecord(
        name=task.name,
        train_rows=len(task.train),
        test_rows=len(task.test),
        digests=task.digests,
        source=task.source,
    )


def encoder_record(retriever: Retriever) -> EncoderRecord:
    digest, origin = retriever.digest, retriever.origin
    return EncoderRecord(origin=origin, digest=digest if origin.folder else None)


def mask_digests(masks: Mapping[str, Mask]) -> dict[str, str]:
    return {name: key_of(mask.gains) for name, mask in masks.items()}


def inputs_of(session: Session, task: Task, retriever: Retriever, test_seed: int, **further: Any) -> Inputs:
    """Describe a run's inputs. `further` has the fields of `Inputs` that only one of the experiments has."""
    device = processor = base = None
    if isinstance(session, EngineSession):
        device, processor = "cuda" if session.on_gpu else "cpu", session.processor
        checkpoint = session.engine.checkpoint
        base = checkpoint.base_origin if isinstance(checkpoint, Checkpoint) else None
    return Inputs(
        data=data_record(task),
        test_seed=test_seed,
        code=run_source_digest(),
        device=device,
        processor=processor,
        base=base,
        encoder=encoder_record(retriever) if retriever.has_embedded else None,
        **further,
    )
