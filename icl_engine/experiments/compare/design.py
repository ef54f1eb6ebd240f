"""Expanding the options of `compare` into treatments, and finding the baseline of each."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product
from math import factorial
from typing import Any

from icl_engine.arguments import suggestion
from icl_engine.choices import ORIGINAL, RELABELLINGS, REUSED, SELECTED, SETTINGS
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
    """A placement, a template and label words: the form of a prompt, whatever demonstrations it holds."""

    placement: str | None  # None where the run chooses it
    template: str  # by name
    label_words: str
    wording: Wording
    name: str  # of whatever sets it apart from the run's others


@dataclass(frozen=True)
class Treatment:
    """One combination of the options. It becomes a `Condition` under each of its seeds and orders."""

    framing: Framing
    setting: str
    demos: Choice | None = None
    shots: int = 0
    style: str = ORIGINAL
    mask: str | None = None

    @property
    def content(self) -> str:
        """The treatment's name without its framing."""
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
        return self.setting in RELABELLINGS or is_seeded(self.demos)

    @property
    def uses_gold_label(self) -> bool:
        return reads_gold_label(self.demos)

    @property
    def is_approximate(self) -> bool:
        return self.demos == REUSED and self.shots > 0

    @property
    def suits_new_texts(self) -> bool:
        """Whether a recipe can hold the treatment. It holds no function, and rewrites of fixed demonstrations only."""
        if self.uses_gold_label or isinstance(self.demos, OwnChoice):
            return False
        return not is_by_similarity(self.demos) or self.style == ORIGINAL


class Design:
    def __init__(self, task: Task, options: CompareOptions) -> None:
        self.options = options
        self.choices = choices_of(options.demos)
        self.masks = mask_sources(options.masks)
        self.templates, self.words = templates_of(options.template), label_words_of(options.label_words, task)
        self.framings = self._framings(task)
        self.asked = self._treatments(listed(options.settings))
        self._baseline, self._is_fixed = self._named_baseline()
        self.baselines = list(dict.fromkeys(map(self.baseline_of, self.asked)))
        self.treatments = list(dict.fromkeys([*self.baselines, *self.asked]))
        self.selected = [each for each in self.treatments if each.demos == SELECTED and each.shots]
        # Tables list each baseline, asked for or not, before the treatments that are measured from it.
        self.by_baseline = sorted(self.treatments, key=lambda x: self.baselines.index(self.baseline_of(x)))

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

    def _treatments(self, settings: Sequence[str]) -> list[Treatment]:
        options, treatments = self.options, []
        for framing, setting in product(self.framings, settings):
            plain = [Treatment(framing, setting)]
            if setting not in ("zero-shot", "di"):
                shown = product(self.choices, listed(options.shots), listed(options.styles))
                plain = [Treatment(framing, setting, *each) for each in shown]
            treatments += [
                replace(treatment, mask=mask) for treatment in plain for mask in (None, *self.masks)
            ]
        return treatments

    def _named_baseline(self) -> tuple[Treatment, bool]:
        """Find the baseline, which need not be among the settings, and say whether its name fixes its framing."""
        name, known = self.options.baseline, self._treatments(SETTINGS)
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

    def baseline_of(self, treatment: Treatment) -> Treatment:
        """Return the baseline of a treatment. It has the same label words, since one reader reads both."""
        own, named = treatment.framing, self._baseline.framing
        if not self._is_fixed:
            return replace(self._baseline, framing=own)
        wanted = named.placement, named.template, own.label_words
        framing = next(x for x in self.framings if (x.placement, x.template, x.label_words) == wanted)
        return replace(self._baseline, framing=framing)

    def is_drawn(self, treatment: Treatment) -> bool:
        return treatment.is_random or bool(self.options.temperature)

    def seeds_of(self, treatment: Treatment) -> tuple[int, ...]:
        return self.options.each_seed[: None if self.is_drawn(treatment) else 1]

    def orders_of(self, treatment: Treatment) -> int:
        """Return the number of orders that was asked for, or of all that there are if that is less."""
        return min(self.options.orders, factorial(min(treatment.shots, self.options.orders)))

    def draws_of(self, treatment: Treatment) -> list[tuple[int, int | None]]:
        """List the seed and order of each pass over the test rows. The order is None where there is only one."""
        orders = range(count) if (count := self.orders_of(treatment)) > 1 else [None]
        return list(product(self.seeds_of(treatment), orders))

    def config(self, placement: str) -> dict[str, Any]:
        """Return the options that are no plain values as results record them. The run chose the `placement`."""
        options = self.options
        return {
            "placement": options.each_placement if len(options.each_placement) > 1 else placement,
            "demos": list(map(str, self.choices)),
            "template": None if options.template is None else self.templates,
            "label_words": None if options.label_words is None else self.words,
            "masks": list(self.masks) or None,
        }
