"""Checking the prompts and continuations that a caller gives, and turning them into token ids."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, cached_property
from numbers import Integral
from typing import Any

from icl_engine.errors import PromptError
from icl_engine.model.config import Config
from icl_engine.model.step import Indices, indices
from icl_engine.tokenizer.joining import Joiner
from icl_engine.tokenizer.template import Chat
from icl_engine.tokenizer.tokenizer import Tokenizer

Prompt = str | Chat | Sequence[int] | Indices
Continuation = str | Sequence[int] | Indices
_LEAD_TOKENS = 8  # a text is tokenised after this many of the last tokens of a prompt given in ids


@contextmanager
def naming_prompt(index: int) -> Iterator[None]:
    try:
        yield
    except PromptError as error:
        raise PromptError(f"prompt {index}: {error}") from error


def as_list(values: Any, what: str) -> list[Any]:
    if isinstance(values, str | Mapping) or not hasattr(values, "__iter__"):
        raise PromptError(f"{what}s must be a list; put a single {what} in one")
    return list(values)


def is_ids(given: Any) -> bool:
    return isinstance(given, list | tuple) and all(type(t) is int or isinstance(t, Integral) for t in given)


def is_chat(prompt: Any) -> bool:
    return isinstance(prompt, list | tuple) and all(
        isinstance(m, Mapping) and isinstance(m.get("role"), str) and isinstance(m.get("content"), str)
        for m in prompt
    )


class PromptTokens:
    """Tokenises the prompts of one call, each only once. It may know a prompt by its `id`, so prompts must outlive it.

    `tokenizer` is called only if there is text, since a model may have no tokenizer.
    """

    def __init__(self, config: Config, tokenizer: Callable[[], Tokenizer]) -> None:
        self.config, self.tokenizer = config, tokenizer
        self._prompts: dict[int | tuple[type, str], Indices] = {}
        self._reply = cache(lambda text: tokenizer().encode_reply(text))

    def prompt(self, prompt: Any) -> Indices:
        if not len(tokens := self._remembered(prompt)):
            raise PromptError("it is empty")
        if len(tokens) > self.config.context:
            raise PromptError(
                f"it has {len(tokens)} tokens, and the model's context is {self.config.context}"
            )
        return tokens

    def _encode(self, prompt: Any) -> list[int]:
        prompt = prompt.tolist() if hasattr(prompt, "tolist") else prompt
        if isinstance(prompt, str):
            return self.tokenizer().encode_text(prompt)
        if is_ids(prompt):
            return list(prompt)
        if is_chat(prompt):
            return self.tokenizer().encode_chat(prompt)
        raise PromptError(
            "a prompt is a string, a list of token ids, or a list of messages with a role and content"
        )

    def _in_vocabulary(self, tokens: list[int]) -> list[int]:
        if tokens and (min(tokens) < 0 or max(tokens) >= self.config.vocab):
            outside = min(tokens) if min(tokens) < 0 else max(tokens)
            raise PromptError(f"token id {outside} is outside the vocabulary of {self.config.vocab}")
        return tokens

    def pair(self, prompt: Any, continuation: Any) -> tuple[Indices, Indices]:
        """Return the tokens that are given, and those that are scored."""
        if isinstance(prompt, str) and isinstance(continuation, str):
            context, kept, scored = self._joiner.join(prompt, continuation)
            given, scored = context[:kept], scored if continuation else scored[:0]
        else:
            given = self._remembered(prompt)
            scored = indices(self._in_vocabulary(self._continuation(prompt, given, continuation)))
        if not len(given):  # nothing predicts a first token
            given = indices([self.tokenizer().first_token])
            scored = scored[1:] if len(scored) > 1 and scored[0] == given[0] else scored
        check_pair(len(given), len(scored), self.config.context)
        return given, scored

    @cached_property
    def _joiner(self) -> Joiner:
        return Joiner(lambda text: self._in_vocabulary(self.tokenizer().encode_text(text)))

    def _remembered(self, prompt: Any) -> Indices:
        is_text = isinstance(prompt, str) or is_chat(prompt)
        key = (type(prompt), repr(prompt)) if is_text else id(prompt)  # a PlainPrompt has no control token
        if key not in self._prompts:
            self._prompts[key] = indices(self._in_vocabulary(self._encode(prompt)))
        return self._prompts[key]

    def _continuation(self, prompt: Any, given: Indices, continuation: Any) -> list[int]:
        continuation = continuation.tolist() if hasattr(continuation, "tolist") else continuation
        if is_ids(continuation):
            return list(continuation)
        if not isinstance(continuation, str):
            raise PromptError("a continuation is a string or a list of token ids")
        if not continuation:
            return []
        if len(given) and is_chat(prompt):
            return self._reply(continuation)
        return self.tokenizer().encode_after(
            self.tokenizer().decode(given[-_LEAD_TOKENS:].tolist()), continuation
        )


def check_pair(given: int, scored: int, context: int) -> None:
    if not scored:  # its probability would be 1, and it would win every ranking
        raise PromptError("its continuation is empty")
    if given + scored - 1 > context:  # the last token is not fed
        raise PromptError(
            f"with its continuation it has {given + scored} tokens, and the model's context is {context}"
        )
