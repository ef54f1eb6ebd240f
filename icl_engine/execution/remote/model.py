"""A model behind an OpenAI-compatible API."""

import copy
import json
import math
import os
import re
import warnings
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Any
from urllib.parse import parse_qsl, unquote, urlsplit

from icl_engine.arguments import check_count
from icl_engine.credentials import credentials_in, without_credentials
from icl_engine.errors import ArgumentError, MaskError, PromptError, RemoteError
from icl_engine.execution.remote.in_flight import as_they_arrive
from icl_engine.execution.remote.optional_fields import NEUTRAL_VALUES, Field, logprob_fields, refused_by
from icl_engine.execution.remote.replies import Reply, read_reply
from icl_engine.options import Option, check_options

if TYPE_CHECKING:
    from icl_engine.execution.remote.echoes import Echo
    from icl_engine.runtime.sampling import Decoding

APIS = ("chat", "completions")
OPENAI_URL = "https://api.openai.com/v1"
NEWER_LIMIT = "max_completion_tokens"
_OWN_FIELDS = ("model", "messages", "prompt", "stream", "max_tokens", NEWER_LIMIT)
NO_REMOTE_TEMPLATE = "template options are for a local model; a server takes its own through extra_body"
_REFUSALS = (400, 422, 500, 501)  # the statuses that servers give a field which they do not support
WITNESSES = 3  # so many of a call's first prompts also ask for log-probabilities: see witnesses.py
_TOO_LONG = re.compile(
    r"context[ _](length|size|window)|maximum (model )?length|(prompt|input) is too long", re.IGNORECASE
)
_LEAST_SECRET = 6  # blanking a text with fewer characters would garble a message
_GROUP = "remote model, named by --model"


class UnansweredError(RemoteError):
    """One prompt got no answer. Its `index` lets a caller name it in its own terms."""

    def __init__(self, server: str, index: int, cause: str) -> None:
        super().__init__(server, index, cause)
        self.server, self.index, self.cause = server, index, cause

    def __str__(self) -> str:
        return self.naming(f"prompt {self.index}")

    @property
    def is_too_long(self) -> bool:
        return _TOO_LONG.search(self.cause) is not None

    def naming(self, prompt: str) -> str:
        return f"{self.server} did not answer {prompt}: {self.cause}"


@dataclass(eq=False, repr=False)
class RemoteModel:
    """A model behind an OpenAI-compatible API, which `compare` takes in place of an engine.

    name: the name that the server knows the model by
    api_base: the server's URL (default: $OPENAI_BASE_URL, or else OpenAI's)
    api: "chat" or "completions"
    concurrency: how many requests are in flight at once
    retries: how often a request is sent again after a passing failure
    timeout: the seconds to wait for each attempt
    api_key_env: the environment variable that holds the key
    extra_body: further fields of each request; a value of None leaves that field out
    """

    backend = "remote"

    name: str
    api_base: str | None = Option(None, "an OpenAI-compatible server", metavar="URL", group=_GROUP).field()
    api: str = Option("chat", "the server's interface", choices=APIS, group=_GROUP).field()
    _: KW_ONLY
    concurrency: int = Option(8, "requests at once", int, group=_GROUP).field()
    retries: int = 5
    timeout: float = 120.0
    api_key_env: str = Option(
        "OPENAI_API_KEY", "the variable that holds the key", metavar="NAME", group=_GROUP
    ).field()
    extra_body: Mapping[str, Any] | None = Option(
        None,
        'further fields of each request, such as {"reasoning_effort": "low"}; null leaves a field out',
        dict,
        metavar="JSON",
        group=_GROUP,
    ).field()

    def __post_init__(self) -> None:
        name, api_base, timeout = self.name, self.api_base, self.timeout
        if not isinstance(name, str) or not name:
            raise ArgumentError(f"a remote model needs the name that its server knows it by, not {name!r}")
        check_options(self)
        check_count("retries", self.retries, 0)
        if not isinstance(timeout, int | float) or not 0 < timeout < math.inf:
            raise ArgumentError(f"timeout must be a number of seconds above 0, not {timeout!r}")
        try:
            self._url = url = urlsplit(
                (os.environ.get("OPENAI_BASE_URL") or OPENAI_URL) if api_base is None else api_base
            )
            valid = url.scheme in ("http", "https") and url.hostname and url.port != 0
        except (ValueError, AttributeError):
            valid = False
        if not valid:  # the URL is not quoted, since it may hold a password
            raise ArgumentError("api_base must be an http or https URL, such as http://localhost:8000/v1")
        self.api_base = f"{url.scheme}://{url.netloc.rpartition('@')[2]}{url.path.rstrip('/')}"
        self._extra = {} if self.extra_body is None else _checked_fields(self.extra_body)
        self._length_field, self.refuses_greedy = "max_tokens", False
        self._neutral = () if self.is_openai else NEUTRAL_VALUES  # OpenAI fills in nothing, and refuses most
        self._logprob_fields = logprob_fields(self.api)
        self._accepted: set[Field] = set()  # the optional fields that the server has accepted
        self._refused: set[Field] = set()

    def __repr__(self) -> str:
        return f"RemoteModel({self.name!r}, {self.api_base!r}, {self.api!r})"

    @property
    def whole_identity(self) -> dict[str, Any]:
        """Everything that decides the responses. It may hold credentials, so only digests of it are stored."""
        identity = {"backend": self.backend, "model": self.name, "api": self.api, "api_base": self.api_base}
        return identity | {"extra_body": self._extra} if self._extra else identity

    @property
    def identity(self) -> dict[str, Any]:
        """What a run records of the model. The URL is without its user, password and query."""
        return self.whole_identity | ({"extra_body": without_credentials(self._extra)} if self._extra else {})

    def with_server_defaults(self) -> "RemoteModel":
        """Return the same model, asked with no optional field, as releases before 0.9 asked it."""
        other = copy.copy(self)
        other._neutral = other._logprob_fields = ()
        return other

    @property
    def sampling_note(self) -> str:
        return (
            f"{self.name} refuses a temperature of 0, so it sampled at its own: its responses are not greedy."
        )

    def generate(
        self,
        prompts: Sequence[Any],
        max_new_tokens: int = 20,
        mask: object = None,
        temperature: float = 0.0,
        top_k: int = 0,
        top_p: float = 1.0,
        seed: int = 0,
    ) -> list[Reply]:
        """Return the server's reply to each prompt, in order. A reply has no token ids.

        prompts: strings; or chats for the chat API, or lists of token ids for the completions API
        max_new_tokens: the longest response
        mask: must be None, since a mask needs the model's weights
        temperature, top_k, top_p, seed: the sampling settings, as in `Engine.generate`
        """
        if any(each is not None for each in (mask if isinstance(mask, list | tuple) else [mask])):
            raise MaskError(
                f"{self.name} is a remote model, and a mask needs its weights: load it locally, "
                "or serve the checkpoint that `icl-engine export` writes"
            )
        from icl_engine.runtime.sampling import Decoding

        replies = dict(self.stream(prompts, Decoding(max_new_tokens, temperature, top_k, top_p, seed)))
        if self.refuses_greedy and not temperature:
            warnings.warn(self.sampling_note, stacklevel=2)
        return [replies[index] for index in range(len(replies))]

    def stream(self, prompts: Sequence[Any], decoding: "Decoding") -> Iterator[tuple[int, Reply]]:
        """Yield each prompt's index and reply as they arrive. Every prompt is checked before the first is sent.

        After a failure or Ctrl-C nothing more is sent, and the replies in flight come before the exception.
        """
        if isinstance(prompts, str | Mapping) or not hasattr(prompts, "__iter__"):
            raise PromptError("prompts must be a list; put a single prompt in one")
        check_count("max_new_tokens", decoding.max_new_tokens)
        inputs = [self._input(index, prompt) for index, prompt in enumerate(prompts)]
        if not inputs:
            return
        with self._client() as client:
            yield from as_they_arrive(
                lambda index: self._ask(client, inputs[index], decoding, index), len(inputs), self.concurrency
            )

    def echoes(self, texts: Sequence[str]) -> Iterator[tuple[int, "Echo"]]:
        """Yield each text's index and echo as they arrive. The first goes alone, in case the server has no echo."""
        from icl_engine.execution.remote.echoes import ECHO_FIELDS, NEEDS_AN_ECHO, read_echo

        def echo(index: int) -> "Echo":
            fields = _without_nulls(self._extra | ECHO_FIELDS)
            try:
                response = client.completions.create(model=self.name, prompt=texts[index], extra_body=fields)
                return read_echo(response, texts[index])
            except Exception as error:  # the client failed, or the body is not in the API's format
                message = self._cause(error)
                if isinstance(error, ValueError) or getattr(error, "status_code", None) in _REFUSALS:
                    message += f"; {NEEDS_AN_ECHO}"
            raise UnansweredError(f"{self.name} at {self.api_base}", index, message)

        with self._client() as client:
            yield 0, echo(0)
            rest = as_they_arrive(lambda index: echo(index + 1), len(texts) - 1, self.concurrency)
            yield from ((index + 1, found) for index, found in rest)

    def _input(self, index: int, prompt: Any) -> dict[str, Any]:
        prompt = prompt.tolist() if hasattr(prompt, "tolist") else prompt
        if not isinstance(prompt, str | list | tuple) or not prompt:
            raise PromptError(f"prompt {index}: it is empty, or neither a string nor a list")
        if isinstance(prompt, str) and self.api == "chat":
            return {"messages": [{"role": "user", "content": prompt}]}
        messages: list[Any] = [m for m in prompt if isinstance(m, Mapping) and {"role", "content"} <= set(m)]
        if len(messages) == len(prompt):
            if self.api == "chat":
                return {"messages": [dict(message) for message in messages]}
            raise PromptError(
                f"prompt {index}: the completions API takes no chat messages; use the chat API, or plain text"
            )
        if self.api == "completions" and (isinstance(prompt, str) or all(type(t) is int for t in prompt)):
            return {"prompt": prompt}
        takes = "messages with a role and content" if self.api == "chat" else "token ids"
        raise PromptError(f"prompt {index}: the {self.api} API takes a string or a list of {takes}")

    @property
    def _key(self) -> str:
        return os.environ.get(self.api_key_env, "").strip()

    @property
    def is_openai(self) -> bool:
        return self.api_base == OPENAI_URL

    @property
    def lacks_key(self) -> bool:
        return self.is_openai and not self._key

    def _client(self) -> Any:
        from openai import OpenAI

        if self.lacks_key:
            raise RemoteError(f"{OPENAI_URL} needs a key: set {self.api_key_env}")
        if not (self._key.isascii() and self._key.isprintable()):
            raise RemoteError(f"{self.api_key_env} holds a character that no HTTP header can carry")
        return OpenAI(
            api_key=self._key or "no-key",  # the client insists on one, and a local server ignores it
            base_url=self._url._replace(query="", fragment="").geturl(),
            default_query=dict(parse_qsl(self._url.query)),
            max_retries=self.retries,
            timeout=self.timeout,
        )

    def _ask(self, client: Any, given: dict[str, Any], decoding: "Decoding", index: int) -> Reply:
        """Send a request, and again without any field that is refused. Remember refusals only once it succeeds."""
        from openai import BadRequestError

        create = client.chat.completions.create if self.api == "chat" else client.completions.create
        offered = (*(self._logprob_fields if index < WITNESSES else ()), *self._neutral)
        refused: set[Field] = set()
        may_sample = False
        while True:
            fields = _sampling(given, decoding) | {self._length_field: decoding.max_new_tokens}
            if (may_sample or self.refuses_greedy) and not decoding.temperature:
                del fields["temperature"]
            fields |= self._extra
            optional = [x for x in offered if x.name not in fields and x not in refused | self._refused]
            fields = _without_nulls(dict(optional) | fields)
            try:
                reply = read_reply(create(model=self.name, **given, extra_body=fields), self.api)
            except Exception as error:  # the client failed, or the body is not in the API's format
                said, cause = str(error), self._cause(error)
                is_bad_request = isinstance(error, BadRequestError)
                code = getattr(error, "code", None)
                if is_bad_request and code == "content_filter":  # Azure's answer to a filtered prompt
                    return Reply(None, "content_filter", 0, 0)
                is_greedy = fields.get("temperature") == 0 and "temperature" not in self._extra
                names_optional = any(x.name in said and x not in self._accepted for x in optional)
                # Some servers ignore the newer name in silence, whereas those that want it say so.
                wants_newer = self.api == "chat" and NEWER_LIMIT not in fields and NEWER_LIMIT in said
                if is_bad_request and wants_newer:
                    self._length_field = NEWER_LIMIT
                elif is_bad_request and is_greedy and "temperature" in said.lower() and not names_optional:
                    may_sample = True
                elif not _TOO_LONG.search(said) and (
                    more := refused_by(getattr(error, "status_code", None), said, optional, self._accepted)
                ):
                    refused.update(more)
                else:
                    break
            else:
                if may_sample:
                    self.refuses_greedy = True
                self._refused.update(refused)
                self._accepted.update(optional)
                return reply
        # The error is raised out here, so that it has no link to the first error, which may quote a secret.
        raise UnansweredError(f"{self.name} at {self.api_base}", index, cause)

    def _cause(self, error: Exception) -> str:
        cause = f"{error} ({error.__cause__})" if str(error.__cause__ or "") else str(error)
        cause = " ".join(self._without_secrets(cause).split())
        return f"{type(error).__name__}: {cause[:1000]}{_hint(error, self.api_key_env)}"

    def _without_secrets(self, text: str) -> str:
        url = self._url
        written = [url.username, url.password, *(pair.split("=", 1)[-1] for pair in url.query.split("&"))]
        secrets = {self._key, *(form for part in written if part for form in (part, unquote(part)))}
        secrets |= {secret for secret in credentials_in(self._extra) if len(secret) >= _LEAST_SECRET}
        for secret in sorted(filter(None, secrets), key=len, reverse=True):
            text = text.replace(secret, "***")
        return text


def _without_nulls(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


def _sampling(given: dict[str, Any], decoding: "Decoding") -> dict[str, Any]:
    settings: dict[str, Any] = {"temperature": decoding.temperature}
    if decoding.temperature:
        # One seed for all prompts would give them all the same random numbers.
        seed = zlib.crc32(json.dumps([int(decoding.seed), given], sort_keys=True).encode()) >> 1
        settings |= {"top_p": decoding.top_p, "seed": seed}
    if decoding.top_k:
        settings["top_k"] = decoding.top_k
    return settings


def _checked_fields(given: Any) -> dict[str, Any]:
    try:
        fields = json.loads(json.dumps(dict(given.items()), allow_nan=False))
    except (AttributeError, TypeError, ValueError) as error:
        raise ArgumentError(
            f"extra_body must be a JSON object of request fields, not this {type(given).__name__}"
        ) from error
    if ours := [name for name in fields if name in _OWN_FIELDS]:
        raise ArgumentError(f"extra_body cannot hold {ours[0]}: the engine sets that field itself")
    return fields


def _hint(error: Exception, key_name: str) -> str:
    if getattr(error, "status_code", None) == 401:
        return f"; check {key_name}"
    if delay := getattr(getattr(error, "response", None), "headers", {}).get("retry-after"):
        wait = f"{delay} seconds" if delay.replace(".", "", 1).isdigit() else f"until {delay}"
        return f"; the server asks to wait {wait:.60} (Retry-After), and after that a run goes on where it stopped"
    return ""
