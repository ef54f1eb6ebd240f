"""Finding a set of labels in a text: a model's response, or a table's cell."""

import re
from collections.abc import Callable, Iterable
from itertools import dropwhile, takewhile
from typing import NamedTuple

from icl_engine.scoring.parsing.labels import ISIF, ISOOF, OOS, Category, Reader
from icl_engine.scoring.parsing.matching import normalise

_SEPARATOR = r"[,;|\n\u3001\uff0c]"
_IN_A_CELL, _IN_A_RESPONSE = re.compile(f"({_SEPARATOR})"), re.compile(f"({_SEPARATOR}| and | & )")
_BULLET, _MARKS = re.compile(r"^(?:[-*\u2022]|\d+[.)])\s"), " []{}*\"'`"
_HEADING = re.compile(r"^[^:\n]{1,80}:")
_SAYS_NONE = re.compile(r"\W*(?:there (?:is|are) )?(?:none|no labels?)\b", re.IGNORECASE)
# These parts of a response are neither labels nor items that the task lacks: the list of labels as the instruction
# gives it, a code fence, and a word of courtesy.
_ASIDES = re.compile(
    r"(?:choose from|one of|options|(?:these|possible) labels[^:\n]{0,40}):.*|```\w*"
    r"|^(?:sure|ok|okay|certainly|of course|thanks|thank you)[,.!]",
    re.IGNORECASE | re.MULTILINE,
)
_FLAG = re.compile(r"""(.+?)["']?: ?["']?(?:(yes|true|1)|no|false|0)\W*""", re.IGNORECASE)
_LONGEST_ITEM, _MOST_PIECES = 3, 9  # in words, and in pieces that separators cut one label into


class SetReading(NamedTuple):
    category: Category
    labels: frozenset[str]


def split_list(text: str, is_label: Callable[[str], object], is_response: bool = False) -> list[str]:
    """Cut a list into its items. A known label stays whole, and the items of a response lose bullets and quotes."""

    def item(written: str) -> str:
        written = written.strip()
        return _BULLET.sub("", written).strip(_MARKS) if is_response and not is_label(written) else written

    pieces, items, start = (_IN_A_RESPONSE if is_response else _IN_A_CELL).split(text), [], 0
    while start < len(pieces):  # the odd pieces are the separators
        longest_first = range(min(len(pieces), start + _MOST_PIECES), start, -2)
        end = next((x for x in longest_first if is_label(item("".join(pieces[start:x])))), start + 1)
        items.append(item("".join(pieces[start:end])))
        start = end + 1
    return list(filter(None, items))


class SetReader:
    """Reads and writes sets of a task's labels."""

    def __init__(self, reader: Reader) -> None:
        self.reader, taken = reader, set(map(normalise, reader.labels))
        self.empty = next(word for word in ("none", "no label", "[]") if word not in taken)
        self.separator = "; " if any("," in label for label in reader.labels) else ", "

    def write(self, labels: Iterable[str]) -> str:
        """Write a set as a demonstration shows it: in the order of the task's labels."""
        return self.separator.join(sorted(labels, key=self.reader.labels.index)) or self.empty

    def read(self, response: str, strict: bool = False) -> SetReading:
        """Find the labels that a response gives. With `strict`, only a bare list of label words is ISIF."""
        if normalise(response) in (self.empty, "[]"):
            return SetReading(ISIF, frozenset())
        if bare := self._bare_list(response):
            return SetReading(ISIF, bare)
        answer = self._answer_in(response)
        if (flagged := self._flagged(answer)) is not None:
            return SetReading(ISOOF, flagged)
        category: Category = ISOOF if strict else ISIF
        listed = _HEADING.sub("", answer)
        # Whatever follows the paragraphs of a bare list only explains it.
        if opening := frozenset().union(*takewhile(bool, map(self._bare_list, listed.split("\n\n")))):
            return SetReading(category, opening)
        if _SAYS_NONE.match(listed) and not self.reader.exact_label("none"):
            return SetReading(category, frozenset())
        readings = list(self.reader.affirmed(answer))
        if not readings or self._has_unknown_item(listed):
            return SetReading(OOS, frozenset())
        labels = frozenset(reading.label for reading in readings if reading.label)
        return SetReading(category if all(x.category == ISIF for x in readings) else ISOOF, labels)

    def _answer_in(self, response: str) -> str:
        """Leave out the asides, an input that the model repeats first, and an example that it invents after."""
        is_input = self.reader.is_input
        lines = dropwhile(lambda line: is_input(line) or not line.strip(), response.split("\n"))
        return _ASIDES.sub("", "\n".join(takewhile(lambda line: not is_input(line), lines))).strip()

    def _flagged(self, text: str) -> frozenset[str] | None:
        """Return the labels that get a yes, if the text is a list such as `billing: yes, refund: no`."""
        flags = {}
        for item in self._items(text):
            if not (match := _FLAG.fullmatch(item)) or not (label := self.reader.exact_label(match[1])):
                return None
            flags[label] = match[2]
        return frozenset(label for label, yes in flags.items() if yes) if flags else None

    def _items(self, text: str) -> list[str]:
        return split_list(text, self.reader.exact_label, is_response=True)

    def _bare_list(self, text: str) -> frozenset[str]:
        """Return the labels of a text that is a list of label words and nothing else."""
        words = [self.reader.exact_label(item) for item in self._items(text)]
        return frozenset(filter(None, words) if all(words) else ())

    def _has_unknown_item(self, response: str) -> bool:
        """Whether the response is a list of labels, with an item among them that is none of the task's."""
        items = self._items(response.partition("\n\n")[0])
        unknown = [item for item in items if not self.reader.mentions_a_label(item)]
        return 0 < len(unknown) < len(items) and all(len(item.split()) <= _LONGEST_ITEM for item in unknown)
