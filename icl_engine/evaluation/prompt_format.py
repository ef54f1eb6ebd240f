"""How a condition writes its prompts, and where the answer ends in what the model writes back."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache

from icl_engine.errors import ArgumentError
from icl_engine.execution.session import Answer, Opening, Reuse, Session
from icl_engine.tasks.channel import LabelFirst
from icl_engine.tasks.demonstrations.plan import DemonstrationPlan
from icl_engine.tasks.parts import Turn
from icl_engine.tasks.prompts import Messages, build_turns, cut_continuation, join_turns, without_ending
from icl_engine.tasks.task import Example, end_of_answer
from icl_engine.tasks.wording import Wording

_UNLIKE_TEXTS = "the", "1"  # no tokenizer begins them with the same token, unless that is a space


@dataclass(frozen=True)
class PromptFormat:
    wording: Wording
    placement: str
    lists_labels: bool = False  # whether the instruction is the detailed one

    def prompts(self, plan: DemonstrationPlan) -> Iterator[Messages | str]:
        return map(self._prompt, plan.queries, plan.shown)

    def turns(self, plan: DemonstrationPlan) -> Iterator[list[Turn]]:
        """Yield each of the plan's prompts in the pieces that it is joined from."""
        return map(self._turns, plan.queries, plan.shown)

    def _prompt(self, query: Example, shown: Sequence[Example]) -> Messages | str:
        return join_turns(self.wording.task, self._turns(query, shown))

    def _turns(self, query: Example, shown: Sequence[Example]) -> list[Turn]:
        wording = self.wording
        return build_turns(wording.task, query, wording.examples(shown), self.placement, self.lists_labels)

    def reuses(self, plan: DemonstrationPlan) -> Iterator[Reuse | None]:
        """Yield how each prompt's demonstrations are encoded apart from it, or None if they are not."""
        opening = cache(self._opening)
        for index, shown in enumerate(plan.shown):
            if not plan.contexts:
                yield None
                continue
            pairs = zip(shown, plan.contexts[index], strict=True)
            yield Reuse(
                opening(()), tuple((opening(context), opening((*context, x))) for x, context in pairs)
            )

    def _opening(self, shown: tuple[Example, ...]) -> Opening:
        texts = map(self.as_every_input, _UNLIKE_TEXTS)
        first, second = (self._prompt(x, (*shown, x)) for x in (Example(text, (text,)) for text in texts))
        return Opening((first, second))

    def as_every_input(self, text: str) -> str:
        """Return the text of an example that has `text` as each of the task's inputs."""
        names = self.wording.task.input_names
        return "\n".join(f"{name}: {text}" for name in names) if len(names) > 1 else text

    def label_first(self, plan: DemonstrationPlan) -> tuple["PromptFormat", DemonstrationPlan]:
        """Return the format and the plan of the channel reading, with a query for each of `plan`'s and each label."""
        wording, turn = self.wording, LabelFirst(self.wording.task, self.placement)

        @cache
        def turned(shown: tuple[Example, ...]) -> tuple[Example, ...]:
            return tuple(turn.example(x, x.answers[0]) for x in wording.examples(shown))

        queries = [turn.example(query, label) for query in plan.queries for label in wording.words]
        shown = [turned(own) for own in plan.shown for _ in wording.words]
        contexts = plan.contexts and [list(map(turned, own)) for own in plan.contexts for _ in wording.words]
        return replace(self, wording=Wording(turn.task)), DemonstrationPlan(queries, shown, contexts)

    @property
    def end_of_answer(self) -> str:
        """The text that follows an answer in a plain prompt."""
        return end_of_answer(self.wording.task)

    @property
    def stops(self) -> tuple[str, ...]:
        """The texts at which a response can be stopped. A chat ends its own turn."""
        return (self.end_of_answer,) if self.placement == "plain" else ()

    def trimmed(self, answer: Answer, was_stopped: bool) -> Answer:
        """Remove what follows the answer itself: a template's ending, and in plain text any further example."""
        if not answer.text:
            return answer
        task, text = self.wording.task, answer.text
        cut = cut_continuation(task, text, answer.is_cut) if self.placement == "plain" else text
        went_on = cut.rstrip() != text.rstrip()
        return replace(
            answer, text=without_ending(task, text if was_stopped and not went_on else cut), went_on=went_on
        )


def placement_for(session: Session, given: str | None, usual: str) -> str:
    """Return the `given` placement or else the `usual` one, but `plain` for a model that takes no chats."""
    if session.takes_chats:
        return given or usual
    if given in (None, "plain"):
        return "plain"
    taker = "a completions API" if session.is_paid else f"{session.name} has no chat template, so it"
    raise ArgumentError(f"{taker} takes the placement plain, not {given}")


def plain_note(session: Session, given: str | Sequence[str] | None) -> str | None:
    if given or session.takes_chats or session.is_paid:
        return None
    return f"{session.name} has no chat template, so its prompts are plain text (the placement plain)."
