"""Spelling and word boundaries, in any script."""

import re
import unicodedata

import regex

# These scripts have no spaces between words. Korean has spaces, but joins endings to its words.
UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Hangul}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\u30fc]"
_SPACED = rf"(?!{UNSPACED})\w"
_UNSPACED_CHARACTER = regex.compile(rf"(?={UNSPACED})\X")
LOOKALIKES = str.maketrans({"\u2019": "'", "\u2011": "-", "\u2212": "-"})


def tidy(text: str) -> str:
    """Normalise a text as `fold` does, but keep its capitals. The two results have the same length."""
    text = unicodedata.normalize("NFC", text).translate(LOOKALIKES)
    if not text.isascii():
        text = "".join(each if len(each.casefold()) == 1 else each.casefold() for each in text)
    return re.sub(r"[^\S\n]+", " ", text).strip()


def fold(text: str) -> str:
    """Return the spelling in which labels' forms and responses are compared."""
    return tidy(text).casefold()


def whole_words(pattern: str) -> regex.Pattern[str]:
    """Compile a pattern to match only whole words. In an unspaced script a word may start and end anywhere."""
    start, end = rf"(?<!{_SPACED}'?)|(?={UNSPACED})", rf"(?!{_SPACED})|(?<={UNSPACED})"
    return regex.compile(rf"(?:{start})(?:{pattern})(?:{end})")


def spaced(text: str) -> str:
    """Put spaces around each character of an unspaced script, so that it counts as a word."""
    return _UNSPACED_CHARACTER.sub(r" \g<0> ", unicodedata.normalize("NFC", text))


def copy_key(text: str) -> str:
    """Return a key that copies of a text share, whatever their case, spacing and Unicode form."""
    return " ".join(unicodedata.normalize("NFC", text).casefold().split())
