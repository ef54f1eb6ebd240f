"""Whether a word of a response is negated: in English, and by the commonest forms of four Asian languages."""

import re

# A negation reaches over a few words, but not over punctuation or into the next clause.
_NEXT_CLAUSE = (
    "and|although|because|but|doubt|hence|however|indicating|instead|just|making|only|rather|short|since|so"
    "|suggesting|therefore|though|thus|which|while|yet"
)
_WORD = rf"(?:[ *]+(?!(?:{_NEXT_CLAUSE})\b)[\w'-]+)"
_BEFORE = re.compile(
    rf"""(?: \b(?:not|no|never|neither|nor|cannot|without|lacks?|free[ ](?:of|from)|\w+n't) {_WORD}{{0,7}}
           | \b(?:nothing|nobody|unlikely|hardly|scarcely) {_WORD}{{0,2}}
           | \b(?:nothing|none[ ]of|unlikely) {_WORD}{{0,6}}
             [ ](?:is|are|was|be|seems?|sounds?|looks?|suggests?|indicates?) {_WORD}?
           | \b(?:(?:rather|other)[ ]than|(?:instead|opposite)[ ]of|far[ ]from|anything[ ]but)
             (?:[ ](?:a|an|the|being))*
           | \bnone? )
         [ *"'\u2018\u201c-]+\Z
       | (?: (?:不|[没沒]有?|非|[无無])(?:是|太|很|算|[属屬][于於]|一[个個条條]|任何)*  # Chinese
           | ไม่(?:ใช่|เป็น)? )  # Thai
         [*"\u201c\u300c]*\Z""",
    re.VERBOSE,
)
_AFTER = re.compile(
    r"""[*"\u201d\u300d]*
        (?: 的?(?:では?|じゃ)(?:な[いく]|ありません)  # Japanese
          | 적?[이가은는]?(?:[ ]?아[니닙닌님]|지[ ]?않) )  # Korean""",
    re.VERBOSE,
)
_REACH = 160  # characters


def is_negated(text: str, start: int, end: int) -> bool:
    """Return whether `text[start:end]` is negated. `text` must be folded."""
    return bool(_BEFORE.search(text, max(0, start - _REACH), start) or _AFTER.match(text, end))
