"""The one response reader: which label a response gives, and whether in a listed form."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Final, Literal, NamedTuple

from icl_engine.analysis.matching import normalise

Category = Literal["isif", "isoof", "oos", "ifoos", "oof"]  # the last two are of span tasks
ISIF: Final = "isif"
ISOOF: Final = "isoof"
OOS: Final = "oos"
CATEGORIES = (ISIF, ISOOF, OOS)

# A negation reaches over a few words, but not over punctuation or into the next clause.
_NEXT_CLAUSE = (
    "and|although|because|but|doubt|hence|however|indicating|instead|just|making|only|rather|since|so"
    "|suggesting|therefore|though|thus|which|while|yet"
)
_NEGATION = re.compile(
    rf"""(?: \b(?:not|no|never|neither|nor|cannot|without|lacks?|free[ ](?:of|from)|\w+n't)
             (?:[ *]+(?!(?:{_NEXT_CLAUSE})\b)[\w'-]+){{0,7}}
           | \bnone? )
         [ *"'\u2018\u201c-]+\Z""",
    re.VERBOSE,
)
_NEGATION_REACH = 160  # characters
_ARTICLE = re.compile(r"(?:(?<!\w)a|(?:^|(?<=[.!?] ))A)(?= (?!(?:is|and|or|because)\b)\w)", re.MULTILINE)


class Reading(NamedTuple):
    """`category` is "isif", "isoof" or "oos"; `label` is None for the last."""

    category: str
    label: str | None


def fold(text: str) -> str:
    """The spelling in which forms and responses are compared."""
    text = text.casefold().replace("\u2019", "'").replace("\u2011", "-")
    return re.sub(r"[^\S\n]+", " ", text).strip()


class Reader:
    """Reads responses by a task's label words, their formats (ISIF) and their synonyms (ISOOF).

    A label's replies, such as "yes", are ISOOF only where they open a response that has no other form.
    A line that opens with one of `input_names` repeats or invents an input, and gives no answer.
    """

    def __init__(
        self,
        labels: Sequence[str],
        formats: Mapping[str, Sequence[str]],
        synonyms: Mapping[str, Sequence[str]],
        replies: Mapping[str, Sequence[str]],
        input_names: Sequence[str] = (),
    ) -> None:
        self._labels = tuple(labels)
        self._exact = {normalise(label): label for label in labels}
        self._replies = {fold(reply): label for label, listed in replies.items() for reply in listed}
        self._forms = {
            fold(form): Reading(category, label)
            for category, listed in ((ISOOF, synonyms), (ISIF, formats), (ISIF, {x: [x] for x in labels}))
            for label, forms in listed.items()
            for form in forms
        }
        self._input_names = {fold(name) for name in input_names} - self._forms.keys()
        longest_first = "|".join(map(re.escape, sorted(self._forms, key=len, reverse=True))) or "(?!)"
        self._pattern = re.compile(rf"(?<!\w)(?<!\w')(?:{longest_first})(?!\w)")

    def read(self, response: str, strict: bool = False) -> Reading:
        """With `strict`, only an exact match of a label word is ISIF."""
        if (label := self._exact.get(normalise(response))) is not None:
            return Reading(ISIF, label)
        reading = self._search("\n".join(line for line in response.split("\n") if not self._is_input(line)))
        return Reading(ISOOF, reading.label) if strict and reading.label is not None else reading

    def label_named(self, name: str) -> str | None:
        """The label of which `name`, as a whole, is the word, a format or a synonym."""
        reading = self._forms.get(fold(name))
        return reading.label if reading else None

    def _is_input(self, line: str) -> bool:
        name, _, rest = line.partition(":")
        return fold(name) in self._input_names and self.label_named(normalise(rest)) is None

    def _search(self, response: str) -> Reading:
        mentions = list(self._mentions(response))
        denied = {reading.label for reading, negated in mentions if negated}
        others = [label for label in self._labels if label not in denied]
        for reading, negated in mentions:
            if not negated:
                return reading
            if len(self._labels) == 2 and others:  # "neither this nor that" leaves no other
                return Reading(ISOOF, others[0])
        opening = normalise(re.split(r"[,.!\n]", fold(response), maxsplit=1)[0])
        return Reading(ISOOF, self._replies[opening]) if opening in self._replies else Reading(OOS, None)

    def _mentions(self, response: str) -> Iterator[tuple[Reading, bool]]:
        """Each form in the response, in order, and whether it is negated."""
        if "a" in self._forms:  # the article is not choice A
            response = _ARTICLE.sub("an", response)
        text = fold(response)
        for match in self._pattern.finditer(text):
            reach = max(0, match.start() - _NEGATION_REACH)
            yield self._forms[match.group()], _NEGATION.search(text, reach, match.start()) is not None
