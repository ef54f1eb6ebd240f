"""The conditions that the options of the decomposition experiment expand to."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product
from math import factorial
from typing import Any, NamedTuple

from icl_engine.arguments import suggestion
from icl_engine.choices import ORIGINAL, SETTINGS
from icl_engine.errors import ArgumentError
from icl_engine.experiments.compare.own_options import choices_of, label_words_of, mask_sources, templates_of
from icl_engine.methods.options import CompareOptions
from icl_engine.options import listed
from icl_engine.tasks.demonstrations.choosing import Choice, is_by_similarity, is_seeded, reads_gold_label
from icl_engine.tasks.demonstrations.own_choice import OwnChoice
from icl_engine.tasks.task import Task
from icl_engine.tasks.wording import Wording


@dataclass(frozen=True, eq=False)
class Framing:
    """The form of a prompt, whatever it holds."""

    placement: str | None  # None where the run chooses it
    template: str  # by name
    label_words: str
    wording: Wording
    name: str  # of whatever sets it apart from the run's others


@dataclass(frozen=True)
class Condition:
    framing: Framing
    setting: str
    demos: Choice | None = None
    shots: int = 0
    style: str = ORIGINAL
    mask: str | None = None

    @property
    def content(self) -> str:
        """Its name, but for the framing."""
        words = [self.setting]
        if self.demos:
            words.append(f"{self.demos} {self.shots}-shot")
        if self.style != ORIGINAL:
            words.append(self.style)
        if self.mask:
            words.append(f"with mask {self.mask}")
        return " ".join(words)

    @property
    def name(self) -> str:
        return f"{self.content} ({self.framing.name})" if self.framing.name else self.content

    @property
    def lists_labels(self) -> bool:
        return self.setting in ("di", "di+icl")

    @property
    def is_random(self) -> bool:
        return self.setting == "wrong-labels" or is_seeded(self.demos)

    @property
    def uses_gold_label(self) -> bool:
        return reads_gold_label(self.demos)

    @property
    def suits_new_texts(self) -> bool:
        """Of retrieved demonstrations, only those that the test rows drew are restyled. No function is stored."""
        if self.uses_gold_label or isinstance(self.demos, OwnChoice):
            return False
        return not is_by_similarity(self.demos) or self.style == ORIGINAL


class Run(NamedTuple):
    """One pass over the test rows."""

    condition: Condition
    seed: int
    order: int | None  # of the demonstrations, where there are several


class Design:
    def __init__(self, task: Task, options: CompareOptions) -> None:
        self.options, self.choices, self.masks = (
            options,
            choices_of(options.demos),
            mask_sources(options.masks),
        )
        self.templates, self.words = templates_of(options.template), label_words_of(options.label_words, task)
        self.framings = self._framings(task)
        self.asked = self._conditions(listed(options.settings))
        self._baseline, self._is_fixed = self._named_baseline()
        self.baselines = list(dict.fromkeys(map(self.baseline_of, self.asked)))
        self.conditions = list(dict.fromkeys([*self.baselines, *self.asked]))
        self.runs = [run for condition in self.conditions for run in self.runs_of(condition)]

    def _framings(self, task: Task) -> list[Framing]:
        placements = self.options.each_placement or (None,)
        wordings = {
            (template, words): Wording(task, self.templates[template], self.words[words])
            for template, words in product(self.templates, self.words)
        }
        framings = []
        for placement, (template, words) in product(placements, wordings):
            names = (
                (placement, placements),
                ("original template" if template == ORIGINAL else template, self.templates),
                (f"{words} labels", self.words),
            )
            name = ", ".join(str(part) for part, axis in names if len(axis) > 1)
            framings.append(Framing(placement, template, words, wordings[template, words], name))
        return framings

    def _conditions(self, settings: Sequence[str]) -> list[Condition]:
        options, conditions = self.options, []
        for framing, setting in product(self.framings, settings):
            plain = [Condition(framing, setting)]
            if setting not in ("zero-shot", "di"):
                shown = product(self.choices, listed(options.shots), listed(options.styles))
                plain = [Condition(framing, setting, *each) for each in shown]
            conditions += [
                replace(condition, mask=mask) for condition in plain for mask in (None, *self.masks)
            ]
        return conditions

    def _named_baseline(self) -> tuple[Condition, bool]:
        """It need not be among the settings. Named with a framing, it serves the conditions of every other too."""
        name, known = self.options.baseline, self._conditions(SETTINGS)
        first = [each for each in known if each.framing is self.framings[0]]
        found = [x for x in first if name == x.content or (name == x.setting and not x.mask)]
        if len(found) > 1:
            raise ArgumentError(
                f"the baseline {name} is several conditions; name one: {', '.join(x.content for x in found)}"
            )
        if found:
            return found[0], False
        if not (found := [each for each in known if name == each.name]):
            advice = suggestion(str(name), [each.name for each in known])
            raise ArgumentError(f"the baseline {name!r} is no condition; {advice}")
        return found[0], True

    def baseline_of(self, condition: Condition) -> Condition:
        """It always has the condition's label words, since one reader reads both."""
        own, named = condition.framing, self._baseline.framing
        if not self._is_fixed:
            return replace(self._baseline, framing=own)
        wanted = named.placement, named.template, own.label_words
        framing = next(x for x in self.framings if (x.placement, x.template, x.label_words) == wanted)
        return replace(self._baseline, framing=framing)

    def seeds_of(self, condition: Condition) -> tuple[int, ...]:
        """One serves where nothing is random."""
        seeds = self.options.each_seed
        return seeds if condition.is_random or self.options.temperature else seeds[:1]

    def orders_of(self, condition: Condition) -> int:
        """As many as were asked for, or all that there are."""
        return min(self.options.orders, factorial(min(condition.shots, self.options.orders)))

    def runs_of(self, condition: Condition) -> list[Run]:
        orders = range(count) if (count := self.orders_of(condition)) > 1 else [None]
        return [Run(condition, seed, order) for seed in self.seeds_of(condition) for order in orders]

    def config(self, placement: str) -> dict[str, Any]:
        """What results record of the options that are no plain values. `placement` is the one that the run chose."""
        options = self.options
        return {
            "placement": options.each_placement if len(options.each_placement) > 1 else placement,
            "demos": list(map(str, self.choices)),
            "template": None if options.template is None else self.templates,
            "label_words": None if options.label_words is None else self.words,
            "masks": list(self.masks) or None,
        }
