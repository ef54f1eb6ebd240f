"""The likelihoods of labels from a completions server, which echoes a prompt's tokens with their log-probabilities."""

import math
from collections.abc import Sequence
from itertools import cycle
from typing import Any, NamedTuple

from icl_engine.scoring.ranking import spellings, total_logprob
from icl_engine.tokenizer.plain import gap_after
from icl_engine.tokenizer.stops import LINE_BREAK, LINE_ENDINGS

ECHO_FIELDS = {"echo": True, "logprobs": 1, "max_tokens": 0, "temperature": 0}
NEEDS_AN_ECHO = (
    "readings by likelihood need a completions server that echoes the log-probabilities of a prompt, "
    "as vLLM does"
)
_LEAD_TOKENS = 4  # so many of the prompt's own tokens are kept, since they may merge with a label


class Echo(NamedTuple):
    """The last tokens of a text, with their log-probabilities."""

    start: int  # the position of the first of them in the text
    tokens: list[str]
    logprobs: list[float]

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)

    def tail(self, response: str) -> "Echo":
        """Keep just enough tokens to hold the `response` at the end of the text. No token is shorter than a byte."""
        return self.since(self.end - len(response.encode()) - _LEAD_TOKENS)

    def since(self, position: int) -> "Echo":
        skipped = max(0, position - self.start)
        return Echo(self.start + skipped, self.tokens[skipped:], self.logprobs[skipped:])


def read_echo(response: Any, sent: str) -> Echo:
    """Read the echo of the text `sent`. Raise if the server ignored `echo` and answered with tokens of its own."""
    choice = response.choices[0] if getattr(response, "choices", None) else None
    given = getattr(choice, "logprobs", None)
    tokens, logprobs = (list(getattr(given, name, None) or ())[1:] for name in ("tokens", "token_logprobs"))
    is_whole = len(tokens) == len(logprobs) and all(
        isinstance(x, int | float) and math.isfinite(x) for x in logprobs
    )
    # A token that holds part of a character is not shown as that character.
    reaches_the_end = sent[-1] in "".join(tokens[-3:]) or not sent[-1].isascii()
    if not (getattr(choice, "text", None) == sent and is_whole and tokens and reaches_the_end):
        raise ValueError("the response is not the prompt with the log-probabilities of its tokens")
    return Echo(1, tokens, logprobs)  # nothing predicts the first token


def responses_to_echo(prompt: str, labels: Sequence[str]) -> list[list[str]]:
    """Return the texts to echo for each label: each of its spellings with each ending."""
    space = gap_after(prompt)
    return [
        [space + form + ending for form in forms for ending in LINE_ENDINGS] for forms in spellings(labels)
    ]


def label_logprobs(echoes: Sequence[Sequence[Echo]]) -> list[float]:
    """Return each label's log-probability from where the texts part, so that noise in the prompt does not count."""
    every = [echo for own in echoes for echo in own]
    parting = max(echo.start for echo in every)
    while _is_one_token({tuple(echo.since(parting).tokens[:1]) for echo in every}):
        parting += 1
    totals = []
    for own in echoes:
        cuts = (
            _to_the_break(x.since(parting), ending)
            for x, ending in zip(own, cycle(LINE_ENDINGS), strict=False)
        )
        # The endings of one spelling may be the same tokens. Two spellings are not, however their tokens are shown.
        ended = {
            (index // len(LINE_ENDINGS), *cut.tokens): math.fsum(cut.logprobs)
            for index, cut in enumerate(cuts)
        }
        totals.append(total_logprob(list(ended.values())))
    return totals


def continuation_logprob(prompt: Echo, continued: Echo) -> float:
    """Return the log-probability of a continuation, given the echoes of its prompt without it and with it."""
    parting = max(prompt.start, continued.start)
    # The prompt's last token may have merged with the continuation's first.
    while parting < prompt.end and prompt.since(parting).tokens[:1] == continued.since(parting).tokens[:1]:
        parting += 1
    return math.fsum(continued.since(parting).logprobs) - math.fsum(prompt.since(parting).logprobs)


def _is_one_token(shown: set[tuple[str, ...]]) -> bool:
    """Tell whether the texts that a server showed for a token certainly stand for one and the same token.

    A token that is part of a character is shown as nothing or as U+FFFD, so equal texts may be different tokens.
    """
    text = "".join(next(iter(shown)))
    return len(shown) == 1 and bool(text) and "\ufffd" not in text


def _to_the_break(echo: Echo, ending: str) -> Echo:
    """Drop the tokens after the first line break of the `ending`. Earlier breaks are the label's or the prompt's."""
    count, earlier = len(echo.tokens), "".join(echo.tokens).count(LINE_BREAK) - ending.count(LINE_BREAK)
    while count > 1 and "".join(echo.tokens[: count - 1]).count(LINE_BREAK) > earlier:
        count -= 1
    return Echo(echo.start, echo.tokens[:count], echo.logprobs[:count])
