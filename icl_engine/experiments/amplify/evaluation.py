"""Testing a mask beside its baselines: what each row of `amplify` is asked, and its figures."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from icl_engine.errors import PromptError, TaskError
from icl_engine.evaluation.judging import MASKED, WITHOUT_A_MODEL, Judge, ReadRuns
from icl_engine.evaluation.readings import Answered, Readings, rows_of_each_category
from icl_engine.evaluation.recipes import Ingredients, shown_by_category, strangers
from icl_engine.evaluation.recording import asked_as, endings_of, usage_of
from icl_engine.evaluation.token_limit import TokenLimit
from icl_engine.execution.local.session import EngineSession
from icl_engine.execution.session import Answer, Ask, Intervention, Session
from icl_engine.experiments.amplify.baselines import Baselines
from icl_engine.methods.controls import controls
from icl_engine.methods.options import AmplifyOptions
from icl_engine.methods.training import Form
from icl_engine.results.run import AmplifyRow, Response
from icl_engine.runtime.sampling import Decoding
from icl_engine.scoring.control import DRAWS
from icl_engine.scoring.ranking import CALIBRATION_ROWS
from icl_engine.tasks.demonstrations.plan import DemonstrationPlan
from icl_engine.tasks.demonstrations.retrieval import Retriever
from icl_engine.tasks.task import Example, Task, category_of

Interventions = Mapping[str, Intervention | None]  # by category
Answers = dict[str, list[Answered]]  # by row, for each draw


class _Plans(NamedTuple):
    test: DemonstrationPlan
    training: DemonstrationPlan  # of the reference rows


Prompted = Mapping[str, _Plans]  # by row


class Evaluation:
    def __init__(
        self, task: Task, test: Sequence[Example], options: AmplifyOptions, retriever: Retriever
    ) -> None:
        self.task, self.test, self.options = task, test, options
        self.few_shot = DemonstrationPlan.choose(task, test, options.shots, options.seed)
        self.judge, self.readings = Judge(task, test), self._readings()
        self.baselines = Baselines(task, test, options, retriever) if task.kind == "labels" else None

    def _readings(self) -> Readings:
        task, names = self.task, self.options.each_reading
        if task.kind != "labels" or names == ("free",):
            return Readings(task, ("free",), strict=True)
        count = min(CALIBRATION_ROWS, self.options.training_rows(len(task.labels)) or CALIBRATION_ROWS)
        rows = rows_of_each_category(task, task.train, self.test, count, self.options.seed)
        return Readings(task, names, strict=True, reference_rows=rows)

    @cached_property
    def _few_shot_plans(self) -> _Plans:
        rows, options = self.readings.reference_rows, self.options
        return _Plans(self.few_shot, DemonstrationPlan.choose(self.task, rows, options.shots, options.seed))

    def prompted(self, session: Session, retrieve: bool = True) -> tuple[Prompted, str | None]:
        """The rows that the model answers, and why retrieval is not among them, if so."""
        splits, few_shot = (self.test, self.readings.reference_rows), self._few_shot_plans
        zero_shot = _Plans(*(DemonstrationPlan.choose(self.task, rows) for rows in splits))
        rows = {"zero-shot": zero_shot, "few-shot": few_shot, "amplified": zero_shot, "random": zero_shot}
        if not self.baselines:
            return rows, None
        if retrieve and self.baselines.encoder_note:
            return rows, self.baselines.encoder_note
        try:
            retrieved = _Plans(*(self.baselines.retrieved(each, retrieve) for each in splits))
            self._check_lengths(session, "retrieval", retrieved)
        except (PromptError, TaskError) as error:
            return rows, f"The baseline retrieval is left out: {error}"
        return rows | {"retrieval": retrieved}, None

    def asks(
        self, form: Form, row: str, plans: _Plans, limit: TokenLimit, applied: Interventions | None = None
    ) -> Iterator[Ask]:
        """The test rows, then the reference rows, where only a baseline writes: its reading is chosen on them."""
        for split, plan in zip(plans._fields, plans, strict=True):
            writes = split == "test" or row not in MASKED
            decoding = Decoding(limit.tokens, stop=form.stops) if writes else Decoding(0)
            for index, (example, prompt) in enumerate(
                zip(plan.queries, plan.prompts(form.placement), strict=True)
            ):
                yield Ask(
                    f"{asked_as(split, index, example)}, {row}",
                    prompt,
                    decoding,
                    applied[category_of(self.task, example)] if applied else None,
                    labels=self.readings.labels,
                )

    def _check_lengths(self, session: Session, row: str, plans: _Plans) -> None:
        for ask in self.asks(Form.of(session, self.task, self.options), row, plans, TokenLimit(1)):
            session.prompt_length(ask)

    def check(self, session: Session) -> None:
        """That the few-shot prompts fit."""
        self._check_lengths(session, "few-shot", self._few_shot_plans)

    def answers(
        self, session: EngineSession, prompted: Prompted, limit: TokenLimit, found: Interventions
    ) -> Answers:
        """Of the prompted rows, then of the baselines with no language model."""
        seed, layers = self.options.seed, self.options.each_layer
        form = Form.of(session, self.task, self.options)
        drawn = {name: controls(session, each, seed, layers) for name, each in found.items()}
        draws: dict[str, list[Interventions | None]] = {row: [None] for row in prompted}
        draws["amplified"] = [found]
        draws["random"] = [
            {category: each[draw] for category, each in drawn.items()} for draw in range(DRAWS)
        ]
        asks = (
            ask
            for row in draws
            for applied in draws[row]
            for ask in self.asks(form, row, prompted[row], limit, applied)
        )
        given = iter(session.answer(asks, "Testing"))
        answers = {
            row: [Answered.taken(given, self.test, self.readings) for _ in draws[row]] for row in draws
        }
        for row, labels in (self.baselines.answers() if self.baselines else {}).items():
            answers[row] = [Answered([Answer(label, "stop", 0, 0) for label in labels], [])]
        return answers

    def ingredients(self, answers: Answers, fitted: Sequence[Example]) -> dict[str, Ingredients]:
        """Of each row that can label a new text. The mask was `fitted` to those rows."""
        options, queries = self.options, strangers(self.task, self.test)
        few_shot = DemonstrationPlan.choose(self.task, queries, options.shots, options.seed)
        found = {
            "zero-shot": Ingredients(),
            "few-shot": Ingredients(shown=shown_by_category(few_shot)),
            "amplified": Ingredients(fitted=fitted),
            "random": Ingredients(),
        }
        if self.baselines and "retrieval" in answers:
            found["retrieval"] = Ingredients(pool=self.baselines.pool, shots=options.shots)
        found = {
            row: replace(x, offsets=self.readings.offsets(answers[row][0].reference))
            for row, x in found.items()
        }
        if self.baselines and "embeddings" in answers:
            found["embeddings"] = Ingredients(fitted=self.baselines.rows)
        return found

    def responses(self, answers: Answers) -> list[Response]:
        responses = []
        for row, draws in answers.items():
            readings = replace(self.readings, names=("free",)) if row in WITHOUT_A_MODEL else self.readings
            for draw, answered in enumerate(draws):
                responses += readings.responses(row, draw if row == "random" else None, self.test, *answered)
        return responses

    def row(
        self, row: str, draws: Sequence[Answered], runs: Mapping[str, ReadRuns], mask_labels: int
    ) -> AmplifyRow:
        labels = {"few-shot": len(self.few_shot.demonstrations), "amplified": mask_labels}
        if self.baselines:
            labels |= {"retrieval": len(self.baselines.pool), "embeddings": len(self.baselines.rows)}
        every, reference = [answer for draw in draws for answer in draw.test], draws[0].reference
        return AmplifyRow(
            condition=row,
            labels_used=labels.get(row, 0),
            **dict(self.judge.summary(row, runs[row]["free"], runs["zero-shot"]["free"])),
            **dict(usage_of(every)),
            **endings_of(every),
            readings=self.judge.readings(row, runs[row], runs["zero-shot"]),
            training_accuracy=self.readings.training_accuracy(reference)
            if reference and row not in MASKED
            else None,
        )
