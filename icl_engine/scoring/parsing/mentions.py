"""Where a response names one of some forms, and where it only happens to hold the same characters."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import regex

from icl_engine.scoring.parsing.matching import normalise
from icl_engine.scoring.parsing.negation import is_negated
from icl_engine.scoring.parsing.words import UNSPACED, fold, tidy, whole_words

_NUMBER = r"(?:(?<![a-z\d])-)?\d+(?:[.,:]\d+)*"
_NO_NOUN = "is|and|or|because"
_AFTER_A_REPLY = (
    f"{_NO_NOUN}|since|as|but|so|although|though|while|unless|when|if|for|to|in|on|at|by|from|with|due|based|given"
    "|according|considering|was|would|seems|here|not|no|yes|sorry|thanks"
    "|i|it|its|he|she|we|you|they|my|your|this|that|these|those|there|the|a|an"
)
_STANDS_FOR = r"[ ]?(?:=|(?:is|being|means)\b)"
# A form that is only a part of one of these is not named. Where a space is matched, the word before it is the part.
_LARGER_WHOLES = regex.compile(
    rf"""  {_NUMBER} (?:[ ]\([^()]{{1,30}}\))? [ ]?(?:to|through|[-~\u2013到至])[ ]? {_NUMBER}  # 1 (bad) to 5
         | {_NUMBER} {_STANDS_FOR} [^\d\n.]{{1,40}} {_NUMBER} {_STANDS_FOR}  # 1 = bad, 5 = good
         | \b(?:with|where)[ ] {_NUMBER} {_STANDS_FOR} (?:[^\d\n.]{{1,40}} {_NUMBER} {_STANDS_FOR})?
         | \bbetween[ ] {_NUMBER} [ ]and[ ] {_NUMBER}
         | (?:\bout[ ]of[ ]|\bscale[ ]of[ ]|(?<=\d[ ]?)/[ ]?) {_NUMBER} (?![ ]?(?:to\b|through|[-~\u2013(\d]))
         | {_NUMBER} (?:%|[ -](?:point|star)[ ](?:\w+[ ])?scale)?
         | \b[a-z](?:\#|\+\+?|-(?![\w-]))  # C#, C++, A-
         | \bno(?:[ ](?!(?:{_AFTER_A_REPLY})\b)|-)(?=(?-i:[a-z]))  # no doubt
         | \bother[ ](?=(?:hand|than|words)\b)
         | \bi(?:'|[ ](?!(?:{_NO_NOUN})\b)(?=\w))  # the pronoun
         | (?-i:\ba|(?<=^|[.!?][ ])A)[ ](?!(?:{_NO_NOUN})\b)(?=\w)  # the article
    """,
    regex.VERBOSE | regex.IGNORECASE | regex.MULTILINE,
)
# These words are in most sentences. They name a label, such as IT or US, only in capitals or standing alone.
_EVERYDAY = regex.compile(
    "all|am|an|and|are|as|at|be|but|by|can|do|for|go|he|her|his|if|in|is|it|its|may|me|my|of|on|or|per|she|so"
    f"|that|the|they|this|to|us|was|we|who|you|{UNSPACED}"
)
_OPENS = regex.compile(r"(?:^|[^\w ] ?|\b(?:is|be|as) |[是为為])\Z")
_CLOSES = regex.compile(r"的? ?(?:$|[^\w' ])")
_GOES_ON = regex.compile(r"[ ']?\w")
_BETWEEN_ITEMS = regex.compile(r"[\W\d_]*(?:(?:or|and|vs|或者?)[\W\d_]*)?")


class Mention(NamedTuple):
    form: str
    negated: bool
    alone: bool  # no other word is beside it, as in "Label: spam" or "It is spam."
    is_next_item: bool  # only a separator, such as a comma or "or", follows the mention before
    closes: bool  # no word follows it directly


class Forms:
    """Finds folded spellings in a response: the earliest first, and the longest of those that start there."""

    def __init__(self, forms: Iterable[str]) -> None:
        longest_first = sorted(filter(None, forms), key=len, reverse=True)
        self._pattern = whole_words("|".join(map(regex.escape, longest_first)) or "(?!)")

    def mentions(self, response: str) -> Iterator[Mention]:
        written = tidy(response)
        text = written.casefold()
        matches = list(self._pattern.finditer(text))
        wholes = [whole.span() for whole in _LARGER_WHOLES.finditer(written)] if matches else []
        last_end = None
        for match in matches:
            start, end = match.span()
            if any(low <= start and end <= high and high - low > end - start for low, high in wholes):
                continue
            alone = bool(_OPENS.search(text, max(0, start - 4), start) and _CLOSES.match(text, end))
            closes = not _GOES_ON.match(text, end)
            is_next_item = last_end is not None and bool(_BETWEEN_ITEMS.fullmatch(text, last_end, start))
            if alone or written[start:end].isupper() or not _EVERYDAY.fullmatch(match.group()):
                yield Mention(match.group(), is_negated(text, start, end), alone, is_next_item, closes)
                last_end = end


def contains_answer(response: str, answers: Iterable[str]) -> bool:
    """Return whether any of the answers occurs in the response as whole words."""
    return any(Forms(fold(normalise(answer)) for answer in answers).mentions(response))
