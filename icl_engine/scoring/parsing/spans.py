"""Finding span-label pairs in a response, in the layouts that models write them in."""

import re
from collections.abc import Callable, Iterator
from functools import partial

from icl_engine.scoring.parsing.words import fold, whole_words

Pair = tuple[str, str | None]  # the label is None where it is not the task's
LabelOf = Callable[[str], str | None]

_SPAN_KEY = r"(?:aspect[ ]terms?|aspects?|(?:named[ ])?entit(?:y|ies)|terms?|spans?)"
_LABEL_KEY = r"(?:sentiments?|polarity|types?|labels?)"
_KEYED = re.compile(
    rf"""\b{_SPAN_KEY}(?:[ ]\d+)?:[ ]?(?P<spans>[^\n]{{1,500}}?)
         [\s,;|(\u2013\u2014-]{{1,9}}{_LABEL_KEY}:[ ]?
         (?P<labels>[^\n]*?)(?=\b{_SPAN_KEY}:|$)""",
    re.VERBOSE | re.MULTILINE,
)
_HEADING = re.compile(rf"^(?:{_SPAN_KEY}|labels?|answer|output):\s*")
_REMARK = re.compile(r"(?:sentence|text|input|note|explanation):")
_BULLET = re.compile(r"^(?:[-*\u2022]|\d+[.)]) ")
_TWO_SIDES = re.compile(r"(?P<left>.+?)(?::(?: |$)| [-=\u2013\u2014]>? )(?P<right>.*)")
_BRACKETED = re.compile(r"(?:^|(?<=\)))[,; ]*([^()]+?) ?\(([^()]+)\)")
_NOTHING = re.compile(r"none|n/a|nothing")
_SAYS_NOTHING = re.compile(rf"\b(?:no|(?:not|\w+n't)(?: \w+)? any)(?: \w+)? {_SPAN_KEY}\b")
_LONGEST_LABEL = 3  # words


def span_key(span: str) -> str:
    """Return the form in which spans are compared: without case, or the quotes and full stop around them."""
    text = fold(span)
    return text.strip(" .,;*\"'`\u2018\u201c\u201d") or text


def read_pairs(response: str, sentence: str, label_of: LabelOf) -> list[Pair] | None:
    """Return a response's distinct pairs: an empty list if it says there are none, and None if it is out of format."""
    text, sentence = fold(response.replace("**", "")), fold(sentence)
    named = [pair for match in _KEYED.finditer(text) for pair in _keyed_pairs(match, sentence)]
    heading = None  # a label on a line of its own, with its spans listed below it
    for item in _items(_KEYED.sub("\n", text)):
        if item.endswith(":"):
            heading = item[:-1] if label_of(item[:-1]) else None
        elif heading and _quotes(sentence, item):
            named.append((item, heading))
        else:
            named += _item_pairs(item, sentence, label_of)
    if not named and not _SAYS_NOTHING.search(text):
        return None
    distinct = {(span_key(span), label_of(name) or name) for span, name in named}
    return [(span, label_of(name)) for span, name in sorted(distinct) if not _NOTHING.fullmatch(span)]


def _keyed_pairs(match: re.Match[str], sentence: str) -> list[tuple[str, str]]:
    """Read pairs in the layout `Aspect Term: menu, Sentiment: positive`, where both sides may be lists."""
    spans = [match["spans"]] if span_key(match["spans"]) in sentence else _listed(match["spans"])
    names = [_label_name(name) for name in _listed(re.split(r"[.(]", match["labels"])[0])]
    if not names:
        return []
    return list(zip(spans, names if len(names) == len(spans) else names[:1] * len(spans), strict=True))


def _items(text: str) -> Iterator[str]:
    """Yield the lines of a response, and the entries of a numbered list within one line."""
    for line in text.split("\n"):
        line = _HEADING.sub("", line.strip())
        for item in re.split(r" (?=\d+[.)] )", line) if re.match(r"1[.)] ", line) else [line]:
            item = _HEADING.sub("", _BULLET.sub("", item))
            if item and not _REMARK.match(item):
                yield item


def _item_pairs(item: str, sentence: str, label_of: LabelOf) -> list[tuple[str, str]]:
    quoted = partial(_quotes, sentence)

    def plausible(span: str, name: str) -> bool:
        # Prose has colons and brackets too: one side must be something that the task knows.
        wordlike = name[:1].isalpha() and len(name.split()) <= _LONGEST_LABEL
        return bool(label_of(name)) or (wordlike and quoted(span))

    if _NOTHING.fullmatch(span_key(item)):
        return [(item, "")]
    if sides := _TWO_SIDES.fullmatch(item):
        left, right = sides.groups()
        heading, spans, name = span_key(left), _listed(right), _label_name(right)
        if label_of(heading) and not (label_of(name) and quoted(left) and not quoted(right)):
            return [(span, heading) for span in spans]  # Person: Ada, Grace
        if re.search(rf"\b{_LABEL_KEY}\b", heading) and not quoted(left):
            return []  # Overall sentiment: positive
        if plausible(left, name):
            return [(left, name)]  # Ada - person
        if len(heading.split()) <= _LONGEST_LABEL and all(
            quoted(span) or _NOTHING.fullmatch(span_key(span)) for span in spans
        ):
            return [(span, heading) for span in spans]  # Event: World Cup
    bracketed = [(span, _label_name(name)) for span, name in _BRACKETED.findall(item)]  # Ada (person)
    if pairs := [pair for pair in bracketed if plausible(*pair)]:
        return pairs
    span, _, name = item.strip("().").rpartition(", ")  # soup, marvellous
    name = span_key(name)
    if span and quoted(span) and plausible(span, name) and (label_of(name) or not quoted(name)):
        return [(span, name)]
    return []


def _quotes(sentence: str, text: str) -> bool:
    return (key := span_key(text)) in sentence and whole_words(re.escape(key)).search(sentence) is not None


def _listed(text: str) -> list[str]:
    # In tokenised text a span's own comma has a space before it; its own semicolon ends an HTML entity.
    return [part for part in re.split(r"(?<! )(?<!&amp)(?<!&quot)[,;] ", text) if part.strip()]


def _label_name(text: str) -> str:
    """Return a label without the remark that follows it."""
    return span_key(re.split(r"[.,;()]| [-\u2013\u2014] ", text)[0])
