"""The one response reader: which label a response gives, and whether in a listed form."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Final, Literal, NamedTuple

import regex

from icl_engine.scoring.parsing.matching import normalise
from icl_engine.scoring.parsing.mentions import Forms, Mention
from icl_engine.scoring.parsing.thinking import without_thinking
from icl_engine.scoring.parsing.words import fold

Category = Literal["isif", "isoof", "oos", "ifoos", "oof"]  # the last two are of span tasks
ISIF: Final = "isif"
ISOOF: Final = "isoof"
OOS: Final = "oos"

_NO_FORMS: Mapping[str, Sequence[str]] = {}
_LEAST_LISTED = 3
_JOINT = regex.compile(r"(?<=\p{L})[_ -]+(?=[\p{L}\d])|(?<=\d)[_ -]+(?=\p{L})|(?<=\p{Ll})(?=\p{Lu})")


class Reading(NamedTuple):
    """What a response says.

    `category` is "isif" for a label in the expected form, "isoof" for a label said another way, and "oos" for none.
    `label` is the label that the response gives, or None. For a `multi-label` task it is the set, as one text.
    """

    category: str
    label: str | None


class Reader:
    """Reads responses by a task's label words, their formats (ISIF) and their synonyms (ISOOF).

    A label's replies, such as "yes", are ISOOF only where they open a response that has no other form.
    A line that opens with one of `input_names` repeats or invents an input, and gives no answer. Nor does thinking.
    """

    def __init__(
        self,
        labels: Sequence[str] = (),
        formats: Mapping[str, Sequence[str]] = _NO_FORMS,
        synonyms: Mapping[str, Sequence[str]] = _NO_FORMS,
        replies: Mapping[str, Sequence[str]] = _NO_FORMS,
        input_names: Sequence[str] = (),
    ) -> None:
        self.labels = tuple(labels)
        self._exact = {normalise(label): label for label in labels}
        self._replies = {normalise(fold(x)): label for label, listed in replies.items() for x in listed}
        by_rising_rank: list[tuple[str, Mapping[str, Sequence[str]]]] = [
            (ISOOF, _respellings(labels)),
            (ISOOF, synonyms),
            (ISIF, formats),
            (ISIF, {label: [label] for label in labels}),
        ]
        self._readings = {
            fold(form): Reading(category, label)
            for category, listed in by_rising_rank
            for label, forms in listed.items()
            for form in forms
        }
        self._input_names = {fold(name) for name in input_names} - self._readings.keys()
        self._forms = Forms(self._readings)

    def read(self, response: str, strict: bool = False) -> Reading:
        """Find the label that a response gives. With `strict`, only an exact match of a label word is ISIF."""
        response = without_thinking(response)
        if (label := self.exact_label(response)) is not None:
            return Reading(ISIF, label)
        reading = self._search("\n".join(line for line in response.split("\n") if not self.is_input(line)))
        return Reading(ISOOF, reading.label) if strict and reading.label is not None else reading

    def exact_label(self, text: str) -> str | None:
        return self._exact.get(normalise(text))

    def mentions_a_label(self, text: str) -> bool:
        return any(self._forms.mentions(text))

    def affirmed(self, text: str) -> Iterator[Reading]:
        """Yield the reading of each mention of a label, unless it is negated or one of some joined by "or"."""
        for items in self._forms.lists(text):
            if not items[0].negated and not any(each.joint == "or" for each in items[1:]):
                yield from (self._readings[each.form] for each in items)

    def label_named(self, name: str) -> str | None:
        """Return the label whose word, format or synonym is the whole of `name`."""
        reading = self._readings.get(fold(name))
        return reading.label if reading else None

    def is_input(self, line: str) -> bool:
        name, _, rest = line.partition(":")
        return fold(name) in self._input_names and self.label_named(normalise(rest)) is None

    def _outside_lists(self, response: str) -> Iterator[Mention]:
        """Yield the mentions of labels, but for those that only repeat the list of labels, and so choose none.

        Such a list names all the labels, or at least three where the token limit may have cut it, each in its turn.
        """
        for items in self._forms.lists(response):
            named = [self._readings[mention.form].label for mention in items]
            count, last = len(set(named)), items[-1]
            is_whole = count == len(self.labels) > 1 and (last.closes or last.joint == "or")
            if (
                last.joint == "line"
            ):  # two lines in another order than the task's are an answer and a further one
                is_whole = is_whole and tuple(named[:count]) == self.labels
            if not ((is_whole or count >= _LEAST_LISTED) and named[count:] == named[:-count]):
                yield from items

    def _search(self, response: str) -> Reading:
        binary, denied = len(self.labels) == 2, set()
        for mention in self._outside_lists(response):
            reading = self._readings[mention.form]
            if mention.negated:
                denied.add(reading.label)
            # "It is not positive. The positive words are ironic" does not take the denial back.
            elif mention.alone or not (binary and reading.label in denied):
                return reading
        if binary and len(denied) == 1:
            return Reading(ISOOF, next(label for label in self.labels if label not in denied))
        opening = normalise(regex.split(r"[,.!\n]", fold(response), maxsplit=1)[0])
        return Reading(ISOOF, self._replies[opening]) if opening in self._replies else Reading(OOS, None)


def _respellings(labels: Sequence[str]) -> dict[str, list[str]]:
    """List each label's other spellings, such as `card arrival` and `4.0`, but none that two labels share."""
    found = {}
    for label in labels:
        words = fold(normalise(_JOINT.sub(" ", label))).split(" ")
        found[label] = {joint.join(words) for joint in (" ", "_", "\\_", "-", "") if len(words) > 1}
        if regex.fullmatch(r"-?\d+", fold(label)):
            found[label].add(f"{fold(label)}.0")
    owners = Counter(form for forms in found.values() for form in forms)
    return {label: sorted(form for form in forms if owners[form] == 1) for label, forms in found.items()}
