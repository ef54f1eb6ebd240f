"""From a condition's judged passes to its row of results."""

import json
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any, Self

from icl_engine.choices import ReadingName
from icl_engine.evaluation.condition import Condition
from icl_engine.evaluation.evaluate import Pass
from icl_engine.execution.session import Session
from icl_engine.results.row import Row
from icl_engine.results.run import RUN_LIBRARIES, TaskRecord, stamp
from icl_engine.scoring.draws import Draws
from icl_engine.scoring.parsing.thinking import is_unfinished
from icl_engine.scoring.rarity import rare_labels
from icl_engine.scoring.scorers.base import Judgement
from icl_engine.scoring.summary import Gain, gain_between, summarise
from icl_engine.tasks.demonstrations.choosing import is_by_similarity
from icl_engine.tasks.task import Task


@dataclass(frozen=True)
class Evaluated:
    """All the passes of one condition. Each seed has `repeats` of them in a row, as `Draws` describes."""

    passes: Sequence[Pass]
    repeats: int = 1
    repeats_are_sampled: bool = True

    @classmethod
    def of_seeds(cls, each: Sequence[Self]) -> Self:
        """Join runs that differ in their seed alone."""
        return replace(each[0], passes=[one for seed in each for one in seed.passes])

    @property
    def condition(self) -> Condition:
        """The condition under its first seed and order."""
        return self.passes[0].condition

    def draws(self, reading: ReadingName = "free") -> Draws:
        return Draws([one.judgements[reading] for one in self.passes], self.repeats, self.repeats_are_sampled)

    def gain_over(self, other: Self, reading: ReadingName = "free", is_control: bool = False) -> Gain:
        """Compute the gain of the free reading over another condition in the given reading."""
        scorer, examples = self.condition.task.scorer, self.passes[0].examples
        return gain_between(scorer, examples, self.draws(), other.draws(reading), is_control=is_control)

    def row(self, baseline: Self, reading: ReadingName, **description: Any) -> Row:
        """Measure the condition from its baseline in one reading. `description` holds further fields of the row."""
        condition, answers = self.condition, [answer for one in self.passes for answer in one.answers]
        summary = summarise(
            condition.task.scorer, self.passes[0].examples, self.draws(reading), baseline.draws(reading)
        )
        written = answers if reading == "free" else []  # under a ranking, nothing that the model wrote counts
        asked = [x for answer in answers for x in answer.channel] if reading == "channel" else answers
        description |= self._against_vote(reading)
        if trained := [one.training_accuracy[reading] for one in self.passes if one.training_accuracy]:
            description["training_accuracy"] = fmean(trained)
        return Row(
            **(summary if condition.uses_model else summary.without_forms()).model_dump(exclude_unset=True),
            condition=condition.name,
            reading=reading,
            measured_from=baseline.condition.name,
            cut=sum(answer.is_cut for answer in written),
            unfinished_thinking=sum(is_unfinished(answer.text or "") for answer in written),
            prompt_tokens=sum((0 if written else x.echoed_tokens) or x.prompt_tokens for x in asked),
            completion_tokens=sum(answer.completion_tokens for answer in written),
            **description,
        )

    def _against_vote(self, reading: ReadingName) -> dict[str, Any]:
        """Return the row's fields on what copying the demonstrations' labels would score, if it retrieves them."""
        scorer, selector, examples = (
            self.condition.task.scorer,
            self.condition.selector,
            self.passes[0].examples,
        )
        own = self.draws(reading)
        if not (scorer.classifies and selector.shots and is_by_similarity(selector.choice) and own.complete):
            return {}
        # An example that the model left without a response is left out of the vote too.
        judged = [
            [x and vote for x, vote in zip(one.judgements[reading], _votes(one), strict=True)]
            for one in self.passes
        ]
        votes = Draws(judged, self.repeats, self.repeats_are_sampled)
        level, gain = summarise(scorer, examples, votes), gain_between(scorer, examples, own, votes)
        return {"vote": level.accuracy, "vote_interval": level.interval, "versus_vote": gain}


def _votes(one: Pass) -> Iterator[Judgement]:
    """Judge the commonest label of each query's demonstrations. The most similar one decides a tie."""
    condition = one.condition
    for example, shown in zip(one.examples, condition.selector.nearest_first(one.queries), strict=True):
        labels = Counter(x.answers[0] for x in condition.format.wording.examples(shown))
        yield condition.task.scorer.judge(example, labels.most_common(1)[0][0], strict=True)


def rare_labels_of(task: Task) -> list[str]:
    """Return the labels that are rare among a task's training rows, if each row has one label."""
    return rare_labels(row.answers[0] for row in task.train) if task.scorer.ranks else []


def run_header(session: Session, task: Task, options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the fields of `RunResults` that say what was run."""
    config = {"model": session.name, "task": task.name, **options, "model_identity": session.identity}
    return {
        **stamp(RUN_LIBRARIES),
        "model": session.name,
        "revision": session.revision,
        "commit": session.commit,
        "backend": session.backend,
        "task": TaskRecord.model_validate({name: getattr(task, name) for name in TaskRecord.model_fields}),
        "rare_labels": rare_labels_of(task),
        "config": json.loads(json.dumps(config, default=str)),
    }
