"""The conditions of `amplify`: the mask, its random control and its baselines."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property

from icl_engine.errors import PromptError, TaskError
from icl_engine.evaluation.baselines import Embeddings, Majority
from icl_engine.evaluation.combined import Combined
from icl_engine.evaluation.condition import Condition
from icl_engine.evaluation.evaluate import reference_rows, requests
from icl_engine.evaluation.token_limit import TokenLimit
from icl_engine.execution.local.session import EngineSession
from icl_engine.execution.session import Intervention, Session
from icl_engine.methods.controls import controls
from icl_engine.methods.favouring import favoured
from icl_engine.methods.options import AmplifyOptions
from icl_engine.methods.training import prompt_format
from icl_engine.runtime.sampling import Decoding
from icl_engine.scoring.draws import CONTROL_DRAWS
from icl_engine.scoring.ranking import CALIBRATION_ROWS
from icl_engine.tasks.demonstrations.retrieval import Retriever
from icl_engine.tasks.demonstrations.selector import Selector
from icl_engine.tasks.sampling import take_each_label
from icl_engine.tasks.task import Example, Task, by_category


class AmplifyConditions:
    """Lists the conditions of one run. The baselines read the labels of all the training rows, whatever the method."""

    def __init__(
        self,
        task: Task,
        test: Sequence[Example],
        options: AmplifyOptions,
        retriever: Retriever,
        first: Sequence[Example] = (),
    ) -> None:
        """The rows that come `first` are taken before any are drawn."""
        self.first = first
        self.task, self.test, self.options, self.retriever = task, test, options, retriever
        self.few_shot = Selector(task, options.shots, options.seed, memo={})
        self.train_rows = count = options.training_rows(len(task.labels), len(set(first)))
        self.readings = options.each_reading if task.scorer.ranks else ("free",)
        self.reference: Sequence[Example] = ()
        if self.readings != ("free",):
            most = min(CALIBRATION_ROWS, count or CALIBRATION_ROWS)
            self.reference = reference_rows(task, task.train, test, most, options.seed)
        self._rows, self._pool = self._sample(count), self._sample(count and max(count, options.shots + 1))
        self.labels_used = {
            "few-shot": len(self.few_shot.plan(test).demonstrations),
            "retrieval": len(self._pool),
            "embeddings": len(self._rows),
        }

    def _sample(self, count: int | None) -> tuple[Example, ...]:
        pools, seed = by_category(self.task, self.task.train), self.options.seed
        tested = by_category(self.task, self.test) if self.task.scorer.classifies else ()
        return tuple(
            row
            for name in tested
            for row in take_each_label(self.task, pools.get(name, ()), count, seed, self.first)
        )

    @cached_property
    def _encoder_note(self) -> str | None:
        """A mask needs no encoder, so a run goes on without the default one."""
        cause = self.retriever.unavailable([row.text for row in self._rows])
        return cause and f"The rows retrieval, embeddings and combined are left out: {cause}"

    def _prompted(self, session: Session, limit: TokenLimit, name: str, selector: Selector) -> Condition:
        format = prompt_format(session, self.task, self.options)
        decoding = Decoding(limit.tokens, stop=format.stops)
        return Condition(
            name, format, selector, decoding, readings=self.readings, strict=True, chooses_reading=True
        )

    def _check_lengths(self, session: Session, condition: Condition) -> None:
        for ask in requests(condition, self.test, self.reference):
            session.prompt_length(ask)

    def check(self, session: Session) -> None:
        """Refuse few-shot prompts that do not fit the context."""
        self._check_lengths(session, self._prompted(session, TokenLimit(1), "few-shot", self.few_shot))

    def listed(
        self, session: Session, limit: TokenLimit, retrieve: bool = True
    ) -> tuple[list[Condition], str | None]:
        """List the conditions, with no interventions yet, and say why any baseline is left out.

        Without `retrieve`, random rows stand in for the retrieved ones, so that no encoder loads.
        """
        zero_shot = self._prompted(session, limit, "zero-shot", Selector(self.task))
        masked = replace(zero_shot, name="amplified", chooses_reading=False)
        conditions = [zero_shot, self._prompted(session, limit, "few-shot", self.few_shot), masked]
        conditions += [replace(masked, name="random", seed=draw) for draw in range(CONTROL_DRAWS)]
        if not self.task.scorer.classifies:
            return conditions, None
        plain = Selector(self.task, retriever=self.retriever)
        majority = Majority("majority", zero_shot.format, plain, strict=True)
        if retrieve and self._encoder_note:
            return [*conditions, majority], self._encoder_note
        beside: list[Condition] = [
            Embeddings("embeddings", zero_shot.format, plain, strict=True, fitted=self._rows),
            majority,
        ]
        if self.task.scorer.ranks:
            combined = Combined(
                "combined",
                masked.format,
                plain,
                masked.decoding,
                readings=self.readings,
                strict=True,
                fitted=self._rows,
            )
            beside.insert(0, combined)
        pool, choice = replace(self.task, train=self._pool), "retrieval" if retrieve else "random"
        selector = Selector(pool, self.options.shots, 0, choice, self.retriever, memo={})
        retrieval = self._prompted(session, limit, "retrieval", selector)
        try:
            self._check_lengths(session, retrieval)
        except (PromptError, TaskError) as error:
            return conditions + beside, f"The baseline retrieval is left out: {error}"
        return [*conditions, retrieval, *beside], None

    def with_interventions(
        self,
        session: EngineSession,
        conditions: Sequence[Condition],
        found: Mapping[str, Intervention | None],
        fitted: Sequence[Example],
    ) -> Iterator[Condition]:
        """Give the mask's condition what was `found` on the `fitted` rows, and the control random draws like it."""
        seed, layers = self.options.seed, self.options.each_layer
        drawn = {category: controls(session, each, seed, layers) for category, each in found.items()}
        mask = replace(
            next(x for x in conditions if x.name == "amplified"), interventions=found, fitted=fitted
        )
        mask = favoured(session, mask) if self.options.chosen_method.name == "tuned" else mask
        for condition in conditions:
            if condition.name == "amplified":
                condition = mask
            elif condition.name == "combined":
                condition = replace(condition, interventions=found, favour=mask.favour)
            elif condition.name == "random":
                draw = {category: each[condition.seed or 0] for category, each in drawn.items()}
                condition = replace(condition, interventions=draw)
            yield condition
