"""The training rows that a mask is found on, and what a method reads of them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from icl_engine.evaluation.placement import placement_for
from icl_engine.evaluation.recording import asked_as
from icl_engine.evaluation.token_limit import token_limit
from icl_engine.execution.session import Ask, Session
from icl_engine.methods.catalog import Labels, Prompts
from icl_engine.methods.options import AmplifyOptions
from icl_engine.runtime.sampling import Decoding
from icl_engine.scoring.confidence import LEAST_HELD_OUT, MOST_HELD_OUT
from icl_engine.tasks.demonstrations.plan import DemonstrationPlan
from icl_engine.tasks.demonstrations.retrieval import Retriever
from icl_engine.tasks.prompts import Messages
from icl_engine.tasks.sampling import shuffled
from icl_engine.tasks.task import Example, Task, category_of, end_of_answer, text_key


@dataclass(frozen=True)
class Form:
    """How one model is asked, in training and in the test alike."""

    placement: str
    end_of_answer: str  # in plain text

    @classmethod
    def of(cls, session: Session, task: Task, options: AmplifyOptions) -> "Form":
        return cls(placement_for(session, options.placement, "turns"), end_of_answer(task))

    @property
    def stops(self) -> tuple[str, ...]:
        return (self.end_of_answer,) if self.placement == "plain" else ()

    def prompts(self, plan: DemonstrationPlan) -> list[Messages | str]:
        return list(plan.prompts(self.placement))


class Training:
    """Of one category."""

    def __init__(
        self, task: Task, rows: Sequence[Example], options: AmplifyOptions, retriever: Retriever | None = None
    ) -> None:
        self.retriever = retriever or Retriever(options.encoder)
        self.task, self.rows, self.options, self.method = task, rows, options, options.chosen_method
        self.answers = [row.answers for row in rows]
        self.zero_shot = DemonstrationPlan.choose(task, rows)
        shared = DemonstrationPlan.choose(task, rows, options.shots, options.seed)
        self.few_shot = shared.redrawn(options.seed) if self.method.prompts is Prompts.REDRAWN else shared
        self.demonstrated = shared.demonstrations
        # What a query gets that is not among them itself.
        stranger = replace(rows[0], text="\0")
        (self.demonstrations,) = DemonstrationPlan.choose(task, [stranger], options.shots, options.seed).shown

    @cached_property
    def unlabelled(self) -> tuple[Example, ...]:
        """Further rows of the category, without their answers. Enough are spared to calibrate confidence on."""
        task, options = self.task, self.options
        if (count := options.unlabelled_rows(len(task.labels))) == 0:
            return ()
        used, category = set(map(text_key, self.rows)), category_of(task, self.rows[0])
        others = {text_key(x): x for x in task.train if category_of(task, x) == category}
        spare = [replace(example, answers=()) for key, example in others.items() if key not in used]
        spared = min(MOST_HELD_OUT, max(LEAST_HELD_OUT, len(spare) // 2)) if task.kind == "labels" else 0
        return tuple(
            spare[index] for index in shuffled(len(spare), options.seed, "unlabelled")[spared:][:count]
        )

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

    def form(self, session: Session) -> Form:
        return Form.of(session, self.task, self.options)

    def few_shot_asks(self, session: Session) -> Iterator[Ask]:
        for index, (row, prompt) in enumerate(
            zip(self.rows, self.form(session).prompts(self.few_shot), strict=True)
        ):
            yield Ask(asked_as("training", index, row), prompt, Decoding())
