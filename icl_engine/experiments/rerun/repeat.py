"""One run made ready to be repeated: its record's options, with the task and the models as they are found now."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from icl_engine.errors import ArgumentError
from icl_engine.execution.remote.model import RemoteModel
from icl_engine.experiments.amplify.again import Retraining
from icl_engine.experiments.compare.rewrites import Entry
from icl_engine.experiments.rerun.call import LackingError, RerunCall
from icl_engine.experiments.rerun.data import Tasks
from icl_engine.experiments.rerun.models import Models
from icl_engine.experiments.rerun.original import Original
from icl_engine.experiments.study.plan import LocalSource
from icl_engine.methods.options import AmplifyOptions, CompareOptions
from icl_engine.report.figures import printable
from icl_engine.tasks.demonstrations.retrieval import Retriever
from icl_engine.tasks.task import Task


@dataclass(frozen=True, eq=False)
class Repeat:
    original: Original
    options: AmplifyOptions | CompareOptions
    test_seed: int
    task: Task
    others: Sequence[Task]  # that the method contrasts the task with
    retraining: Retraining | None  # of a run of `amplify --from`
    source: LocalSource | RemoteModel
    retriever: Retriever
    rewrites: list[Entry]


def repeats_of(originals: Sequence[Original], call: RerunCall) -> list[Repeat]:
    """Find all that the runs need. One error names everything that is lacking, each with the flag that supplies it."""
    tasks, models, lacking = Tasks(originals, call), Models(originals, call), dict[str, None]()
    if (call.method is not None or call.demos is not None) and not any(x.own_functions for x in originals):
        raise ArgumentError(
            "method and demos supply the functions that a run was given, and this run had none"
        )
    for original in originals:
        names = [original.record.task.name, *original.others]
        needs: list[Callable[[], Any]] = [partial(tasks.named, name) for name in names]
        needs += [partial(tasks.earlier_folder, original)] if original.record.versus_earlier else []
        needs += [partial(models.source, original), partial(models.retriever, original)]
        needs += [partial(original.options, call), partial(original.rewrites, call)]
        for find in needs:
            try:
                find()
            except LackingError as error:
                lacking |= dict.fromkeys(str(error).splitlines())
    if lacking:
        lines = [f"{call.run} cannot be repeated from its record alone:", *lacking]
        raise LackingError("\n  ".join(map(printable, lines)))
    return [_repeat(original, call, tasks, models) for original in originals]


def _repeat(original: Original, call: RerunCall, tasks: Tasks, models: Models) -> Repeat:
    retriever, is_amplify = models.retriever(original), original.record.is_amplify
    values: dict[str, Any] = original.options(call) | {"encoder": retriever.encoder}
    options = AmplifyOptions(**values) if is_amplify else CompareOptions(**values)
    # An earlier release's run, taken out of its study, does not know the seed that drew its test rows.
    test_seed = original.test_seed if call.seed is None or original.record.inputs else call.seed
    return Repeat(
        original,
        options,
        test_seed if is_amplify else options.seed,
        tasks.named(original.record.task.name),
        list(map(tasks.named, original.others)),
        tasks.retraining,
        models.source(original),
        retriever,
        original.rewrites(call),
    )
