"""The one way from conditions to judged responses."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

from icl_engine.choices import ReadingName
from icl_engine.evaluation.condition import Condition
from icl_engine.execution.session import Answer, Ask, Session
from icl_engine.results.responses import Ranking, Response
from icl_engine.scoring.parsing.labels import ISIF
from icl_engine.scoring.ranking import mean_logprobs, probabilities
from icl_engine.scoring.scorers.base import Judgement
from icl_engine.tasks.sampling import take
from icl_engine.tasks.task import Example, Task, by_category, category_of


@dataclass(frozen=True)
class Pass:
    """One condition's judged answers to the test examples."""

    condition: Condition  # with its calibration offsets
    queries: Sequence[Example]
    examples: Sequence[Example]  # the queries in the condition's label words
    answers: Sequence[Answer]
    judgements: Mapping[ReadingName, Sequence[Judgement | None]]  # None where no response came
    responses: Sequence[Response]
    reference_answers: Sequence[Answer] = ()
    training_accuracy: Mapping[ReadingName, float] | None = None  # on the reference rows


def evaluate(
    session: Session,
    conditions: Sequence[Condition],
    examples: Sequence[Example],
    reference: Sequence[Example] = (),
    stage: str = "Answering",
    split: str = "test",
) -> list[Pass]:
    """Ask about every example under every condition, and judge each answer once in each reading.

    All the requests go to the session together, so that they share their prefixes. `reference` holds the training
    rows on which a condition that ranks labels is calibrated. `stage` names the progress bar.
    """
    calibrating = _answered_ahead(session, conditions, reference)
    ready = [_calibrated(x, reference, calibrating[x]) if x in calibrating else x for x in conditions]
    later = [reference if x.ranks and x not in calibrating else () for x in conditions]
    asks = (ask for x, rows in zip(ready, later, strict=True) for ask in requests(x, examples, rows, split))
    given, passes = iter(session.answer(asks, stage)), []
    for condition, rows in zip(conditions, later, strict=True):
        answers = condition.read(examples, given)
        on_reference = _on_reference(condition).read(rows, given) if rows else calibrating.get(condition, [])
        passes.append(_judged(condition, examples, answers, reference, on_reference))
    return passes


def _answered_ahead(
    session: Session, conditions: Sequence[Condition], reference: Sequence[Example]
) -> dict[Condition, list[Answer]]:
    """Answer the `reference` rows of the conditions that need their offsets before they can drop any label."""
    ahead = [x for x in conditions if x.drops_labels and "calibrated" in x.readings]
    if not (ahead and reference):
        return {}
    given = iter(session.answer((ask for x in ahead for ask in _reference_asks(x, reference)), "Calibrating"))
    return {condition: _on_reference(condition).read(reference, given) for condition in ahead}


def _calibrated(condition: Condition, reference: Sequence[Example], answers: Sequence[Answer]) -> Condition:
    categories = [category_of(condition.task, row) for row in reference]
    return replace(
        condition, offsets=mean_logprobs([answer.label_logprobs for answer in answers], categories)
    )


def _judged(
    condition: Condition,
    examples: Sequence[Example],
    answers: Sequence[Answer],
    reference: Sequence[Example],
    calibrating: Sequence[Answer],
) -> Pass:
    """Calibrate a condition on its answers to the `reference` rows, if it has any, and judge its `answers`."""
    if not calibrating:
        return judge(condition, examples, answers)
    if "calibrated" in condition.readings:
        condition = _calibrated(condition, reference, calibrating)
    accuracy = None
    if condition.chooses_reading:
        judged = judge(condition, reference, calibrating).judgements
        accuracy = {name: fmean(x.score if x else 0 for x in each) for name, each in judged.items()}
    return replace(
        judge(condition, examples, answers), reference_answers=calibrating, training_accuracy=accuracy
    )


def requests(
    condition: Condition, examples: Sequence[Example], reference: Sequence[Example] = (), split: str = "test"
) -> Iterator[Ask]:
    """Make the requests that `evaluate` sends for one condition."""
    yield from condition.asks(examples, split)
    if condition.ranks:
        yield from _reference_asks(condition, reference)


def _reference_asks(condition: Condition, reference: Sequence[Example]) -> Iterator[Ask]:
    return _on_reference(condition).asks(reference, "training", writes=condition.chooses_reading)


def _on_reference(condition: Condition) -> Condition:
    """Return the condition without the readings that have no use for the reference rows."""
    kept = tuple(reading for reading in condition.readings if reading not in ("contextual", "channel"))
    return condition if kept == condition.readings else replace(condition, readings=kept)


def judge(condition: Condition, queries: Sequence[Example], answers: Sequence[Answer]) -> Pass:
    """Judge a condition's answers in each of its readings."""
    task, wrote = condition.task, "free" in condition.readings
    examples = condition.format.wording.examples(queries)
    judgements: dict[ReadingName, list[Judgement | None]] = {reading: [] for reading in condition.readings}
    responses = []
    for index, (example, answer) in enumerate(zip(examples, answers, strict=True)):
        text, rankings = answer.text if wrote else None, {}
        free = None if text is None else task.scorer.judge(example, text, condition.strict)
        for reading, judged in judgements.items():
            if reading == "free":
                judged.append(free)
                continue
            (shares,) = probabilities([condition.label_scores(example, answer, reading)])
            label = task.labels[shares.argmax()]
            score = float(label in example.answers)
            judged.append(Judgement(score, (score,), ISIF, label))
            rankings[reading] = Ranking(label, score, dict(zip(task.labels, shares.tolist(), strict=True)))
        responses.append(
            Response(
                condition=condition.name,
                seed=condition.seed,
                index=index,
                text=example.text,
                answers=list(example.answers),
                group=example.group,
                response=text,
                finish_reason=answer.finish_reason if wrote else "not_asked",
                score=free.score if free else None,
                category=free.category if free else None,
                label=free.label if free else None,
                ranked=rankings.get("ranked"),
                calibrated=rankings.get("calibrated"),
                contextual=rankings.get("contextual"),
                channel=rankings.get("channel"),
                order=condition.order,
                went_on=True if answer.finish_reason == "length" and answer.went_on else None,
            )
        )
    return Pass(condition, queries, examples, answers, judgements, responses)


def reference_rows(
    task: Task, pool: Sequence[Example], test: Sequence[Example], count: int, seed: int
) -> list[Example]:
    """Draw up to `count` rows of `pool` for each category that is tested, without a look at their labels."""
    pools = by_category(task, pool)
    return [row for name in by_category(task, test) for row in take(pools.get(name, ()), count, seed)]
