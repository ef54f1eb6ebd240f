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
         | \d+ (?:/\d+){{2,}}  # 1/2/3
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
# The text between two items of a list. The end of a sentence, a colon or a blank line ends a list.
_BETWEEN_ITEMS = regex.compile(
    r"""[*"'`]* [ ]? [,;|\u3001\uff0c]? [ ]? (?: (?P<or> or|vs\.?|/|或者? ) | and | (?P<line> \n | \n+(?=\S+[ ]) ) )?
        [ ]? (?P<bullet> (?:[-*\u2022]|\w\w?[.)]) [ ] )? [*"'`]*""",
    regex.VERBOSE,
)


class Mention(NamedTuple):
    form: str
    negated: bool
    alone: bool  # no other word is beside it, as in "Label: spam" or "It is spam."
    joint: (
        str | None
    )  # "or", "line", "bullet" or "comma", where only that lies between it and the mention before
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
        last_end = 0
        for match in matches:
            start, end = match.span()
            if any(low <= start and end <= high and high - low > end - start for low, high in wholes):
                continue
            alone = bool(_OPENS.search(text, max(0, start - 4), start) and _CLOSES.match(text, end))
            closes = not _GOES_ON.match(text, end)
            between = _BETWEEN_ITEMS.fullmatch(text[last_end:start]) if last_end else None
            joint = (between.lastgroup or "comma") if between else None
            if alone or written[start:end].isupper() or not _EVERYDAY.fullmatch(match.group()):
                yield Mention(match.group(), is_negated(text, start, end), alone, joint, closes)
                last_end = end

    def lists(self, response: str) -> list[list[Mention]]:
        """Group the mentions that follow one another as the items of a list. A negated mention stands alone."""
        found: list[list[Mention]] = []
        for mention in self.mentions(response):
            items = found[-1] if mention.joint and not (mention.negated or found[-1][-1].negated) else []
            # A list has either a line for each item, or one line for all.
            if not items or (len(items) > 1 and (mention.joint == "line") != (items[1].joint == "line")):
                found.append([])
            found[-1].append(mention)
        return found


def contains_answer(response: str, answers: Iterable[str]) -> bool:
    """Return whether any of the answers occurs in the response as whole words."""
    return any(Forms(fold(normalise(answer)) for answer in answers).mentions(response))
