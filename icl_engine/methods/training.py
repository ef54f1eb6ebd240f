"""The training rows that a mask is found on, and what a method reads of them."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property

from icl_engine.evaluation.condition import Condition
from icl_engine.evaluation.prompt_format import PromptFormat, placement_for
from icl_engine.evaluation.token_limit import token_limit
from icl_engine.execution.session import Ask, Session
from icl_engine.methods.catalog import Labels, Prompts
from icl_engine.methods.options import AmplifyOptions
from icl_engine.runtime.sampling import Decoding
from icl_engine.scoring.confidence import LEAST_HELD_OUT, MOST_HELD_OUT
from icl_engine.tasks.demonstrations.plan import DemonstrationPlan
from icl_engine.tasks.demonstrations.retrieval import Retriever
from icl_engine.tasks.demonstrations.selector import Selector
from icl_engine.tasks.prompts import Messages
from icl_engine.tasks.sampling import shuffled
from icl_engine.tasks.task import Example, Task, category_of, text_key
from icl_engine.tasks.wording import Wording


def prompt_format(session: Session, task: Task, options: AmplifyOptions) -> PromptFormat:
    """Return the format of `amplify`'s prompts, which is the same in training and in the test."""
    return PromptFormat(Wording(task), placement_for(session, options.placement, "turns"))


class TrainingSet:
    """The training rows of one category, with the demonstrations that each gets in its prompts."""

    def __init__(
        self,
        task: Task,
        rows: Sequence[Example],
        options: AmplifyOptions,
        retriever: Retriever | None = None,
        share: float = 1.0,
    ) -> None:
        """`share` is the part of a run's rows that these are, where they are a fold of cross-validation."""
        self.share = share
        self.retriever = retriever or Retriever(options.encoder)
        self.task, self.rows, self.options, self.method = task, rows, options, options.chosen_method
        self.category, self.answers = category_of(task, rows[0]), list(map(task.scorer.exact_answers, rows))
        self.selector = Selector(task, options.shots, options.seed)
        self.zero_shot, shared = Selector(task).plan(rows), self.selector.plan(rows)
        self.few_shot = shared.redrawn(options.seed) if self.method.prompts is Prompts.REDRAWN else shared
        self._demonstrated = shared.demonstrations
        # These are shown to every query that is not among them itself.
        (self.demonstrations,) = self.selector.for_new_texts(rows[:1]).plan(rows[:1]).shown

    @cached_property
    def unlabelled(self) -> tuple[Example, ...]:
        """Further rows of the category, without their answers. Enough are spared to calibrate confidence on."""
        task, options = self.task, self.options
        if (count := options.unlabelled_rows(len(task.labels) * task.scorer.ranks)) == 0:
            return ()
        used = set(map(text_key, self.rows))
        others = {text_key(x): x for x in task.train if category_of(task, x) == self.category}
        spare = [replace(example, answers=()) for key, example in others.items() if key not in used]
        spared = min(MOST_HELD_OUT, max(LEAST_HELD_OUT, len(spare) // 2)) if task.scorer.ranks else 0
        return tuple(
            spare[index] for index in shuffled(len(spare), options.seed, "unlabelled")[spared:][:count]
        )

    @cached_property
    def of_each_label(self) -> tuple[Example, ...]:
        """Up to `shots` of the rows for each label, or so many in all on a task with no labels."""
        counts, taken = Counter[str](), []
        for index in shuffled(len(self.rows), self.options.seed, "each label"):
            row = self.rows[index]
            labels = (self.task.scorer.classifies and self.task.scorer.labels_of(row)) or [""]
            if any(counts[label] < self.options.shots for label in labels):
                counts.update(labels)
                taken.append(row)
        return tuple(taken)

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
        if self.method.labels is Labels.OF_EACH_LABEL:
            return frozenset(self.of_each_label)
        return self._demonstrated.union(self.rows) if self.reads_few_shot else frozenset(self.rows)

    def format(self, session: Session) -> PromptFormat:
        return prompt_format(session, self.task, self.options)

    def prompts(self, session: Session, plan: DemonstrationPlan) -> list[Messages | str]:
        return list(self.format(session).prompts(plan))

    def decoding(self, session: Session) -> Decoding:
        """Return greedy decoding with room for the answers that the method reads, so that no test row has a say."""
        limit = token_limit(session, self.task, list(self.labelled), self.options.max_new_tokens)
        return Decoding(limit.tokens, stop=self.format(session).stops)

    def showing(self, session: Session, shown: tuple[Example, ...]) -> Condition:
        """Return the condition that shows every query these demonstrations, and ranks the labels if it can."""
        selector, format = Selector(self.task, fixed={self.category: shown}), self.format(session)
        if self.task.scorer.ranks:
            return Condition("", format, selector, readings=("calibrated",))  # so no label is dropped
        return Condition("", format, selector, self.decoding(session))

    def few_shot_asks(self, session: Session) -> Iterator[Ask]:
        """Yield each row's few-shot prompt as a request, so that its length can be checked and counted."""
        asks = Condition("", self.format(session), self.selector).asks(self.rows, "training")
        for ask, prompt in zip(asks, self.prompts(session, self.few_shot), strict=True):
            yield replace(ask, prompt=prompt)
