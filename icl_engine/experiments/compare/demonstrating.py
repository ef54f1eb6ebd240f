"""The demonstrations of each run of `compare`. Conditions that differ in form alone get the same ones."""

from collections.abc import Sequence
from dataclasses import replace

from icl_engine.choices import ORIGINAL
from icl_engine.errors import TaskError
from icl_engine.evaluation.readings import rows_of_each_category
from icl_engine.evaluation.recipes import Ingredients, shown_by_category, strangers
from icl_engine.experiments.compare.design import Condition, Run
from icl_engine.experiments.compare.rewrites import Rewrites
from icl_engine.scoring.ranking import CALIBRATION_ROWS
from icl_engine.tasks.demonstrations.choosing import Choice, is_by_similarity, stand_in, with_wrong_labels
from icl_engine.tasks.demonstrations.plan import DemonstrationPlan
from icl_engine.tasks.demonstrations.retrieval import Retriever
from icl_engine.tasks.task import Example, Task, category_of, unseen_in_test


class Demonstrating:
    """For one set of queries."""

    def __init__(self, task: Task, queries: Sequence[Example], retriever: Retriever) -> None:
        self.task, self.queries, self.retriever = task, queries, retriever
        self._chosen: dict[tuple[Choice, int, int], DemonstrationPlan] = {}  # by choice, shots and seed

    def chosen(self, run: Run, retrieve: bool = True) -> DemonstrationPlan:
        """In the task's own words. Without `retrieve`, random demonstrations stand in."""
        choice, shots = run.condition.demos or "random", run.condition.shots
        choice = choice if retrieve else stand_in(choice)
        if (key := (choice, shots, run.seed)) not in self._chosen:
            self._chosen[key] = DemonstrationPlan.choose(
                self.task, self.queries, shots, run.seed, choice, self.retriever
            )
        plan = self._chosen[key]
        return plan.with_wrong_labels(run.seed) if run.condition.setting == "wrong-labels" else plan

    def shown(self, run: Run, rewrites: Rewrites | None = None, retrieve: bool = True) -> DemonstrationPlan:
        plan = _restyled(self.chosen(run, retrieve), run.condition, rewrites)
        return plan.in_order(run.order or 0, run.seed).worded(run.condition.framing.wording)

    def ingredients(self, run: Run, rewrites: Rewrites) -> Ingredients:
        """What gives a new text the prompt that this run would."""
        task, (condition, seed, _) = self.task, run
        framing = condition.framing
        found = Ingredients(
            condition.lists_labels, placement=framing.placement, wording=framing.wording, mask=condition.mask
        )
        if is_by_similarity(condition.demos):
            is_wrong = condition.setting == "wrong-labels"
            (pool,) = with_wrong_labels(task, [task.train], seed) if is_wrong else [task.train]
            return replace(found, pool=pool, shots=condition.shots, choice=str(condition.demos))
        plan = Demonstrating(task, strangers(task, self.queries), self.retriever).chosen(run)
        return replace(found, shown=shown_by_category(_restyled(plan, condition, rewrites)))


def _restyled(plan: DemonstrationPlan, condition: Condition, rewrites: Rewrites | None) -> DemonstrationPlan:
    if not rewrites or condition.style == ORIGINAL:
        return plan
    return plan.with_answers({x: new for (style, x), new in rewrites.items() if style == condition.style})


def reference_rows(
    whole: Task, task: Task, test: Sequence[Example], conditions: Sequence[Condition], seed: int
) -> list[Example]:
    """For calibrated reading. They are from the `whole` task, since `task` may have none besides the demonstrations."""
    choices = {(stand_in(x.demos), x.shots) for x in conditions if x.demos and x.shots}

    def have_demonstrations(rows: Sequence[Example]) -> bool:
        try:
            for choice, shots in choices:
                DemonstrationPlan.choose(task, rows, shots, 0, choice)
        except TaskError:  # no row is left to take a query's own place
            return False
        return True

    rows = rows_of_each_category(whole, unseen_in_test(whole), test, CALIBRATION_ROWS, seed)
    if not have_demonstrations(rows):
        rows = [row for row in rows if have_demonstrations([row])]
    if lacking := {category_of(task, x) for x in test} - {category_of(task, x) for x in rows}:
        category = min(lacking)
        where = f"{category} in {task.name}" if category else task.name
        raise TaskError(
            f"calibrated reading needs training inputs besides the demonstrations, and {where} has none"
        )
    return rows
