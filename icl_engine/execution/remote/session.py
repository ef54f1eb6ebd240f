"""The session of a remote model. Its responses are paid for, so their keys never change between releases."""

from collections.abc import Iterable, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any, NamedTuple, cast

from icl_engine.errors import ArgumentError, RemoteError
from icl_engine.execution.backlog import Backlog, Outputs
from icl_engine.execution.progress import Progress
from icl_engine.execution.remote.earlier_responses import EarlierResponses, checked_key, held_reasoning_alone
from icl_engine.execution.remote.echoes import (
    NEEDS_AN_ECHO,
    Echo,
    continuation_logprob,
    label_logprobs,
    responses_to_echo,
)
from icl_engine.execution.remote.model import WITNESSES, RemoteModel, UnansweredError
from icl_engine.execution.remote.prompt_cuts import PromptTooLongError, TruncationCheck, size_of, texts_of
from icl_engine.execution.remote.replies import token_count
from icl_engine.execution.remote.witnesses import (
    SENT_SETTINGS,
    ChangedServerError,
    check_same_server,
    witness_of_echo,
    witness_of_reply,
)
from icl_engine.execution.session import Answer, Ask, effective
from icl_engine.execution.store import Store, key_of
from icl_engine.results.recipe import Witness
from icl_engine.runtime.sampling import Decoding
from icl_engine.tokenizer.plain import gap_after

CHARACTERS_A_TOKEN = 4  # stands in for the model's tokenizer


class _Request(NamedTuple):
    key: str
    name: str
    prompt: Any
    response: str = ""  # the text that is to be echoed after the prompt


class _Keys(NamedTuple):
    """The store's keys for the parts of one answer."""

    response: str | None
    labels: tuple[str, ...]
    echoes: list[list[str]]  # a list of keys for each label, or one list for a prompt and its continuation


class RemoteSession:
    is_paid = True
    revision: str | None = None
    commit: str | None = None

    def __init__(self, model: RemoteModel, store: Store, progress: Progress) -> None:
        self.model, self.store, self.progress = model, store, progress
        self.name, self.backend, self.identity = model.name, model.backend, model.identity
        self.folder, self.takes_chats = store.folder, model.api == "chat"
        self._whole_identity = model.whole_identity
        self._sampled_key = key_of(self._whole_identity, "refuses a temperature of 0")
        self._witnesses_key = key_of(self._whole_identity, "witnesses")
        self._asked_greedily, self._notes = False, dict[str, None]()
        self._truncation = TruncationCheck(model)

    @property
    def notes(self) -> Sequence[str]:
        sampled = self._asked_greedily and self._sampled_key in self.store
        return [*[self.model.sampling_note] * sampled, *self._notes]

    @property
    def witnesses(self) -> list[Witness]:
        """The first requests that were paid for in this store, which are sent again to recognise the server."""
        return list(map(Witness.model_validate, self.store.get(self._witnesses_key) or ()))

    def check_reuse(self) -> None:
        raise ArgumentError(
            f"retrieval-reused moves a model's keys, and {self.name} is asked through an API, which gives none: "
            "use retrieval or clustered"
        )

    def tokens_in(self, answer: str) -> int:
        return len(answer.encode(errors="replace"))  # no token is shorter than a byte

    def prompt_length(self, ask: Ask) -> int:
        return -(-sum(map(len, [*texts_of(ask.prompt), ask.continuation])) // CHARACTERS_A_TOKEN)

    def _key(self, ask: Ask, decoding: Decoding) -> str:
        settings = effective(decoding)
        return key_of(
            self._whole_identity, ask.prompt, {name: getattr(settings, name) for name in SENT_SETTINGS}
        )

    def _stored(self, key: str) -> Answer | None:
        match self.store.get(key):
            case [str() | None as text, str(reason), prompt_tokens, completion_tokens]:
                stored = Answer(text, reason, token_count(prompt_tokens), token_count(completion_tokens))
                is_missing = held_reasoning_alone(stored) and checked_key(key) not in self.store
                return replace(stored, text=None) if is_missing else stored
        return None

    def _reusable_key(self, ask: Ask) -> str | None:
        """Return the key of a stored response that serves the ask. A request that gave no text is sent again."""
        key = self._key(ask, ask.decoding)
        if (stored := self._stored(key)) and stored.text is not None:
            return key
        if ask.usual_limit is None:
            return None
        # A response under the task's usual limit is as good, unless it was cut before it could hold any answer.
        key = self._key(ask, replace(ask.decoding, max_new_tokens=ask.usual_limit))
        if not (stored := self._stored(key)) or stored.text is None:
            return None
        could_hold_an_answer = self.tokens_in(stored.text) >= ask.decoding.max_new_tokens
        return key if could_hold_an_answer or not stored.is_cut else None

    def answer(self, asks: Iterable[Ask], stage: str) -> list[Answer]:
        waiting, earlier = list[_Keys](), EarlierResponses()
        with closing(Backlog()) as backlog:
            for ask in asks:
                if ask.reuse:
                    self.check_reuse()
                response = self._response_key(ask, backlog, earlier)
                waiting.append(_Keys(response, ask.labels, self._echo_keys(ask, backlog, earlier)))
            self._check_stored(earlier, will_ask=len(backlog) > 0)
            self.progress.stage(stage, len(backlog))
            for decoding, keys, named_prompts in backlog.requests():
                requests = [_Request(key, *named) for key, named in zip(keys, named_prompts, strict=True)]
                for some in self._longest_first(requests) if decoding.max_new_tokens else [requests]:
                    self._send(some, decoding)
        self.progress.finish()
        counted: set[str] = set()
        return [self._answer(keys, counted) for keys in waiting]

    def _check_stored(self, earlier: EarlierResponses, will_ask: bool) -> None:
        """Check that stored responses are this server's. If it is gone, they still serve unless some are missing."""
        try:
            if self._witnesses_key not in self.store.checked:
                check_same_server(self.model, self.witnesses)
                self.store.checked.add(self._witnesses_key)
            if note := earlier.check(self.model):
                self._notes[note] = None
        except (ChangedServerError, PromptTooLongError):
            raise
        except RemoteError as error:
            cause = error.naming("a stored request") if isinstance(error, UnansweredError) else str(error)
            if will_ask:
                raise RemoteError(cause) from None
            note = (
                f"The responses are stored ones, and {self.name} may have changed since: it did not answer."
            )
            self._notes[note] = None

    def _response_key(self, ask: Ask, backlog: Backlog, earlier: EarlierResponses) -> str | None:
        """Return the key of the ask's response. A response that is not stored joins the backlog."""
        if not ask.decoding.max_new_tokens:
            return None
        self._asked_greedily |= not ask.decoding.temperature
        if not (key := self._reusable_key(ask)):
            key = self._key(ask, ask.decoding)
            backlog.add(key, Outputs(effective(ask.decoding)), [ask.name, ask.prompt])
        elif checked_key(key) not in self.store:
            stored, decoding = cast(Answer, self._stored(key)), effective(ask.decoding)
            if key != self._key(ask, decoding):
                decoding = replace(decoding, max_new_tokens=cast(int, ask.usual_limit))
            earlier.add(ask, decoding, stored)
        return key

    def _echo_keys(self, ask: Ask, backlog: Backlog, earlier: EarlierResponses) -> list[list[str]]:
        """Return the keys of each label's echoes. An echo that is not stored joins the backlog."""
        keys: list[list[str]] = []
        for responses in self._to_echo(ask):
            keys.append(
                [key_of(self._whole_identity, "echo", ask.prompt, response) for response in responses]
            )
            for key, response in zip(keys[-1], responses, strict=True):
                if (stored := self.store.get(key)) is None:
                    backlog.add(key, Outputs(Decoding(0)), [ask.name, ask.prompt, response])
                elif checked_key(key) not in self.store:
                    earlier.add_witness(witness_of_echo(f"{ask.prompt}{response}", Echo(*stored)))
        return keys

    def _to_echo(self, ask: Ask) -> list[list[str]]:
        if (ask.labels or ask.continuation) and self.takes_chats:
            raise ArgumentError(
                f"{self.name} is asked through the chat API, and {NEEDS_AN_ECHO}: try --api completions"
            )
        if not isinstance(ask.prompt, str):
            return []
        if ask.continuation:  # the echo of the prompt alone shows at which token the continuation begins
            return [["", gap_after(ask.prompt) + ask.continuation]]
        return responses_to_echo(ask.prompt, ask.labels)

    def requests_for(self, ask: Ask) -> int:
        return sum(map(len, self._to_echo(ask))) + (1 if ask.decoding.max_new_tokens else 0)

    def _answer(self, keys: _Keys, counted: set[str]) -> Answer:
        """Put an answer together. `counted` has the echoes of shared prompts whose tokens an earlier answer counts."""
        answer = cast(Answer, self._stored(keys.response)) if keys.response else Answer("", "length", 0, 0)
        if not (echoes := [[Echo(*self.store.get(key)) for key in own] for own in keys.echoes]):
            return answer
        if not keys.labels:
            (alone, continued), (shared, _) = echoes[0], keys.echoes[0]
            sent = continued.end + (0 if shared in counted else alone.end)
            counted.add(shared)
            return replace(
                answer, label_logprobs=[continuation_logprob(alone, continued)], echoed_tokens=sent
            )
        sent = sum(echo.end for own in echoes for echo in own)
        return replace(answer, label_logprobs=label_logprobs(echoes), echoed_tokens=sent)

    def _longest_first(self, requests: list[_Request]) -> list[list[_Request]]:
        """Send a prompt that is longer than any so far ahead of the rest, since the server may cut it."""
        longest = max(requests, key=lambda request: size_of(request.prompt))
        if not self._truncation.may_be_cut(longest.prompt):
            return [requests]
        return [[longest], [request for request in requests if request is not longest]]

    def _send(self, requests: Sequence[_Request], decoding: Decoding) -> None:
        try:
            if decoding.max_new_tokens:
                self._ask(requests, decoding)
            else:
                self._ask_for_echoes(requests)
        except UnansweredError as error:
            failed = requests[error.index]
            if error.is_too_long:
                raise PromptTooLongError(error.naming(failed.name), failed.prompt) from None
            raise RemoteError(error.naming(failed.name)) from None

    def _ask_for_echoes(self, requests: Sequence[_Request]) -> None:
        texts = [request.prompt + request.response for request in requests]
        for index, echo in self.model.echoes(texts):
            key = requests[index].key
            self.store.update({key: echo.tail(requests[index].response), checked_key(key): True})
            if index < WITNESSES:
                self._keep_witness(witness_of_echo(texts[index], echo))
            self.progress.advance(1)

    def _ask(self, requests: Sequence[_Request], decoding: Decoding) -> None:
        for index, reply in self.model.stream([request.prompt for request in requests], decoding):
            key, name, prompt, _ = requests[index]
            self._truncation.check(name, prompt, reply.prompt_tokens, decoding)
            stored = [reply.text, reply.finish_reason, reply.prompt_tokens, reply.completion_tokens]
            sampled = {self._sampled_key: True} if self.model.refuses_greedy else {}
            self.store.update({key: stored, checked_key(key): True, **sampled}, checked=False)
            if index < WITNESSES and reply.text is not None:
                self._keep_witness(witness_of_reply(prompt, decoding, reply))
            self.progress.advance(1)

    def _keep_witness(self, witness: Witness) -> None:
        if len(kept := self.witnesses) < WITNESSES:
            self.store.update({self._witnesses_key: [each.as_json() for each in (*kept, witness)]})
