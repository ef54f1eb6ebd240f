"""The session of a remote model. Its responses are paid for, so their keys never change between releases."""

from collections.abc import Iterable, Sequence
from contextlib import closing
from dataclasses import astuple, replace
from typing import Any, NamedTuple, cast

from icl_engine.errors import ArgumentError, RemoteError
from icl_engine.execution.backlog import Backlog, Wanted
from icl_engine.execution.echoes import NEEDS_AN_ECHO, Echo, label_logprobs, responses_to_echo
from icl_engine.execution.progress import Progress
from icl_engine.execution.remote import RemoteModel, UnansweredError
from icl_engine.execution.replies import token_count
from icl_engine.execution.session import Answer, Ask, effective
from icl_engine.execution.store import Store, key_of
from icl_engine.runtime.sampling import Decoding

CHARACTERS_A_TOKEN = 4  # stands in for the model's tokenizer
_IN_THE_KEY = ("max_new_tokens", "temperature", "top_k", "top_p", "seed")  # all that a request is sent


class _Keys(NamedTuple):
    """Where the store has the parts of an answer."""

    response: str | None
    labels: tuple[str, ...]
    echoes: list[list[str]]  # for each label


class RemoteSession:
    is_paid = True

    def __init__(self, model: RemoteModel, store: Store, progress: Progress) -> None:
        self.model, self.store, self.progress = model, store, progress
        self.name, self.backend, self.identity = model.name, model.backend, model.identity
        self.folder, self.takes_chats = store.folder, model.api == "chat"
        self._sampled_key = key_of(self.identity, "refuses a temperature of 0")
        self._asked_greedily = False

    @property
    def notes(self) -> Sequence[str]:
        return [self.model.sampling_note] if self._asked_greedily and self._sampled_key in self.store else []

    def tokens_in(self, answer: str) -> int:
        return len(answer.encode(errors="replace"))  # no token is shorter than a byte

    def prompt_length(self, ask: Ask) -> int:
        texts = [ask.prompt] if isinstance(ask.prompt, str) else [turn["content"] for turn in ask.prompt]
        return -(-sum(map(len, texts)) // CHARACTERS_A_TOKEN)

    def _key(self, ask: Ask, decoding: Decoding) -> str:
        settings = effective(decoding)
        return key_of(self.identity, ask.prompt, {name: getattr(settings, name) for name in _IN_THE_KEY})

    def _stored(self, key: str) -> Answer | None:
        match self.store.get(key):
            case [str() | None as text, str(reason), prompt_tokens, completion_tokens]:
                return Answer(text, reason, token_count(prompt_tokens), token_count(completion_tokens))
        return None

    def _paid_for(self, ask: Ask) -> str | None:
        """The key of a stored response that serves. A request that gave no text is asked again."""
        key = self._key(ask, ask.decoding)
        if (stored := self._stored(key)) and stored.text is not None:
            return key
        if ask.usual_limit is None:
            return None
        # One under the task's usual limit is as good, unless it was cut before it could hold any answer.
        key = self._key(ask, replace(ask.decoding, max_new_tokens=ask.usual_limit))
        if not (stored := self._stored(key)) or stored.text is None:
            return None
        return (
            key if not stored.is_cut or self.tokens_in(stored.text) >= ask.decoding.max_new_tokens else None
        )

    def answer(self, asks: Iterable[Ask], stage: str) -> list[Answer]:
        waiting: list[_Keys] = []
        with closing(Backlog()) as backlog:
            for ask in asks:
                waiting.append(
                    _Keys(self._response_key(ask, backlog), ask.labels, self._echo_keys(ask, backlog))
                )
            self.progress.stage(stage, len(backlog))
            for decoding, keys, named_prompts in backlog.requests():
                names, prompts = zip(*named_prompts, strict=True)
                try:
                    if decoding.max_new_tokens:
                        self._ask(keys, prompts, decoding)
                    else:
                        self._ask_for_echoes(keys, prompts)
                except UnansweredError as error:
                    raise RemoteError(error.naming(names[error.index])) from None
        self.progress.finish()
        return [self._answer(keys) for keys in waiting]

    def _response_key(self, ask: Ask, backlog: Backlog) -> str | None:
        """What is not stored joins the backlog."""
        if not ask.decoding.max_new_tokens:
            return None
        self._asked_greedily |= not ask.decoding.temperature
        if not (key := self._paid_for(ask)):
            key = self._key(ask, ask.decoding)
            backlog.add(key, Wanted(effective(ask.decoding)), [ask.name, ask.prompt])
        return key

    def _echo_keys(self, ask: Ask, backlog: Backlog) -> list[list[str]]:
        """For each label. What is not stored joins the backlog."""
        keys: list[list[str]] = []
        for responses in self._to_echo(ask):
            keys.append([key_of(self.identity, "echo", ask.prompt, response) for response in responses])
            for key, response in zip(keys[-1], responses, strict=True):
                if key not in self.store:
                    backlog.add(key, Wanted(Decoding(0)), [ask.name, [ask.prompt, response]])
        return keys

    def _to_echo(self, ask: Ask) -> list[list[str]]:
        if ask.labels and self.takes_chats:
            raise ArgumentError(
                f"{self.name} is asked through the chat API, and {NEEDS_AN_ECHO}: try --api completions"
            )
        return responses_to_echo(ask.prompt, ask.labels) if isinstance(ask.prompt, str) else []

    def requests_for(self, ask: Ask) -> int:
        return sum(map(len, self._to_echo(ask))) + (1 if ask.decoding.max_new_tokens else 0)

    def _answer(self, keys: _Keys) -> Answer:
        answer = cast(Answer, self._stored(keys.response)) if keys.response else Answer("", "length", 0, 0)
        if not keys.labels:
            return answer
        echoes = [[Echo(*self.store.get(key)) for key in own] for own in keys.echoes]
        sent = sum(echo.end for own in echoes for echo in own)
        return replace(answer, label_logprobs=label_logprobs(keys.labels, echoes), echoed_tokens=sent)

    def _ask_for_echoes(self, keys: Sequence[str], pairs: Sequence[Sequence[str]]) -> None:
        for index, echo in self.model.echoes([prompt + response for prompt, response in pairs]):
            self.store.update({keys[index]: echo.tail(pairs[index][1])})
            self.progress.advance(1)

    def _ask(self, keys: Sequence[str], prompts: Sequence[Any], decoding: Decoding) -> None:
        for index, reply in self.model.stream(prompts, decoding):
            sampled = {self._sampled_key: True} if self.model.refuses_greedy else {}
            self.store.update({keys[index]: astuple(reply), **sampled}, checked=False)
            self.progress.advance(1)
