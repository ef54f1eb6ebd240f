"""The figures of responses that a test writes, and the prompts of a plan."""

from icl_engine.evaluation.prompt_format import PromptFormat
from icl_engine.scoring import summary
from icl_engine.scoring.draws import Draws
from icl_engine.tasks.wording import Wording


def draws_of(task, examples, runs, strict=False, repeats=1):
    """`runs` holds a list of responses for each pass."""
    judged = [
        [
            None if text is None else task.scorer.judge(x, text, strict)
            for x, text in zip(examples, run, strict=True)
        ]
        for run in runs
    ]
    return Draws(judged, repeats)


def summarise(task, examples, runs, baseline=None, strict=False, repeats=1):
    before = baseline and draws_of(task, examples, baseline, strict)
    return summary.summarise(task.scorer, examples, draws_of(task, examples, runs, strict, repeats), before)


def gain_over_control(task, examples, runs, controls):
    own, control = (
        draws_of(task, examples, runs, True),
        draws_of(task, examples, controls, True, len(controls) // len(runs)),
    )
    return summary.gain_between(task.scorer, examples, own, control, is_control=True)


def judge(task, example, response, strict=False):
    return task.scorer.judge(example, response, strict)


def prompts_of(task, plan, placement="turns"):
    return list(PromptFormat(Wording(task), placement).prompts(plan))
