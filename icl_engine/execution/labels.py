"""Tokenising the responses that count as giving a label, and summing their likelihoods."""

from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

from icl_engine.runtime.engine import Engine
from icl_engine.runtime.targets import answer_tokens
from icl_engine.scoring.ranking import spellings, total_logprob
from icl_engine.tokenizer.plain import PlainPrompt
from icl_engine.tokenizer.stops import LINE_BREAK, LINE_ENDINGS

Tokens = tuple[int, ...]
_ANY_CHAT = [{"role": "user", "content": "x"}]


class LabelTokens(NamedTuple):
    by_label: tuple[tuple[Tokens, ...], ...] = ()  # a label has each of its spellings with each ending

    @classmethod
    def of(cls, engine: Engine, labels: Sequence[str], cue: str | None, gap: str = " ") -> "LabelTokens":
        """Tokenise the labels as they follow `cue`, a plain prompt's last line, and `gap`. A chat's cue is None."""
        prompt = None if cue is None else PlainPrompt.joined([cue], gap)
        by_label = []
        for forms in spellings(labels):
            ended = (
                tokens
                for form in forms
                for tokens in (_in_chat(engine, form) if prompt is None else _in_text(engine, prompt, form))
            )
            by_label.append(tuple(dict.fromkeys(ended)))
        return cls(tuple(by_label))

    @property
    def responses(self) -> list[Tokens]:
        return [tokens for own in self.by_label for tokens in own]

    @property
    def longest(self) -> int:
        """The number of tokens in the longest response, which is 1 if there are no labels."""
        return max(map(len, self.responses), default=1)

    @property
    def rows(self) -> int:
        """The number of tokens that scoring all these labels adds to a prompt."""
        return len({tokens[:end] for tokens in self.responses for end in range(1, len(tokens))})

    def totals(self, logprobs: Sequence[float]) -> list[float]:
        """Return each label's log-probability, given the log-probability of each of `responses`."""
        remaining = iter(logprobs)
        return [total_logprob(list(islice(remaining, len(own)))) for own in self.by_label]


def _in_chat(engine: Engine, label: str) -> list[Tokens]:
    tokens = answer_tokens(engine, _ANY_CHAT, label, LINE_BREAK)
    if engine.end_texts:
        while any(end in engine.tokenizer.decode(tokens[:-1]) for end in engine.end_texts):
            tokens = tokens[:-1]
        return [tuple(tokens)]
    return [(*tokens[:-1], end) for end in engine.end_tokens] or [tuple(tokens)]


def _in_text(engine: Engine, cue: str, label: str) -> list[Tokens]:
    def to_the_break(tokens: list[int]) -> Tokens:
        breaks = label.count(LINE_BREAK)
        while engine.tokenizer.decode(tokens[:-1]).count(LINE_BREAK) > breaks:
            tokens = tokens[:-1]
        return tuple(tokens)

    return [to_the_break(answer_tokens(engine, cue, label, ending)) for ending in LINE_ENDINGS]
