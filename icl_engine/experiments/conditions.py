"""The conditions that the options of the decomposition experiment expand to."""

from dataclasses import dataclass, replace
from itertools import product

from icl_engine.arguments import suggestion
from icl_engine.choices import ORIGINAL, SETTINGS
from icl_engine.errors import ArgumentError
from icl_engine.experiments.options import CompareOptions
from icl_engine.options import listed


@dataclass(frozen=True)
class Condition:
    setting: str
    demos: str | None = None
    shots: int = 0
    style: str = ORIGINAL

    @property
    def name(self) -> str:
        shown = f" {self.demos} {self.shots}-shot" if self.demos else ""
        return self.setting + shown + ("" if self.style == ORIGINAL else f" {self.style}")

    @property
    def lists_labels(self) -> bool:
        return self.setting in ("di", "di+icl")

    @property
    def is_random(self) -> bool:
        return self.setting == "wrong-labels" or str(self.demos).endswith("random")

    @property
    def uses_gold_label(self) -> bool:
        return str(self.demos).startswith(("homo", "hetero"))

    @property
    def suits_new_texts(self) -> bool:
        """Of retrieved demonstrations, only those that the test rows drew are restyled."""
        return not self.uses_gold_label and (self.demos != "retrieval" or self.style == ORIGINAL)


def conditions_of(options: CompareOptions) -> list[Condition]:
    conditions = []
    for setting in listed(options.settings):
        if setting in ("zero-shot", "di"):
            conditions.append(Condition(setting))
        else:
            shown = product(listed(options.demos), listed(options.shots), listed(options.styles))
            conditions += [Condition(setting, demos, shots, style) for demos, shots, style in shown]
    return conditions


def baseline_of(options: CompareOptions) -> Condition:
    """It is named in full, or by a setting that has one condition. It need not be among the settings."""
    known = conditions_of(replace(options, settings=SETTINGS))
    found = [each for each in known if options.baseline in (each.name, each.setting)]
    if len(found) > 1:
        raise ArgumentError(
            f"the baseline {options.baseline} is several conditions; name one: {', '.join(x.name for x in found)}"
        )
    if not found:
        advice = suggestion(str(options.baseline), [each.name for each in known])
        raise ArgumentError(f"the baseline {options.baseline!r} is no condition; {advice}")
    return found[0]


def seeds_of(condition: Condition, options: CompareOptions) -> tuple[int, ...]:
    """One run serves where nothing is random."""
    return options.each_seed if condition.is_random or options.temperature else options.each_seed[:1]
