"""A model behind an OpenAI-compatible API."""

import json
import math
import os
import warnings
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Any
from urllib.parse import parse_qsl, unquote, urlsplit

from icl_engine.arguments import check_count
from icl_engine.errors import ArgumentError, MaskError, PromptError, RemoteError
from icl_engine.execution.in_flight import as_they_arrive
from icl_engine.execution.replies import Reply, read_reply
from icl_engine.options import Option, check_options

if TYPE_CHECKING:
    from icl_engine.execution.echoes import Echo
    from icl_engine.runtime.sampling import Decoding

APIS = ("chat", "completions")
OPENAI_URL = "https://api.openai.com/v1"
NEWER_LIMIT = "max_completion_tokens"
_OWN_FIELDS = ("model", "messages", "prompt", "stream", "max_tokens", NEWER_LIMIT)
NO_REMOTE_TEMPLATE = "template options are for a local model; a server takes its own through extra_body"
_REFUSALS = (400, 422, 500, 501)  # the statuses that servers give a field which they do not support
_FLAGS = "remote model, named by --model"


class UnansweredError(RemoteError):
    """One prompt got no answer. Its `index` lets a caller name it in its own terms."""

    def __init__(self, server: str, index: int, cause: str) -> None:
        super().__init__(server, index, cause)
        self.server, self.index, self.cause = server, index, cause

    def __str__(self) -> str:
        return self.naming(f"prompt {self.index}")

    def naming(self, prompt: str) -> str:
        return f"{self.server} did not answer {prompt}: {self.cause}"


@dataclass(eq=False, repr=False)
class RemoteModel:
    """`api_base` defaults to $OPENAI_BASE_URL, then to OpenAI. `timeout` is in seconds, for each attempt."""

    backend = "remote"

    name: str
    api_base: str | None = Option(None, "an OpenAI-compatible server", metavar="URL", group=_FLAGS).field()
    api: str = Option("chat", "the server's interface", choices=APIS, group=_FLAGS).field()
    _: KW_ONLY
    concurrency: int = Option(8, "requests at once", int, group=_FLAGS).field()
    retries: int = 5
    timeout: float = 120.0
    api_key_env: str = Option(
        "OPENAI_API_KEY", "the variable that holds the key", metavar="NAME", group=_FLAGS
    ).field()
    extra_body: Mapping[str, Any] | None = Option(
        None,
        'further fields of each request, such as {"reasoning_effort": "low"}; null leaves a field out',
        dict,
        metavar="JSON",
        group=_FLAGS,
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
        if not valid:  # not quoted, since it may hold a password
            raise ArgumentError("api_base must be an http or https URL, such as http://localhost:8000/v1")
        self.api_base = f"{url.scheme}://{url.netloc.rpartition('@')[2]}{url.path.rstrip('/')}"
        self._extra = {} if self.extra_body is None else _checked_fields(self.extra_body)
        self._length_field, self.refuses_greedy = "max_tokens", False

    def __repr__(self) -> str:
        return f"RemoteModel({self.name!r}, {self.api_base!r}, {self.api!r})"

    @property
    def identity(self) -> dict[str, Any]:
        """What decides the responses. The URL is without its user, password and query."""
        identity = {"backend": self.backend, "model": self.name, "api": self.api, "api_base": self.api_base}
        return identity | {"extra_body": self._extra} if self._extra else identity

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
        """As `Engine.generate`, but with no mask and no token ids in the result."""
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
        """Each prompt's index and reply, as they arrive. Every prompt is checked before the first is sent.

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
        """Each text's index and echo, as they arrive. The first goes alone, in case the server has none."""
        from icl_engine.execution.echoes import ECHO_FIELDS, NEEDS_AN_ECHO, read_echo

        def echo(index: int) -> "Echo":
            fields = {
                field: value for field, value in (self._extra | ECHO_FIELDS).items() if value is not None
            }
            try:
                return read_echo(
                    client.completions.create(model=self.name, prompt=texts[index], extra_body=fields),
                    texts[index],
                )
            except Exception as error:  # the client's own, or a body that is not the API's
                message = self._cause(error)
                if isinstance(error, ValueError) or getattr(error, "status_code", None) in _REFUSALS:
                    message += f"; {NEEDS_AN_ECHO}"
            raise UnansweredError(f"{self.name} at {self.api_base}", index, message)

        with self._client() as client:
            yield 0, echo(0)
            for index, found in as_they_arrive(
                lambda index: echo(index + 1), len(texts) - 1, self.concurrency
            ):
                yield index + 1, found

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

    def _ask(
        self, client: Any, given: dict[str, Any], decoding: "Decoding", index: int, may_sample: bool = False
    ) -> Reply:
        """With `may_sample`, a temperature of 0 is left out."""
        from openai import BadRequestError

        fields = _sampling(given, decoding) | {self._length_field: decoding.max_new_tokens}
        if (may_sample or self.refuses_greedy) and not decoding.temperature:
            del fields["temperature"]
        fields = {field: value for field, value in (fields | self._extra).items() if value is not None}
        create = client.chat.completions.create if self.api == "chat" else client.completions.create
        try:
            reply = read_reply(create(model=self.name, **given, extra_body=fields), self.api)
        except Exception as error:  # the client's own, or a body that is not the API's
            if isinstance(error, BadRequestError):
                if error.code == "content_filter":  # Azure's answer to a filtered prompt
                    return Reply(None, "content_filter", 0, 0)
                # Some servers ignore the newer name in silence, whereas those that want it say so.
                if self.api == "chat" and NEWER_LIMIT not in fields and NEWER_LIMIT in str(error):
                    self._length_field = NEWER_LIMIT
                    return self._ask(client, given, decoding, index, may_sample)
                is_greedy = fields.get("temperature") == 0 and "temperature" not in self._extra
                if is_greedy and "temperature" in str(error).lower():
                    return self._ask(client, given, decoding, index, may_sample=True)
            message = self._cause(error)
        else:
            if may_sample:  # only now is it known that the temperature was the cause
                self.refuses_greedy = True
            return reply
        # Raised out here, so that it has no link to the first error, which may quote a secret.
        raise UnansweredError(f"{self.name} at {self.api_base}", index, message)

    def _cause(self, error: Exception) -> str:
        cause = f"{error} ({error.__cause__})" if str(error.__cause__ or "") else str(error)
        cause = " ".join(self._without_secrets(cause).split())
        return f"{type(error).__name__}: {cause[:1000]}{_hint(error, self.api_key_env)}"

    def _without_secrets(self, text: str) -> str:
        url = self._url
        written = [url.username, url.password, *(pair.split("=", 1)[-1] for pair in url.query.split("&"))]
        secrets = {self._key, *(form for part in written if part for form in (part, unquote(part)))}
        for secret in sorted(filter(None, secrets), key=len, reverse=True):
            text = text.replace(secret, "***")
        return text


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
            f"extra_body must be a JSON object of request fields, not {given!r:.80}"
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
