"""The training rows that a mask is found on, and what a method reads of them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from icl_engine.execution.session import Ask, Session
from icl_engine.experiments.options import AmplifyOptions
from icl_engine.experiments.recording import asked_as
from icl_engine.experiments.token_limit import token_limit
from icl_engine.methods import Labels, Prompts
from icl_engine.runtime.sampling import Decoding
from icl_engine.tasks.demonstration_plan import DemonstrationPlan
from icl_engine.tasks.task import Example, Task


class Training:
    """Of one category."""

    def __init__(self, task: Task, rows: Sequence[Example], options: AmplifyOptions) -> None:
        self.task, self.rows, self.options, self.method = task, rows, options, options.chosen_method
        self.answers = [row.answers for row in rows]
        self.zero_shot = DemonstrationPlan.choose(task, rows)
        shared = DemonstrationPlan.choose(task, rows, options.shots, options.seed)
        self.few_shot = shared.redrawn(options.seed) if self.method.prompts is Prompts.REDRAWN else shared
        self.demonstrated = shared.demonstrations
        # What a query gets that is not among them itself.
        stranger = replace(rows[0], text="\0")
        (self.demonstrations,) = DemonstrationPlan.choose(task, [stranger], options.shots, options.seed).shown

    @property
    def reads_few_shot(self) -> bool:
        return self.method.prompts in (Prompts.FEW_SHOT, Prompts.REDRAWN)

    @property
    def labelled(self) -> frozenset[Example]:
        """The examples whose answers the method reads."""
        if self.method.labels is Labels.NONE:
            return frozenset()
        if self.method.labels is Labels.DEMONSTRATIONS:
            return frozenset(self.demonstrations)
        return self.demonstrated.union(self.rows) if self.reads_few_shot else frozenset(self.rows)

    def token_limit(self, session: Session) -> int:
        """It fits the answers that the method reads, so that no test row has a say in the mask."""
        return token_limit(session, self.task, list(self.labelled), self.options.max_new_tokens).tokens

    def few_shot_asks(self) -> Iterator[Ask]:
        for index, (row, chat) in enumerate(zip(self.rows, self.few_shot.chats(), strict=True)):
            yield Ask(asked_as("training", index, row), chat, Decoding())
