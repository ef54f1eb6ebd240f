"""The thinking that a reasoning model writes before its answer. No answer is ever read from it."""

import re

_NAMES = ("think", "thinking", "thought", "reasoning", "seed:think")
_OPENINGS = (*(f"<{name}>" for name in _NAMES), "[think]", "\u25c1think\u25b7")
_CLOSINGS = (*(f"</{name}>" for name in _NAMES), "[/think]", "\u25c1/think\u25b7")
# Gemma and gpt-oss think in channels. A server that drops special tokens leaves only "assistantfinal" of the tags.
_OPENINGS += ("<|channel>thought", "<|channel|>analysis", "<|channel|>commentary")
_CLOSINGS += ("<channel|>", "<|channel|>final", "assistantfinal")
_MESSAGE_MARKS = ("<|message|>", "<|return|>", "<|end|>")  # around the text of gpt-oss's final channel
# Decoding keeps these tags in a response, also where the tokenizer has them as special tokens.
TAGS = (*_OPENINGS, *_CLOSINGS, "<|channel>", "<|channel|>", "<|message|>")

_OPENING = re.compile("|".join(map(re.escape, _OPENINGS)), re.IGNORECASE)
_CLOSING = re.compile("|".join(map(re.escape, _CLOSINGS)), re.IGNORECASE)
_BLOCK = re.compile(rf"(?:{_OPENING.pattern}).*?(?:{_CLOSING.pattern}|\Z)", re.IGNORECASE | re.DOTALL)
_MESSAGE_MARK = re.compile("|".join(map(re.escape, _MESSAGE_MARKS)))


def without_thinking(response: str) -> str:
    """Return the answer alone. A closing tag with no opening one ends thinking that the prompt opened."""
    answer = _CLOSING.split(_BLOCK.sub("", response))[-1]
    return _MESSAGE_MARK.sub("", answer) if "<|channel|>" in response else answer


def is_unfinished(response: str) -> bool:
    return _OPENING.search(_CLOSING.split(response)[-1]) is not None


def may_open_thinking(beginning: str) -> bool:
    """Return whether a response in progress has written nothing but its thinking and the start of a tag."""
    rest = without_thinking(beginning).strip().casefold()
    return any(tag.startswith(rest) for tag in (*_OPENINGS, *_MESSAGE_MARKS, "<|channel|>final"))


def opened_by(prompt_end: str) -> str:
    """Return the tag with which a chat template starts the model thinking, or an empty string."""
    return next((tag for tag in _OPENINGS if prompt_end.rstrip().casefold().endswith(tag)), "")
