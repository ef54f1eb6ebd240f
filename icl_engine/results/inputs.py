"""The key `inputs` of results.json: what repeating a run needs, besides its `config` and its model's commit."""

from typing import Any

from pydantic import Field

from icl_engine.records import Record
from icl_engine.revisions import Origin
from icl_engine.tasks.task import TaskDigests, TaskSource


class DataRecord(Record):
    name: str
    train_rows: int  # of the whole task, before any sample is drawn
    test_rows: int
    digests: TaskDigests
    source: TaskSource | None  # None where the task was built or changed in Python


class EncoderRecord(Record):
    origin: Origin
    digest: str | None  # of a folder's files. On the Hub, the commit stands for them


class RewriterRecord(Record):
    model: str
    commit: str | None
    identity: dict[str, Any]  # as `model_identity` is in a run's config


class EarlierRun(Record):
    """The run that `amplify --from` trained again."""

    folder: str | None  # None where its results were given in Python
    digest: str  # of its recipe and its masks


class Inputs(Record):
    data: DataRecord
    test_seed: int  # the seed that drew the test rows, which in a study is the study's
    code: str  # a digest of the source files that decide results
    device: str | None  # "cpu" or "cuda"; None for a remote model
    processor: str | None  # the name of the GPU or the CPU, if it is known
    base: Origin | None  # an adapter's base model
    encoder: EncoderRecord | None  # None where nothing was embedded
    masks: dict[str, str] = Field(default_factory=dict)  # a digest of each given mask, by name
    rewriter: RewriterRecord | None = None
    others: list[DataRecord] = Field(
        default_factory=list
    )  # the tasks that the method contrasted this one with
    earlier: EarlierRun | None = None
